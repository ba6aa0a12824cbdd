"""Pictures of nets. They need no Graphviz, and a net need not be valid to be drawn."""

from caffec.diagnostics import Diagnostic, quoted
from caffec.export.drawing import render
from caffec.export.drawing.diagram import PLAIN, Captions, diagram_of
from caffec.export.drawing.scene import DIRECTIONS, compose
from caffec.proto import Message

FORMATS = ("svg", "png", "dot", "jpg", "jpeg", "pdf")

# A phase's name or its number in Caffe's enum. None is every layer.
Phase = str | int | None


def draw_net(
    net_message: Message, rankdir: str = "TB", format: str = "svg", phase: Phase = None, captions: Captions = PLAIN
) -> bytes:
    """The file's content, in one of `FORMATS`, for a NetParameter of any generation."""
    kind = format.lower()
    if kind not in FORMATS:
        raise Diagnostic("usage", f"cannot draw in the format {quoted(format)}", help="use " + ", ".join(FORMATS))
    if kind == "dot":
        return dot_source(net_message, rankdir, phase, captions).encode()
    scene = compose(diagram_of(net_message, phase, captions), _direction(rankdir))
    return render.svg(scene).encode() if kind == "svg" else render.bitmap(scene, "jpeg" if kind == "jpg" else kind)


def dot_source(net_message: Message, rankdir: str = "TB", phase: Phase = None, captions: Captions = PLAIN) -> str:
    """The same diagram, for Graphviz to lay out."""
    return render.dot(diagram_of(net_message, phase, captions), _direction(rankdir))


def _direction(rankdir: str) -> str:
    if rankdir.upper() not in DIRECTIONS:
        raise Diagnostic("usage", f"{quoted(rankdir)} is not a direction", help="use " + ", ".join(DIRECTIONS))
    return rankdir.upper()
