"""A Caffe net as OpenCV sees it, for `caffec.dnn`: its layers, their names and weights, and the shapes of outputs."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from caffec.compiler.net.filter_layers import filter_layers
from caffec.diagnostics import Diagnostic, quoted
from caffec.formats.weights import StoredLayer
from caffec.grammar import editing
from caffec.grammar.upgrade import upgrade_net
from caffec.ir.net import TEST, NetState
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers import LayerType, layer_types
from caffec.proto import Document, Message, new
from caffec.runtime.loading import adapt_weights, has_fixed_weights
from caffec.runtime.net import Net

STATE = NetState(TEST)

# Joins a blob's name to the number of a later value of it.
_VERSION = " #version "
# Where OpenCV has another name for a type.
_OPENCV_TYPES = {"ConvolutionDepthwise": "Convolution"}
# The types whose layers it names after their top.
_NAMED_BY_TOP = ("Convolution",)


def single_assignment(document: Document) -> Document:
    """The net with a new name for each top that overwrites another, since OpenCV can give any layer's output."""
    document = editing.copy(document)
    net = document.message
    if not net.input_shape and not net.input_dim:
        for _ in net.input:
            net.input_shape.add()
    document = upgrade_net(document)
    writes: Counter[str] = Counter()

    def latest(name: str) -> str:
        return f"{name}{_VERSION}{writes[name]}" if writes[name] > 1 else name

    for layer in filter_layers(document, STATE).layers:
        layer.message.bottom[:] = map(latest, layer.bottoms)
        writes.update(layer.tops)
        layer.message.top[:] = map(latest, layer.tops)
    return document


def with_opencvs_ssd(document: Document) -> Document:
    """OpenCV keeps the fraction of a prior's size, which SSD drops, and it saves no detections."""
    document = editing.copy(document)
    for layer in document.message.layer:
        if layer.HasField("prior_box_param") and not layer.prior_box_param.HasField("keep_fraction"):
            layer.prior_box_param.keep_fraction = True
        if layer.HasField("detection_output_param"):
            layer.detection_output_param.ClearField("save_output_param")
    return document


def with_direct_convolutions(document: Document) -> Document:
    document = editing.copy(document)
    for layer in document.message.layer:
        if layer.HasField("convolution_param"):
            layer.convolution_param.engine = "CAFFE"
    return document


@dataclass(eq=False)
class Layer:
    """What `getLayer` gives. Scripts use `name`, `type` and `blobs`."""

    name: str
    message: Message = field(repr=False)
    # Its place among the net's layers, not counting the Split layers that the compiler adds.
    position: int
    arrays: list[Array] = field(default_factory=list, repr=False)
    edited: bool = False

    def __post_init__(self) -> None:
        self.type = _OPENCV_TYPES.get(self.message.type, str(self.message.type))
        self.bottoms: list[str] = list(self.message.bottom)
        self.tops: list[str] = list(self.message.top)
        self.detects: bool = self.message.HasField("detection_output_param")
        self.written_name: str = self.message.name
        self.written_tops = [top.partition(_VERSION)[0] for top in self.tops]

    @property
    def blobs(self) -> Sequence[Array]:
        """Copies, as in OpenCV: assign to change them."""
        arrays = [np.array(array, np.float32) for array in self.arrays]
        if self.message.HasField("inner_product_param") and arrays:
            param = self.message.inner_product_param
            matrix = (-1, param.num_output) if param.transpose else (param.num_output, -1)
            return (arrays[0].reshape(matrix), *(bias.reshape(1, -1) for bias in arrays[1:]))
        return tuple(map(as_matrix, arrays))

    @blobs.setter
    def blobs(self, arrays: Iterable[ArrayLike]) -> None:
        self.arrays, self.edited = [np.array(array, np.float32) for array in arrays], True

    def outputNameToIndex(self, outputName: str) -> int:
        return self.written_tops.index(outputName) if outputName in self.written_tops else -1

    def index_in(self, net: Net) -> int:
        layers = net.graph.layers
        return layers.index(layers[0].peers[self.position])

    def load_into(self, net: Net) -> None:
        index = self.index_in(net)
        layer, uses = net.graph.layers[index], net.info.uses[index]
        arrays = adapt_weights(layer, uses, self.arrays)
        if _has_bias_term(self.message) and (len(arrays), len(uses)) == (1, 2):
            # OpenCV goes by the blobs that there are, whatever `bias_term` says.
            arrays = [*arrays, np.zeros(uses[1].shape)]
        needs_arrays = any(use.owned for use in uses) and not has_fixed_weights(uses)
        if len(arrays) != len(uses) and (arrays or needs_arrays):
            message = f"needs {len(uses)} blobs of weights, but has {len(arrays)}"
            advice = f"give the caffemodel that belongs to this net, or assign to getLayer({quoted(self.name)}).blobs"
            raise layer.problem("weights-mismatch", message, help=advice)
        for position, (use, array) in enumerate(zip(uses, arrays, strict=False)):
            if _squeezed(array.shape) != _squeezed(use.shape):
                message = f"needs blob {position} of shape {shape_text(use.shape)}, not {shape_text(array.shape)}"
                raise layer.problem("weights-mismatch", message, help="check the shape of the input")
            net.weights.assign(use.param, array)
        self.edited = False


