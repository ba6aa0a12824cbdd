"""A net for inference as Caffe files, with each layer that only scales and shifts folded into the one before it."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from caffec import proto
from caffec.api.nets import open_net
from caffec.backends.cpu.reference.generic import evaluate
from caffec.compiler.net.expansion import expand_alone
from caffec.compiler.rewrites.affine import Affine, Product, affine_ops
from caffec.compiler.rewrites.cut import cut
from caffec.compiler.rewrites.spelling import Vocabulary, respell, spell
from caffec.export.comparison import compare, declared_inputs, sample_inputs, stray_share
from caffec.export.constants import evaluate_op
from caffec.formats.atomic import all_or_none, replacing
from caffec.formats.weights import LayerWeights, write_weights
from caffec.grammar import parse_text
from caffec.ir.graph import Graph, Value
from caffec.ir.net import Layer, NetState
from caffec.ir.opset import Broadcast, Map, Reshape
from caffec.ir.options import Options
from caffec.ir.types import Array, Shape
from caffec.layers import layer_types
from caffec.proto import Message, to_text
from caffec.runtime.net import Net


@dataclass
class CaffeFiles:
    """What a prototxt and its caffemodel are to hold."""

    name: str
    layers: list[LayerWeights] = field(default_factory=list)

    def prototxt(self) -> str:
        return to_text(proto.new("NetParameter", name=self.name or None, layer=[each.message for each in self.layers]))

    def write(self, prototxt: Path, caffemodel: Path) -> None:
        with all_or_none():
            write_weights(caffemodel, self.name, self.layers)
            with replacing(prototxt) as temporary:
                temporary.write_bytes(self.prototxt().encode())

    @contextlib.contextmanager
    def opened(
        self,
        options: Options,
        outputs: Sequence[str] | None = None,
        shapes: Mapping[str, Shape] | None = None,
        seed: int = 0,
    ) -> Iterator[Net]:
        """The net that the prototxt's text describes, with its weights."""
        document = parse_text(self.prototxt(), "NetParameter", "<written net>")
        stored = {document.origin.at("layer", number).span: each.arrays for number, each in enumerate(self.layers)}
        document = document if outputs is None else cut(document, NetState(), outputs)
        with contextlib.closing(open_net(document, NetState(), options, shapes=shapes, seed=seed)) as net:
            for layer, uses in zip(net.graph.layers, net.info.uses, strict=True):
                for use, array in zip(uses, stored[layer.origin.span] if uses else [], strict=True):
                    net.weights.assign(use.param, array)
            yield net


@dataclass
class FoldedNet(CaffeFiles):
    removed: set[Layer] = field(default_factory=set)
    # For each blob that could not keep its name, the new one.
    renamed: dict[str, str] = field(default_factory=dict)


def respell_net(net: Net, folded: FoldedNet, vocabulary: Vocabulary) -> FoldedNet:
    """With only the vocabulary's layers and fields."""
    messages = [each.message for each in folded.layers]
    if all(each.type in vocabulary and vocabulary.restricted(each) == each for each in messages):
        return folded
    with folded.opened(net.options, shapes=declared_inputs(net)) as copy:
        layers, names = respell(copy.info, folded.layers, vocabulary, evaluate_op)
    return replace(folded, layers=layers, renamed=names)


def fold_net(net: Net) -> FoldedNet:
    """The layers of the net's own state, without their rules and without the splits that Caffe adds by itself."""
    folded = FoldedNet(net.graph.name)
    for index, layer in enumerate(net.graph.layers):
        if layer in folded.removed or layer not in layer.peers:
            continue
        message, *others = spell(layer, net.info.bottom_shapes[index])
        if layer_types.get(layer.type).is_input:
            del message.input_param.shape[:]
            for shape in net.info.top_shapes[index]:
                message.input_param.shape.add(dim=shape)
        arrays = _arrays(net, index)
        if not (others or layer.aliases):
            arrays = _absorb(net, index, message, arrays, folded.removed)
        folded.layers += [LayerWeights(message, arrays), *(LayerWeights(other, []) for other in others)]
    return folded


def _arrays(net: Net, index: int) -> list[Array]:
    return [net.weights.data(use.param).read().reshape(use.shape) for use in net.info.uses[index]]


