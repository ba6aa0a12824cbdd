"""What a net says about itself as a function of one image: where that goes in, its shape, and which blobs answer."""

import contextlib
from collections.abc import Sequence

from caffec.compiler.net.filter_layers import filter_layers
from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.formats.files import FilePath
from caffec.formats.weights import WeightsFile
from caffec.grammar import Skipped
from caffec.ir.net import TEST, TRAIN, Layer, LayerGraph
from caffec.ir.types import Shape
from caffec.layers import HostContext, layer_types
from caffec.runtime.data.preprocessing import Preprocessing
from caffec.runtime.hosts import host_class
from caffec.runtime.opening import direct_state, read_net


def read_layers(path: FilePath, level: int | None = None, stages: Sequence[str] = ()) -> LayerGraph:
    """In phase TEST, or in TRAIN if only that has data. Unknown layers and fields are let through."""
    skipped: Skipped = {}
    document = read_net(path, skipped)
    for phase in (TEST, TRAIN):
        net = filter_layers(document, direct_state(document, phase, level, stages))
        if _data_layers(net):
            block = data_layer(net).origin.span
            for problem in skipped:
                if skipped[problem] == block:
                    message = f"the preprocessing leaves out what caffec cannot read: {problem.message}"
                    warn(Diagnostic("ignored-field", message, problem.span))
            return net
    raise Diagnostic("no-input", "the net has no input or data layer", document.origin.span)


def read_data_layer(path: FilePath, level: int | None = None, stages: Sequence[str] = ()) -> Layer:
    """That of a training net."""
    layer = data_layer(read_layers(path, level, stages))
    if not layer.message.HasField("transform_param"):
        message = "has no transform_param to take the preprocessing from"
        raise layer.problem("missing-field", message, help="name the training net, or give --mean and --scale")
    return layer


def data_layer(net: LayerGraph) -> Layer:
    """The layer whose first top is the image."""
    return (_data_layers(net) or net.layers)[0]


def _data_layers(net: LayerGraph) -> list[Layer]:
    """Layers that make their own numbers, such as DummyData, count only if there is no other."""
    sources = [(layer, layer_types.find(layer.type)) for layer in net.layers if layer.tops and not layer.bottoms]
    sources = [(layer, kind) for layer, kind in sources if not (kind and kind.expand)]
    fed = [layer for layer, kind in sources if not kind or kind.is_input or not kind.declares_shapes]
    return fed or [layer for layer, _ in sources]


def image_shape(net: LayerGraph, settings: Preprocessing, files: Sequence[WeightsFile]) -> Shape:
    """(channels, height, width), or (channels,) if nothing tells the size. A data set is opened only if need be."""
    layer = data_layer(net)
    kind, size = layer_types.find(layer.type), settings.crop_size or settings.image_size
    if kind and kind.is_source and (kind.declares_shapes or not size):
        with contextlib.suppress(Diagnostic), contextlib.closing(host_class(layer)(layer, HostContext())) as host:
            if shape := host.setup([])[0]:
                return shape[1:]
    return (_channels(net, files) or (len(settings.mean) if settings.mean.size > 1 else 3), *(size or ()))


def _channels(net: LayerGraph, files: Sequence[WeightsFile]) -> int:
    """Those that the first convolution's stored filters take, or 0."""
    stored = {layer.name: layer.blobs[0] for file in files for layer in file.layers if layer.blobs}
    first = next((layer for layer in net.layers if layer.message.HasField("convolution_param")), None)
    blob = stored.get(first.name) if first else None
    return blob.array.shape[1] * first.message.convolution_param.group if first and blob and blob.array.ndim == 4 else 0


def answer_blobs(net: LayerGraph) -> list[str]:
    """The last blobs that need no label or other input, in the order of the file. An ArgMax gives way to its scores."""
    image = data_layer(net).tops[0]
    unknown = {top for layer in _data_layers(net) for top in layer.tops} - {image}
    ends: dict[str, None] = {}
    for layer in net.layers:
        kind = layer_types.find(layer.type)
        if unknown.intersection(layer.bottoms) or (kind and (kind.loss or "argmax_param" in kind.blocks)):
            unknown.update(layer.tops)
        elif layer.bottoms and layer.tops:
            ends = {name: None for name in ends if name not in layer.bottoms} | dict.fromkeys(layer.tops)
    if not ends:
        raise Diagnostic("no-answer", f"the net computes nothing from {quoted(image)} alone")
    return list(ends)
