"""What a picture of a net shows: a box for each layer, with the layers that work in place on its top stacked below."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from caffec import proto
from caffec.diagnostics import Diagnostic, printable, quoted
from caffec.grammar.upgrade import upgrade_net
from caffec.ir.net import TEST, TRAIN
from caffec.layers import LayerType, layer_types
from caffec.proto import Document, Message

_MAX_LINE = 60
_BLOB_COLOUR, _OTHER_COLOUR = "#ffffff", "#e9ecef"
_LOSS_COLOUR, _DATA_COLOUR, _ACTIVATION_COLOUR = "#ffd9d9", "#fff5bf", "#d5f0d5"
# By the parameter blocks that a layer's type reads.
_COLOURS = {
    _LOSS_COLOUR: {"accuracy_param", "softmax_param", "detection_output_param", "hdf5_output_param"},
    "#cfe3fb": {"convolution_param"},
    "#e1d7f7": {"inner_product_param", "recurrent_param", "embed_param"},
    "#ffe3bd": {"pooling_param", "spp_param", "roi_pooling_param", "psroi_pooling_param"},
    "#d2f1f0": {"batch_norm_param", "bn_param", "norm_param", "scale_param", "bias_param", "lrn_param", "mvn_param"},
    _OTHER_COLOUR: {"dropout_param"},
}


@dataclass(frozen=True)
class Row:
    """One layer or blob. The first line is its name."""

    lines: tuple[str, ...]
    colour: str


@dataclass(frozen=True)
class Captions:
    """More text for a layer: a last line in its row, and a label for the arrows that leave it. Empty is none."""

    row: Callable[[Message], str] = lambda layer: ""
    arrow: Callable[[Message], str] = lambda layer: ""


PLAIN = Captions()


@dataclass
class Diagram:
    title: str
    # Each box comes after those that it reads.
    boxes: list[list[Row]] = field(default_factory=list)
    arrows: list[tuple[int, int]] = field(default_factory=list)
    # By the box that they leave. Only Graphviz draws them.
    arrow_labels: dict[int, str] = field(default_factory=dict)

    def add(self, row: Row, sources: list[int]) -> int:
        self.boxes.append([row])
        self.arrows += [(source, len(self.boxes) - 1) for source in dict.fromkeys(sources)]
        return len(self.boxes) - 1


def diagram_of(net: Message, phase: str | int | None, captions: Captions = PLAIN) -> Diagram:
    layers = _in_phase(list(upgrade_net(Document(net)).message.layer), phase)
    if not layers:
        raise Diagnostic("empty-net", "the net has no layers to draw", help="is this the right file?")
    diagram = Diagram(printable(net.name))
    # With every phase in the picture, several boxes may make one blob.
    makers: dict[str, list[int]] = defaultdict(list)
    read: set[int] = set()
    for layer in layers:
        for name in layer.bottom:
            makers[name] = makers[name] or [diagram.add(Row((_line(name), "no layer makes it"), _BLOB_COLOUR), [])]
        sources = [box for name in layer.bottom for box in makers[name]]
        in_place = len(sources) == 1 and layer.top == layer.bottom
        if in_place and sources[0] not in read and sum(sources[0] in boxes for boxes in makers.values()) == 1:
            diagram.boxes[sources[0]].append(_row(layer, captions.row(layer), stacked=True))
            continue
        box = diagram.add(_row(layer, captions.row(layer), stacked=False), sources)
        if label := captions.arrow(layer):
            diagram.arrow_labels[box] = _line(label)
        read.update(sources)
        for name in layer.top:
            makers[name] = [box] if name in layer.bottom else [*makers[name], box]
    return diagram


def _in_phase(layers: list[Message], phase: str | int | None) -> list[Message]:
    if phase is None:
        return layers
    name = {0: TRAIN, 1: TEST}.get(phase) if isinstance(phase, int) else phase.upper()
    if name not in (TRAIN, TEST):
        raise Diagnostic("bad-phase", f"{quoted(str(phase))} is not a phase", help="give TRAIN or TEST")
    return [layer for layer in layers if name in _phases(layer)]


def _phases(layer: Message) -> set[str]:
    """Those that it runs in, at some level and stages."""

    def named(rule: Message) -> set[str]:
        return {proto.enum_name(rule, "phase")} if rule.HasField("phase") else {TRAIN, TEST}

    included = set().union(*map(named, layer.include)) or {TRAIN, TEST}
    return included.difference(
        *(named(rule) for rule in layer.exclude if len(rule.ListFields()) == 1 and rule.HasField("phase"))
    )


def _row(layer: Message, caption: str, stacked: bool) -> Row:
    phases = _phases(layer)
    only = [f"{phase} only" for phase in phases if len(phases) == 1]
    lines = [layer.name or layer.type, ", ".join([layer.type, *_settings(layer), *only])]
    if stacked:
        lines = [f"{lines[0]}: {lines[1]}"]
    elif layer.top and list(layer.top) != [layer.name]:
        lines.append("top: " + ", ".join(layer.top))
    return Row(tuple(map(_line, [*lines, caption] if caption else lines)), _colour(layer))


def _type_of(layer: Message) -> LayerType:
    """Of a type that is not registered, only the layer's own blocks are known."""
    return layer_types.find(layer.type) or LayerType(layer.type, blocks=tuple(x.name for x, _ in layer.ListFields()))


def _colour(layer: Message) -> str:
    kind = _type_of(layer)
    if kind.loss or kind.is_source:
        return _LOSS_COLOUR if kind.loss else _DATA_COLOUR
    is_activation = kind.in_place and kind.expand and not kind.shares_storage(1, 1)
    other = _ACTIVATION_COLOUR if is_activation else _OTHER_COLOUR
    return next((colour for colour, blocks in _COLOURS.items() if blocks.intersection(kind.blocks)), other)


def _line(text: str) -> str:
    shown = printable(text)
    half = _MAX_LINE // 2
    return shown if len(shown) <= _MAX_LINE else f"{shown[: half - 3]}...{shown[-half:]}"


def _settings(layer: Message) -> list[str]:
    if layer.HasField("convolution_param"):
        param = layer.convolution_param
        groups = [f"{param.group} groups"] if param.group > 1 else []
        window = _window(param, list(param.kernel_size), list(param.stride))
        return [*window, f"{param.num_output} out", *groups]
    if layer.HasField("pooling_param"):
        param = layer.pooling_param
        window = ["global"] if param.global_pooling else _window(param, [param.kernel_size], [param.stride])
        return [proto.enum_name(param, "pool"), *window]
    if layer.HasField("inner_product_param"):
        return [f"{layer.inner_product_param.num_output} out"]
    if "eltwise_param" in _type_of(layer).blocks:
        return [proto.enum_name(layer.eltwise_param, "operation")]
    if layer.HasField("python_param"):
        return [layer.python_param.layer]
    return ["x".join(map(str, shape.dim)) for shape in layer.input_param.shape]


def _window(param: Message, kernel: list[int], stride: list[int]) -> list[str]:
    kernel = [param.kernel_h, param.kernel_w] if param.HasField("kernel_h") else kernel
    stride = [param.stride_h, param.stride_w] if param.HasField("stride_h") else stride
    size = "x".join(map(str, kernel * 2 if len(kernel) == 1 else kernel))
    return [size + ("/" + "x".join(map(str, stride)) if max(stride, default=1) > 1 else "")] if kernel else []