def _absorb(net: Net, index: int, message: Message, arrays: list[Array], removed: set[Layer]) -> list[Array]:
    """Make `message` do the work of the affine layers that follow it, and give its new weights."""
    layers = net.graph.layers
    block = layer_types.get(layers[index].type).filter_block
    if block is None or "bias_term" not in getattr(message, block).DESCRIPTOR.fields_by_name:
        return arrays
    graph, expanded = expand_alone(net.info, index)
    product = Product.of(expanded, [graph.inputs[use.param.port] for use in net.info.uses[index]])
    if product is None:
        return arrays
    ones = np.ones(product.channels)
    affine: Affine[Array] = Affine(ones, ones * (arrays[1] if arrays[1:] else 0))
    last = index
    while (reader := _reader(net, last)) is not None and (longer := _extend(net, reader, product, affine)):
        affine, last = longer, reader
        removed.add(layers[reader])
    if last == index:
        return arrays
    message.top[0] = layers[last].message.top[0]
    getattr(message, block).bias_term = True
    # Weights that were shared are now this layer's own.
    for spec in message.param:
        spec.ClearField("name")
        spec.ClearField("share_mode")
    weights = product.filters.scaled(arrays[0], np.asarray(affine.scale))
    return [weights.astype(np.float32), np.asarray(affine.shift, np.float32)]


def _reader(net: Net, index: int) -> int | None:
    """The one layer that reads this one's top. A top with several readers, or with a loss too, is read by a Split."""
    layers = net.graph.layers
    if layers[index].tops[0] in net.graph.outputs and not any(
        layers[index].tops[0] in x.tops for x in layers[index + 1 :]
    ):
        # A net that was cut gives this blob out as it is.
        return None
    return next(
        (later for later in range(index + 1, len(layers)) if layers[index].tops[0] in layers[later].bottoms), None
    )


def _extend(net: Net, index: int, product: Product, affine: Affine[Array]) -> Affine[Array] | None:
    """`affine` and then this layer, if all that it does is scale and shift the product's channels."""
    layer = net.graph.layers[index]
    if layer.engine == "host" or any(layer.loss_weights):
        return None
    graph, expanded = expand_alone(net.info, index)
    found = affine_ops(expanded)
    # A graph's outputs are the statistics that it updates.
    if found is None or graph.outputs:
        return None
    return product.then(affine, found, expanded.tops[0].shape, functools.partial(_numbers, _leaves(net, index, graph)))


def _leaves(net: Net, index: int, graph: Graph) -> dict[Value, Array]:
    arrays = graph.constants | {use.param.port: net.weights.data(use.param).read() for use in net.info.uses[index]}
    return {value: arrays[port].astype(np.float64) for port, value in graph.inputs.items() if port in arrays}


def _numbers(leaves: Mapping[Value, Array], value: Value) -> Array:
    """Of a value that comes from params and constants. Ops that are not elementwise give NaN, which never folds."""
    node = value.producer
    if node is None:
        return leaves[value]
    operands = [_numbers(leaves, each) for each in node.inputs]
    match node.op:
        case Map(formula):
            with np.errstate(all="ignore"):
                return evaluate(formula, operands)[0]
        case Reshape(shape):
            return operands[0].reshape(shape)
        case Broadcast(shape, axes):
            sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
            return np.broadcast_to(operands[0].reshape(sizes), shape)
    return np.full(value.shape, np.nan)


def check_folded(net: Net, folded: FoldedNet) -> float:
    """The largest relative difference between the two nets' outputs. A mismatch is an error."""
    for layer in net.graph.layers:
        if layer_types.get(layer.type).writes_files:
            message = "would overwrite its file when the export is checked"
            raise layer.problem("not-exportable", message, help="remove it, or export a deploy net")
    shapes, names = declared_inputs(net), {name: folded.renamed.get(name, name) for name in _compared_blobs(net)}
    feed = sample_inputs(shapes)
    with folded.opened(net.options, list(names.values()), shapes, net.seed) as copy:
        own = net.forward(feed, observe=names).blobs
        feed = {name: array for name, array in feed.items() if name in copy.info.blob_shapes}
        theirs = copy.forward(feed, observe=names.values()).blobs
    return max((compare(name, theirs[new], own[name], stray_share(net)) for name, new in names.items()), default=0.0)


def _compared_blobs(net: Net) -> list[str]:
    """The outputs, or the bottoms of a layer that has no named top or is a host layer, which may sort near ties."""
    written = {name for layer in net.graph.layers if layer in layer.peers for name in layer.message.top}
    unnamed = set(net.graph.outputs) - written
    names, hosted = set(net.graph.outputs) & written, set[str]()
    for layer in net.graph.layers:
        if layer.engine == "host" and layer.bottoms:
            hosted.update(layer.tops)
        if layer.engine == "host" or not layer.message.top or unnamed.intersection(layer.tops):
            names.update(layer.message.bottom)
    return sorted(names - hosted)
