"""OpenCV 4's `cv2.dnn.readNetFromCaffe` and the net that it gives, with OpenCV's names and output shapes."""

import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffec.api.nets import open_net
from caffec.diagnostics import Diagnostic, quoted, suggest, warn
from caffec.dnn.custom import CustomLayer, is_registered, with_custom_layers
from caffec.dnn.layers import (
    STATE,
    Layer,
    as_matrix,
    list_layers,
    pad_detections,
    single_assignment,
    with_direct_convolutions,
    with_opencvs_ssd,
)
from caffec.formats.files import FilePath
from caffec.formats.weights import StoredLayer, decode_weights, read_weights
from caffec.grammar import Skipped, editing, parse_file, parse_text
from caffec.ir import cost
from caffec.ir.graph import Kind
from caffec.ir.options import Options
from caffec.ir.types import Array, Shape
from caffec.ir.unit import Mode
from caffec.layers import layer_types
from caffec.proto import Document
from caffec.runtime import net as runtime

DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16 = 6, 7

Source = FilePath | bytes | bytearray | memoryview | Array
_Shapes = Sequence[int] | Sequence[Sequence[int]]


def readNetFromCaffe(
    prototxt: Source | None = None,
    caffeModel: Source | None = None,
    *,
    bufferProto: Source | None = None,
    bufferModel: Source | None = None,
) -> "Net":
    """Each file is a path or its bytes."""
    text, model = (bufferProto if prototxt is None else prototxt), (bufferModel if caffeModel is None else caffeModel)
    if text is None:
        raise Diagnostic("usage", "readNetFromCaffe needs a prototxt")
    document = _parse(text)
    if isinstance(model, str | os.PathLike):
        return Net(document, read_weights(model) if os.fspath(model) else [])
    data = b"" if model is None else bytes(model)
    return Net(document, decode_weights(memoryview(data), "<buffer>") if data else [])


def _parse(text: Source) -> Document:
    """A layer that the script implements may have any fields. It may register a new type after reading the net."""
    skipped: Skipped = {}
    if isinstance(text, str | os.PathLike):
        document = parse_file(text, "NetParameter", skipped)
    else:
        document = parse_text(bytes(text).decode("utf-8-sig", "surrogateescape"), "NetParameter", "<buffer>", skipped)
    types = {origin.span: layer.type for layer, origin in editing.occurrences(document, "layer") if layer.type}
    for problem, block in skipped.items():
        if block not in types or (types[block] in layer_types and not is_registered(types[block])):
            raise problem
    return document


def readNet(
    model: FilePath = "",
    config: Source = "",
    framework: Source = "",
    *,
    bufferModel: Source | None = None,
    bufferConfig: Source | None = None,
) -> "Net":
    """Takes the two Caffe files in either order, as OpenCV does; or "caffe", the caffemodel's bytes and the net's."""
    if not isinstance(config, str | os.PathLike) or not isinstance(framework, str):
        return readNet(framework=os.fspath(model), bufferModel=config, bufferConfig=framework)
    if framework.lower() not in ("", "caffe"):
        raise Diagnostic("usage", f"caffec reads Caffe's files, not those of {quoted(framework)}")
    if bufferConfig is not None:
        return readNetFromCaffe(bufferConfig, bufferModel)
    swapped = os.fspath(model).endswith(".prototxt") or os.fspath(config).endswith(".caffemodel")
    return readNetFromCaffe(model, config) if swapped else readNetFromCaffe(config, model)


