"""Demands on a bottom's shape that several layers make."""

from collections.abc import Sequence

from caffec.ir.graph import Value
from caffec.ir.types import Shape, shape_text
from caffec.ir.window import Window
from caffec.layers.site import LayerSite


def require_one_shape(site: LayerSite, bottoms: Sequence[Value], help: str | None = None) -> None:
    for index, x in enumerate(bottoms):
        if x.shape != bottoms[0].shape:
            message = f"needs bottoms of one shape, but gets {shape_text(bottoms[0].shape)} and {shape_text(x.shape)}"
            raise site.error("shape-mismatch", message, "bottom", index, help=help)


def require_output(site: LayerSite, x: Value, window: Window, top_size: Shape, block: str) -> None:
    if any(extent <= 0 for extent in top_size):
        message = (
            f"has no output for input {shape_text(x.shape)} with kernel {shape_text(window.kernel)} "
            f"and pad {shape_text(window.pad)}"
        )
        raise site.error("empty-output", message, block, help="use a larger input or a smaller kernel")


def require_images(site: LayerSite, x: Value) -> None:
    if x.rank != 4:
        message = f"needs a blob of shape (batch, channels, height, width), but gets {shape_text(x.shape)}"
        raise site.error("bad-rank", message, "bottom")
