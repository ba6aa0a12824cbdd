"""Pictures of a NetParameter. They are caffec's own; the label functions give Caffe's text, for scripts that draw."""

from pathlib import Path
from typing import Any

from caffec import proto
from caffec.export import drawing
from caffec.export.drawing.diagram import PLAIN, Captions
from caffec.formats.atomic import replacing
from caffec.formats.files import FilePath
from caffec.proto import Message

LAYER_STYLE_DEFAULT = {"shape": "record", "fillcolor": "#6495ED", "style": "filled"}
NEURON_LAYER_STYLE = {**LAYER_STYLE_DEFAULT, "fillcolor": "#90EE90"}
BLOB_STYLE = {"shape": "octagon", "fillcolor": "#E0E0E0", "style": "filled"}

_CONVOLUTIONS = ("Convolution", "Deconvolution")
_WEIGHTED = (*_CONVOLUTIONS, "InnerProduct")
_COLOURS = {**dict.fromkeys(_CONVOLUTIONS, "#FF5050"), "Pooling": "#FF9900", "InnerProduct": "#CC33FF"}


def get_pooling_types_dict() -> dict[int, str]:
    methods = proto.new("PoolingParameter").DESCRIPTOR.enum_types_by_name["PoolMethod"]
    return {method.number: method.name for method in methods.values}


def choose_color_by_layertype(layertype: str) -> str:
    return _COLOURS.get(layertype, "#6495ED")


def get_edge_label(layer: Message) -> str:
    """No label is a pair of quotes, as Graphviz wants it."""
    return _edge_text(layer) or '""'


def get_layer_lr_mult(layer: Message) -> tuple[float, float]:
    """Those of the weights and of the bias."""
    if layer.type not in _WEIGHTED or len(layer.param) > 2:
        raise ValueError(f"this {layer.type} layer has no pair of learning rate multipliers")
    weights, bias, *_ = [*(param.lr_mult for param in layer.param), 1.0, 1.0]
    return weights, bias


def get_layer_label(layer: Message, rankdir: str, display_lrm: bool = False) -> str:
    """In quotes, for Graphviz."""
    kind, window = layer.type, []
    if layer.type in _CONVOLUTIONS:
        param = layer.convolution_param
        window = [(param.kernel_size or [1])[0], (param.stride or [1])[0], (param.pad or [0])[0]]
    elif layer.type == "Pooling":
        param = layer.pooling_param
        kind, window = f"{proto.enum_name(param, 'pool')} Pooling", [param.kernel_size, param.stride, param.pad]
    parts = [layer.name, f"({kind})"]
    parts += [f"{name}: {size}" for name, size in zip(("kernel size", "stride", "pad"), window, strict=False)]
    if display_lrm and layer.type in _WEIGHTED:
        parts.append(_rate_text(layer))
    return '"' + (" " if rankdir in ("TB", "BT") else "\\n").join(parts) + '"'


def _edge_text(layer: Message) -> str:
    if layer.type == "Data":
        return f"Batch {layer.data_param.batch_size}"
    if layer.type in _CONVOLUTIONS:
        return str(layer.convolution_param.num_output)
    return str(layer.inner_product_param.num_output) if layer.type == "InnerProduct" else ""


def _rate_text(layer: Message) -> str:
    return "lr mult: {:g}, {:g}".format(*get_layer_lr_mult(layer)) if layer.type in _WEIGHTED else ""


def _captions(display_lrm: bool, label_edges: bool = True) -> Captions:
    return Captions(_rate_text if display_lrm else PLAIN.row, _edge_text if label_edges else PLAIN.arrow)


def draw_net(
    caffe_net: Message, rankdir: str, ext: str = "png", phase: int | None = None, display_lrm: bool = False
) -> bytes:
    """The content of an image file. "raw" is Graphviz source."""
    return drawing.draw_net(caffe_net, rankdir, "dot" if ext == "raw" else ext, phase, _captions(display_lrm))


def draw_net_to_file(
    caffe_net: Message,
    filename: FilePath,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """The file's extension chooses the format."""
    picture = draw_net(caffe_net, rankdir, Path(filename).suffix.removeprefix("."), phase, display_lrm)
    with replacing(filename) as temporary:
        Path(temporary).write_bytes(picture)


def get_pydot_graph(
    caffe_net: Message, rankdir: str, label_edges: bool = True, phase: int | None = None, display_lrm: bool = False
) -> Any:
    """Only this needs the package pydot."""
    import pydot

    source = drawing.dot_source(caffe_net, rankdir, phase, _captions(display_lrm, label_edges))
    graphs: Any = pydot.graph_from_dot_data(source)
    return graphs[0]