class Net:
    """Compiled at the first `forward`, since scripts supply input shapes and some weights only after reading."""

    def __init__(self, document: Document, stored: Sequence[StoredLayer]) -> None:
        self._document = with_opencvs_ssd(single_assignment(document))
        self._inputs, self._layers = list_layers(self._document, stored)
        self._customs: dict[Layer, CustomLayer] = {}
        self._feed: dict[str, Array] = {}
        self._shapes: dict[str, Shape] = {}
        self._backend = "cpu"
        self._winograd = True
        self._net: runtime.Net | None = None
        # What the last forward pass was asked for and took, and the times by layer once somebody wants them.
        self._wanted: list[Layer] = []
        self._seconds = 0.0
        self._profile: tuple[object, Array] | None = None

    def empty(self) -> bool:
        return len(self._layers) == 1

    def setInput(self, blob: ArrayLike, name: str = "", scalefactor: float = 1.0, mean: ArrayLike = 0) -> None:
        """The input becomes (blob - mean) * scalefactor. Channels that `mean` leaves out have a mean of 0."""
        name = self._input_name(name)
        try:
            array = np.asarray(blob).astype(np.float32, casting="same_kind")
            means = np.ravel(np.asarray(mean, np.float32))
        except (TypeError, ValueError):
            raise Diagnostic("bad-input", f"the input {quoted(name)} or its mean is not an array of numbers") from None
        if means.any():
            if array.ndim < 2:
                raise Diagnostic("bad-input", f"the input {quoted(name)} has no channels to take a mean from")
            channels = array.shape[1]
            array -= np.pad(means, (0, channels))[:channels].reshape(channels, *[1] * (array.ndim - 2))
        if scalefactor != 1:
            array *= scalefactor
        self._feed[name], self._shapes[name] = array, array.shape

    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        self._shapes[self._input_name(inputName)] = tuple(map(int, shape))

    def forward(
        self, outputName: str | Sequence[str] | None = None, *, outBlobNames: Sequence[str] | None = None
    ) -> Array | tuple[Array, ...]:
        """The first output of the last layer, of the layer named, or of each in a list. Blob names work too."""
        names = outputName if outBlobNames is None else outBlobNames
        if names is None or isinstance(names, str):
            return self._run([self._find_output(names or "")])[0]
        return tuple(self._run([self._find_output(name) for name in names]))

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """Every output of each layer named."""
        layers = [self.getLayer(name) for name in outBlobNames]
        arrays = iter(self._run([(layer, top) for layer in layers for top in layer.tops]))
        return tuple(tuple(next(arrays) for _ in layer.tops) for layer in layers)

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._layers[1:])

    def getLayerId(self, layer: str) -> int:
        """-1 if there is none. OpenCV names a convolution after its top; the name in the file works too."""
        for names in ([each.name for each in self._layers], [each.written_name for each in self._layers]):
            if layer in names:
                return names.index(layer)
        return -1

    def getLayer(self, layerId: int | str) -> Layer:
        number = self.getLayerId(layerId) if isinstance(layerId, str) else int(layerId)
        if not 0 <= number < len(self._layers):
            advice = suggest(str(layerId), self.getLayerNames()) or "getLayerNames() lists them, from id 1"
            raise Diagnostic("unknown-layer", f"the net has no layer {quoted(str(layerId))}", help=advice)
        return self._layers[number]

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({layer.type or "__NetInputLayer__" for layer in self._layers}))

    def getLayersCount(self, layerType: str) -> int:
        return sum(layer.type == layerType for layer in self._layers)

    def getUnconnectedOutLayers(self) -> Array:
        read = {name for layer in self._layers if layer.tops for name in layer.bottoms}
        ends = [number for number, layer in enumerate(self._layers) if layer.tops and read.isdisjoint(layer.tops)]
        return np.array([number for number in ends if number], np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._layers[number].name for number in self.getUnconnectedOutLayers())

    def getParam(self, layer: int | str, numParam: int = 0) -> Array:
        return self._blobs_up_to(layer, numParam)[numParam]

    def setParam(self, layer: int | str, numParam: int, blob: ArrayLike) -> None:
        blobs = self._blobs_up_to(layer, numParam)
        self.getLayer(layer).blobs = [*blobs[:numParam], blob, *blobs[numParam + 1 :]]

    def setPreferableBackend(self, backendId: int) -> None:
        """The target alone chooses the device."""

    def setPreferableTarget(self, targetId: int) -> None:
        backend = "cuda" if targetId in (DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16) else "cpu"
        if backend != self._backend:
            self._backend, self._net = backend, None

    def enableFusion(self, fusion: bool) -> None:
        """The compiler decides, and every layer's output stays available."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """Turned off, every convolution runs as it does under `engine: CAFFE`."""
        if bool(useWinograd) != self._winograd:
            self._winograd, self._net, self._profile = bool(useWinograd), None, None

    def getPerfProfile(self) -> tuple[int, Array]:
        """The ticks of the last `forward`, and each layer's in one more pass, which is timed once for each size."""
        # A tick is what the script's own OpenCV says it is.
        frequency = sys.modules["cv2"].getTickFrequency() if "cv2" in sys.modules else 1e9
        request = (self._wanted, dict(self._shapes))
        if self._profile is None or self._profile[0] != request:
            self._profile = (request, self._time_layers() if self._wanted else np.zeros(len(self._layers) - 1))
        return round(self._seconds * frequency), self._profile[1] * frequency

    def getFLOPS(self, netInputShape: _Shapes) -> int:
        net = self._describe(netInputShape, Options(optimize=False))
        return sum(cost.flops(node) for graph in net.graphs(Mode.FORWARD) for node in graph.nodes)

    def getLayersShapes(self, netInputShape: _Shapes) -> tuple[Array, Any, Any]:
        """The layers' ids, the shapes of each one's inputs, and those of its outputs."""
        shapes = self._describe(netInputShape, Options()).info.blob_shapes

        def listed(names: Sequence[str]) -> tuple[Array, ...]:
            return tuple(np.array(shapes[name], np.int32) for name in names)

        inputs = tuple(listed(layer.bottoms or layer.tops) for layer in self._layers)
        return np.arange(len(inputs), dtype=np.int32), inputs, tuple(listed(layer.tops) for layer in self._layers)

    def getMemoryConsumption(self, netInputShape: _Shapes) -> tuple[int, int]:
        """The bytes of the weights, and of every layer's outputs if none shared memory."""
        info = self._describe(netInputShape, Options()).info
        blobs = [info.blob_shapes[top] for layer in self._layers for top in layer.tops]
        return 4 * sum(math.prod(param.shape) for param in info.params), 4 * sum(map(math.prod, blobs))

    def declared_shape(self) -> Shape:
        """That of the first input, or () if the file gives none."""
        shapes = (layer.input_param.shape for layer in self._document.message.layer)
        return tuple(next((each[0].dim for each in shapes if each), ()))

    def _input_name(self, name: str) -> str:
        name = name or next(iter(self._inputs), "")
        if name not in self._inputs:
            advice = suggest(name, self._inputs) or f"its inputs are: {', '.join(map(quoted, self._inputs)) or 'none'}"
            raise Diagnostic("unknown-input", f"the net has no input {quoted(name)}", help=advice)
        return name

    def _blobs_up_to(self, layer: int | str, position: int) -> Sequence[Array]:
        found = self.getLayer(layer)
        if not 0 <= position < len(found.arrays):
            raise Diagnostic("unknown-param", f"layer {quoted(found.name)} has no blob {position}")
        return found.blobs

    def _find_output(self, name: str) -> tuple[Layer, str]:
        """A layer's name comes before a blob's, which means the blob after every layer that works on it in place."""
        if name and name not in self.getLayerNames():
            for layer in reversed(self._layers):
                if name in layer.written_tops:
                    return layer, layer.tops[layer.written_tops.index(name)]
        layer = self.getLayer(name) if name else next(each for each in reversed(self._layers) if each.tops)
        if not layer.tops:
            raise Diagnostic("unknown-blob", f"layer {quoted(name)} has no output")
        return layer, layer.tops[0]

    def _open(self, shapes: Mapping[str, Shape], options: Options) -> runtime.Net:
        document = self._document if self._winograd else with_direct_convolutions(self._document)
        for layer in self._layers[1:]:
            if is_registered(layer.message.type) and layer not in self._customs:
                self._customs[layer], layer.detects = CustomLayer(layer, document), False
        document = with_custom_layers(document, list(self._customs.values())) if self._customs else document
        try:
            return open_net(document, STATE, options, shapes=shapes, seed=0)
        except Diagnostic as problem:
            if problem.code == "unknown-layer-type":
                problem.notes = (problem.notes[0], "a script can implement it, with registerLayer")
            raise

    def _describe(self, given: _Shapes, options: Options) -> runtime.Net:
        shapes: Any = given if np.ndim(given[0]) else [given]
        return self._open({name: tuple(map(int, s)) for name, s in zip(self._inputs, shapes, strict=False)}, options)

    def _ready(self) -> runtime.Net:
        net = self._net
        if net is None:
            net = self._open(self._shapes, Options(self._backend))
            try:
                net.device  # noqa: B018 (opens it)
            except Diagnostic as problem:
                if self._backend == "cpu":
                    raise
                # The target is a preference, and OpenCV falls back too.
                warn(Diagnostic(problem.code, f"running on the CPU: {problem.message}", help=problem.help))
                self._backend = "cpu"
                return self._ready()
        for layer in self._layers[1:]:
            if layer in self._customs:
                if layer.edited:
                    self._customs[layer].renew()
            elif layer.edited or net is not self._net:
                layer.load_into(net)
        self._net = net
        return net

    def _run(self, outputs: list[tuple[Layer, str]]) -> list[Array]:
        for name, needed in self._inputs.items():
            if needed and name not in self._feed:
                raise Diagnostic("missing-input", f"the input {quoted(name)} was not given", help="call setInput first")
        net, layers = self._ready(), [layer for layer, _ in outputs]
        start = time.perf_counter()
        blobs = self._pass(net, layers, [top for _, top in outputs])
        self._wanted, self._seconds = layers, time.perf_counter() - start
        return [
            pad_detections(blobs[top], layer, blobs) if layer.detects else as_matrix(blobs[top])
            for layer, top in outputs
        ]

    def _pass(self, net: runtime.Net, layers: list[Layer], tops: list[str]) -> dict[str, Array]:
        stop = max((layer.index_in(net) + 1 for layer in layers), default=0)
        # A detector's padding depends on its batch size.
        locations = [layer.bottoms[0] for layer in layers if layer.detects]
        blobs = net.forward(self._feed, range(stop), [*tops, *locations]).blobs
        return {name: array.copy() if name in self._feed else array for name, array in blobs.items()}

    def _time_layers(self) -> Array:
        net = self._ready()
        states = {variable: variable.read().copy() for variable in net.weights.of_kind(Kind.STATE).values()}
        timings = net.executor.timings = {}
        try:
            self._pass(net, self._wanted, [layer.tops[0] for layer in self._wanted])
        finally:
            net.executor.timings = None
            for variable, array in states.items():
                variable.write(array)
        seconds = np.zeros(len(self._layers))
        numbers = {net.graph.layers[layer.index_in(net)]: number for number, layer in enumerate(self._layers) if number}
        for node, spent in timings.items():
            seconds[numbers.get(node.role.layer, 0) if node.role.layer else 0] += spent
        return seconds[1:]
