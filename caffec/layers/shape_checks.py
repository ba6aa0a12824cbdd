"""Demands on a bottom's shape, and on the settings that give shapes, that several layers make."""

from collections.abc import Sequence

from caffec.ir.graph import Value
from caffec.ir.types import Shape, shape_text
from caffec.ir.window import Window
from caffec.layers.site import LayerSite

MAX_WINDOW_SETTING = 2**16 - 1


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
    check_window(site, x, window, block)


def check_window(site: LayerSite, x: Value, window: Window, block: str) -> None:
    """An engine may pad the images, so a window costs memory even where its output is small."""
    for name, sizes in vars(window).items():
        site.layer.check_limit(max(sizes, default=0), MAX_WINDOW_SETTING, f"has a {name} of {{}}", block)
    leading = x.rank - len(window.kernel)
    axes = zip(x.shape[leading:], window.pad, window.extent, strict=True)
    site.layer.check_size((*x.shape[:leading], *(max(size + 2 * pad, extent) for size, pad, extent in axes)))


def require_images(site: LayerSite, x: Value) -> None:
    if x.rank != 4:
        message = f"needs a blob of shape (batch, channels, height, width), but gets {shape_text(x.shape)}"
        raise site.error("bad-rank", message, "bottom")


def require_positive(site: LayerSite, block: str, *fields: str) -> None:
    for field in fields:
        if not getattr(getattr(site.message, block), field) > 0:
            raise site.error("missing-field", f"needs a positive {field}", block, field)
