"""`caffe.Net`."""

from __future__ import annotations

import itertools
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffe import _context
from caffe._layer import Layer
from caffe._live.net import LiveNet
from caffe._live.params import ParamBlob
from caffec.api.nets import open_net
from caffec.diagnostics import Diagnostic, quoted, suggest
from caffec.formats.files import FilePath
from caffec.ir.net import TEST, TRAIN
from caffec.ir.types import Array, shape_text
from caffec.layers import layer_types
from caffec.layers.python import PythonLayer
from caffec.runtime import loading
from caffec.runtime.opening import direct_state, read_net
from caffec.runtime.report import log_setup

Arrays = dict[str, Array]


class UnknownLayer(Diagnostic, ValueError):
    """In pycaffe this is a ValueError."""


class Net:
    """`Net(file, phase, level=0, stages=None, weights=None)`, or the older `Net(file, weights, phase)`."""

    def __init__(self, network_file: FilePath, *arguments: Any, **keywords: Any) -> None:
        if arguments and isinstance(arguments[0], str | os.PathLike):
            keywords["weights"], arguments = arguments[0], arguments[1:]
        if not arguments and "phase" not in keywords:
            raise TypeError("caffe.Net needs a phase: write caffe.Net(prototxt, weights, caffe.TEST)")
        self._open(network_file, *arguments, **keywords)

    def _open(
        self,
        file: FilePath,
        phase: int,
        level: int = 0,
        stages: Iterable[str] | None = None,
        weights: FilePath | None = None,
    ) -> None:
        if phase not in (0, 1):
            raise Diagnostic("bad-phase", f"{phase!r} is not a phase", help="give caffe.TRAIN or caffe.TEST")
        _context.start_logging()
        document = read_net(file)
        stages = [stages] if isinstance(stages, str) else stages or ()
        state = direct_state(document, (TRAIN, TEST)[phase], level, stages)
        net = open_net(document, state, _context.options(), seed=_context.seeds().getrandbits(32))
        log_setup(net)
        if weights is not None:
            loading.load_weights(net, weights)
        self._adopt(LiveNet(net))

    @classmethod
    def _of(cls, net: LiveNet) -> Net:
        self = cls.__new__(cls)
        self._adopt(net)
        return self

    def _adopt(self, net: LiveNet) -> None:
        self._live = net
        self._seeds = _context.seeds()
        weakref.finalize(net.net, net.net.hosts.close)
        # Whatever is wrong with the weights or the device shows now.
        with net.using():
            layers = net.info.net.layers
        self.blobs = OrderedDict(net.blobs)
        self.layers = [_layer_object(net, index) for index in range(len(layers))]
        self._blob_names = list(self.blobs)
        self._blobs = list(self.blobs.values())
        self._layer_names = [layer.name for layer in layers]
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        named = zip(self._layer_names, self.layers, strict=True)
        self.params = OrderedDict((name, layer.blobs) for name, layer in named if layer.blobs)
        self.top_names = OrderedDict((layer.name, list(layer.tops)) for layer in layers)
        self.bottom_names = OrderedDict((layer.name, list(layer.bottoms)) for layer in layers)
        self.inputs = [top for layer in layers if layer_types.get(layer.type).is_input for top in layer.tops]
        self.outputs = list(net.info.net.outputs)
        self._inputs = list(map(self._blob_names.index, self.inputs))
        self._outputs = list(map(self._blob_names.index, self.outputs))
        self._blob_loss_weights = [blob.diff_slot.fill for blob in self._blobs]
        self.blob_loss_weights = OrderedDict(zip(self._blob_names, self._blob_loss_weights, strict=True))

    def forward(
        self, blobs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **inputs: ArrayLike
    ) -> Arrays:
        """Run from layer `start` to layer `end`, both included. Gives the `data` of the outputs and of `blobs`."""
        if isinstance(blobs, np.ndarray) and blobs.dtype.kind in "biuf":
            raise TypeError("inputs are given by blob name: write net.forward(data=x)")
        first, last = self._index(start, 0), self._index(end, len(self.layers) - 1)
        results = self.outputs if end is None else self._live.info.net.layers[last].tops
        names = self._known([*results, *(blobs or ())])
        self._assign(inputs, self.inputs, "data")
        self._forward(first, last, names)
        return {name: self.blobs[name].data for name in names}

    def backward(
        self, diffs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **seeds: ArrayLike
    ) -> Arrays:
        """Run back from layer `start` to layer `end`. Gives the `diff` of the inputs and of `diffs`."""
        last, first = self._index(start, len(self.layers) - 1), self._index(end, 0)
        results = self.inputs if end is None else self._live.info.net.layers[first].bottoms
        names = self._known([*results, *(diffs or ())])
        self._assign(seeds, self.outputs, "diff")
        self._backward(last, first, names)
        return {name: self.blobs[name].diff for name in names}

    def forward_all(self, blobs: Sequence[str] | None = None, **inputs: ArrayLike) -> Arrays:
        """`forward` on any number of items, a batch at a time."""
        batches = [_copies(self.forward(blobs, None, None, **batch)) for batch in self._batch(inputs)]
        return self._joined(batches, inputs)

    def forward_backward_all(
        self, blobs: Sequence[str] | None = None, diffs: Sequence[str] | None = None, **arrays: ArrayLike
    ) -> tuple[Arrays, Arrays]:
        """`forward` and `backward` on any number of items. `arrays` holds inputs, and diffs of outputs."""
        forwards, backwards = [], []
        for batch in self._batch(arrays):
            seeds = {name: batch.pop(name) for name in self.outputs if name in batch}
            forwards.append(_copies(self.forward(blobs, None, None, **batch)))
            backwards.append(_copies(self.backward(diffs, None, None, **seeds)))
        return self._joined(forwards, arrays), self._joined(backwards, arrays)

    def reshape(self) -> None:
        """Give every blob the shape that follows from those of the inputs. `forward` does this too."""
        self._live.reshape()

    def clear_param_diffs(self) -> None:
        self._live.clear_gradients()

    def set_input_arrays(self, data: Array, labels: Array) -> None:
        from caffec.runtime.data.memory_data import MemoryData

        layer = next((host for host in self._live.net.hosts.layers.values() if isinstance(host, MemoryData)), None)
        if layer is None:
            raise Diagnostic("no-memory-data", "set_input_arrays needs a net with a MemoryData layer")
        layer.set_arrays(data, labels)

    def copy_from(self, filename: FilePath) -> None:
        with self._live.using():
            loading.load_weights(self._live.net, filename)

    def share_with(self, other: Net) -> None:
        """From now on, use the very weights of the layers of `other` that have this net's layers' names."""
        with other._ready().using(), self._ready().using():
            loading.share_weights(self._live.net, other._live.net)

    def save(self, filename: FilePath) -> None:
        with self._live.using():
            loading.save_weights(self._live.net, filename)

    def save_hdf5(self, filename: FilePath) -> None:
        with self._live.using():
            loading.save_weights(self._live.net, filename, hdf5=True)

    load_hdf5 = copy_from
    _set_input_arrays = set_input_arrays

    # Each callback is given a layer's index. While there are any, the layers run one by one.

    def before_forward(self, callback: Callable[[int], object]) -> None:
        self._live.forward_callbacks.before.append(callback)

    def after_forward(self, callback: Callable[[int], object]) -> None:
        self._live.forward_callbacks.after.append(callback)

    def before_backward(self, callback: Callable[[int], object]) -> None:
        self._live.backward_callbacks.before.append(callback)

    def after_backward(self, callback: Callable[[int], object]) -> None:
        self._live.backward_callbacks.after.append(callback)

    def _forward(self, start: int, end: int, wanted: Sequence[str] | None = None) -> float:
        """Gives the loss of those layers."""
        net, layers = self._ready(), self._range(start, end)
        slots = {self.blobs[name].data_slot for name in (self.outputs if wanted is None else wanted)}
        computed = net.blobs.forward_use(layers).computed
        return net.forward(None, layers, [name for slot, name in computed.items() if slot in slots]).loss

    def _backward(self, start: int, end: int, wanted: Sequence[str] = ()) -> None:
        self._ready().backward(None, self._range(end, start), wanted)

    def _top_ids(self, index: int) -> list[int]:
        return list(map(self._blob_names.index, self._live.info.net.layers[index].tops))

    def _bottom_ids(self, index: int) -> list[int]:
        return list(map(self._blob_names.index, self._live.info.net.layers[index].bottoms))

    def _ready(self) -> LiveNet:
        """The net, on the device and with the seed that the script has chosen by now."""
        net = self._live.net
        if (options := _context.options()) is not net.options and options != net.options:
            with self._live.using():
                net.move_to(options)
        if self._seeds is not _context.seeds():
            self._seeds = _context.seeds()
            net.reseed(self._seeds.getrandbits(32), restart=False)
        return self._live

    def _range(self, first: int, last: int) -> range:
        if first < 0 or last >= len(self.layers):
            raise Diagnostic("unknown-layer", f"the net's layers are numbered from 0 to {len(self.layers) - 1}")
        return range(first, max(last + 1, first))

    def _index(self, name: str | None, default: int) -> int:
        if name is None:
            return default
        if name not in self.layer_dict:
            advice = suggest(str(name), self._layer_names)
            raise UnknownLayer("unknown-layer", f"the net has no layer {quoted(str(name))}", help=advice)
        return self._layer_names.index(name)

    def _known(self, names: list[str]) -> list[str]:
        for name in names:
            if name not in self.blobs:
                raise KeyError(name)
        return names

    def _assign(self, arrays: Mapping[str, ArrayLike], expected: list[str], part: str) -> None:
        if arrays and set(arrays) != set(expected):
            given, wanted = (", ".join(map(quoted, names)) or "none" for names in (arrays, expected))
            raise Diagnostic("wrong-blobs", f"arrays were given for {given}, but the net takes {wanted}")
        for name, numbers in arrays.items():
            array, blob = np.asarray(numbers), self.blobs[name]
            sizes = zip(array.shape[::-1], blob.shape[::-1], strict=False)
            if array.shape[:1] != blob.shape[:1] or any(size not in (1, needed) for size, needed in sizes):
                message = f"{quoted(name)} has shape {shape_text(blob.shape)}, not {shape_text(array.shape)}"
                raise Diagnostic("bad-input", message, help=f"first call net.blobs[{quoted(name)}].reshape(...)")
            getattr(blob, part)[...] = array

    def _batch(self, arrays: Mapping[str, ArrayLike]) -> Iterator[Arrays]:
        """The last batch is filled up with zeros."""
        whole, size = {name: np.asarray(numbers) for name, numbers in arrays.items()}, self._blobs[0].num
        if len(set(map(len, whole.values()))) != 1:
            raise Diagnostic("bad-input", "give arrays by blob name, all with the same number of items")
        for start in range(0, _item_count(arrays), size):
            parts = {name: array[start : start + size] for name, array in whole.items()}
            yield {name: np.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1)) for name, x in parts.items()}

    def _joined(self, batches: list[Arrays], given: Mapping[str, ArrayLike]) -> Arrays:
        """Only a blob with a row for each item has padding to drop."""
        size, joined = self._blobs[0].num, {}
        for name in dict.fromkeys(itertools.chain(*batches)):
            parts = [np.atleast_1d(batch[name]) for batch in batches]
            has_items = all(len(part) == size for part in parts)
            joined[name] = np.concatenate(parts)[: _item_count(given) if has_items else None]
        return joined


def _item_count(arrays: Mapping[str, Any]) -> int:
    return len(next(iter(arrays.values())))


def _copies(arrays: Arrays) -> Arrays:
    return {name: array.copy() for name, array in arrays.items()}


def _layer_object(net: LiveNet, index: int) -> Any:
    host = net.net.hosts.layers.get(index)
    if isinstance(host, PythonLayer):
        return host.instance
    layer = Layer()
    layer.type = net.info.net.layers[index].type
    layer.blobs.extend(ParamBlob(use, net.variable) for use in net.info.uses[index])
    return layer
