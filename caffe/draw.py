"""Pictures of a NetParameter. Learning-rate multipliers and edge labels are not choices in caffec's drawing."""

import os
from pathlib import Path
from typing import Any

from caffec.export import drawing
from caffec.proto import Message
from caffec.runtime.formats.atomic import replacing


def draw_net(
    caffe_net: Message, rankdir: str, ext: str = "png", phase: int | None = None, display_lrm: bool = False
) -> bytes:
    """The content of an image file. "raw" is Graphviz source."""
    return drawing.draw_net(caffe_net, rankdir, "dot" if ext == "raw" else ext, phase)


def draw_net_to_file(
    caffe_net: Message,
    filename: str | os.PathLike[str],
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """The file's extension chooses the format."""
    picture = draw_net(caffe_net, rankdir, Path(filename).suffix.removeprefix("."), phase)
    with replacing(filename) as temporary:
        Path(temporary).write_bytes(picture)


def get_pydot_graph(
    caffe_net: Message, rankdir: str, label_edges: bool = True, phase: int | None = None, display_lrm: bool = False
) -> Any:
    """Only this needs the package pydot."""
    import pydot

    graphs: Any = pydot.graph_from_dot_data(drawing.dot_source(caffe_net, rankdir, phase))
    return graphs[0]