def _has_bias_term(message: Message) -> bool:
    fields = message.DESCRIPTOR.fields_by_name
    blocks = [fields[block].message_type for block in layer_types.get(message.type).blocks if block in fields]
    return any("bias_term" in block.fields_by_name for block in blocks)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def list_layers(document: Document, stored: Sequence[StoredLayer]) -> tuple[dict[str, bool], list[Layer]]:
    """The blobs that can be set, each with whether it must be; and the layers by id. Layer 0 stands for the inputs."""
    weights: dict[str, deque[list[Array]]] = defaultdict(deque)
    for each in stored:
        if each.blobs:
            weights[each.name].append([blob.array for blob in each.blobs if blob])
    inputs: dict[str, bool] = {}
    layers, last_input = [], 0
    names: Counter[str] = Counter()
    for position, layer in enumerate(filter_layers(document, STATE).layers):
        kind = layer_types.find(layer.type) or LayerType(layer.type)
        if not layer.bottoms and kind.expand is None:
            inputs.update(dict.fromkeys(layer.tops, kind.is_input))
            last_input = position
            continue
        name = f"{layer.name}_{names[layer.name]}" if names[layer.name] else layer.name
        names[layer.name] += 1
        if layer.type in _NAMED_BY_TOP and layer.tops and _VERSION not in layer.tops[0]:
            name = layer.tops[0]
        # An activation often has the name of the layer before it, which has then taken the weights.
        layers.append(Layer(name, layer.message, position, (weights[layer.name] or deque([[]])).popleft()))
    if not layers and not inputs:
        raise Diagnostic("empty-net", "the net has no layers", document.origin.span, help="is this the right file?")
    entrance = new("LayerParameter", name="_input", top=inputs)
    return inputs, [Layer("_input", entrance, last_input), *layers]


def as_matrix(array: Array) -> Array:
    """OpenCV 4 has no arrays of fewer than two axes."""
    return array.reshape(-1, 1) if array.ndim < 2 else array


def pad_detections(found: Array, layer: Layer, blobs: Mapping[str, Array]) -> Array:
    """OpenCV gives `keep_top_k` rows for each image, with zeros after the detections, which it sorts by score."""
    rows = found[0, 0][found[0, 0, :, 1] >= 0]
    rows = rows[np.lexsort((-rows[:, 2], rows[:, 0]))]
    count = max(len(blobs[layer.bottoms[0]]) * layer.message.detection_output_param.keep_top_k, len(rows), 1)
    return np.pad(rows, [(0, count - len(rows)), (0, 0)])[None, None]
