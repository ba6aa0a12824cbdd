"""YOLOv2's Reorg, which trades pixels for channels."""

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import shape_text
from caffec.layers.base import Expansion, layer
from caffec.layers.shape_checks import require_images, require_positive
from caffec.layers.site import LayerSite


@layer("Reorg", blocks=("reorg_param",), any_size=True)
def reorg(site: LayerSite, x: Value) -> Expansion:
    """In Darknet's order, which is not space-to-depth: it reads the bottom's memory as a blob of another shape."""
    require_images(site, x)
    require_positive(site, "reorg_param", "stride")
    (batch, channels, height, width), param = x.shape, site.message.reorg_param
    stride, area = param.stride, param.stride**2
    if channels % area or not (param.reverse or height % stride == width % stride == 0):
        message = f"cannot divide {shape_text(x.shape)} by a stride of {stride}"
        raise site.error("shape-mismatch", message, "reorg_param", "stride")

    def gathered(blob: Value) -> Value:
        blocks = ops.reshape(blob, (batch, channels // area, height, stride, width, stride))
        return ops.transpose(blocks, (0, 3, 5, 1, 2, 4))

    def spread(blob: Value) -> Value:
        planes = ops.reshape(blob, (batch, stride, stride, channels // area, height, width))
        return ops.transpose(planes, (0, 3, 4, 1, 5, 2))

    if param.reverse:
        y = ops.reshape(spread(x), (batch, channels // area, height * stride, width * stride))
        return Expansion(y, lambda dy: ops.reshape(gathered(dy), x.shape))
    y = ops.reshape(gathered(x), (batch, channels * area, height // stride, width // stride))
    return Expansion(y, lambda dy: ops.reshape(spread(dy), x.shape))
