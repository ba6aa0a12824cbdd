"""Runs a net beside its float64 reference: each layer on the reference's own bottoms, and then the whole program."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from caffec.api.nets import open_twin
from caffec.compiler.net.expansion import expand_alone
from caffec.diagnostics import quoted
from caffec.export.checking.bounds import Bounds, Error, Perturb, measure, rounded
from caffec.export.checking.samples import draw_inputs
from caffec.ir import opset
from caffec.ir.description import Param
from caffec.ir.graph import Kind
from caffec.ir.net import TRAIN, Layer, write_through
from caffec.ir.options import Options
from caffec.ir.scan import Scan
from caffec.ir.types import Array, Shape
from caffec.ir.vision import BatchedMatmul
from caffec.layers import layer_types
from caffec.proto import Document
from caffec.runtime.hosts import Reply
from caffec.runtime.net import Net
from caffec.runtime.run import Run

PRODUCTS = (opset.Conv, opset.ConvDataGrad, opset.Matmul, BatchedMatmul, Scan)


class _Result(NamedTuple):
    """An array that is compared: the index of the layer that gives it, and what it is to that layer."""

    layer: int
    what: str


_Results = dict[_Result, Array]
# Runs part of a net on the blobs given.
_Job = Callable[[Net, dict[str, Array]], _Results]


class Finding(NamedTuple):
    """The worst of some results. There is no error if nothing was compared, and `what` then says why."""

    layer: Layer
    what: str
    error: Error | None = None

    @property
    def failed(self) -> bool:
        return self.error is not None and self.error.share > 1


class Checker:
    """Call `layers` first. That runs the host layers, and every later pass replays what they gave."""

    def __init__(self, net: Net, document: Document, inputs: Mapping[str, Array], seed: int) -> None:
        self._net = net
        # The net on the reference engine, by type.
        self._twin = functools.cache(lambda dtype: open_twin(net, document, _reference_options(net.options, dtype)))
        self._layers, self._info, self._dtype = net.graph.layers, net.info, net.options.dtype
        self._trains = net.graph.state.phase == TRAIN
        self._generator = np.random.default_rng(seed)
        self._run = Run((seed % 2**32, 0))
        self._weights = {param.key: net.weights.data(param).copy() for param in net.info.params}
        self._inputs = {name: rounded(x, self._dtype) for name, x in {**self._draw(inputs), **inputs}.items()}
        self._has_products, self._is_finite = False, True

    def layers(self) -> Iterator[Finding]:
        """Bottoms are rounded to the net's type for both sides, so that both see the same ties and thresholds."""
        blobs = dict(self._inputs)
        last_use = {name: index for index, layer in enumerate(self._layers) for name in (*layer.bottoms, *layer.tops)}
        for index, layer in enumerate(self._layers):
            finding = self._call_host(index, blobs) if layer.engine == "host" else self._check_layer(index, blobs)
            for top, names in layer.aliases.items():
                write_through(blobs, names, blobs[top], np.reshape)
            for name in {*layer.bottoms, *layer.tops}:
                if last_use[name] == index:
                    del blobs[name]
            if layer in layer.peers or finding.failed:
                yield finding

    def whole_net(self) -> Iterator[Finding]:
        """The programs that users run, with all their fusion: one finding for forward, and one for any gradients."""
        finding = self._check_prefix(len(self._layers), self._net.graph.outputs)
        if not (finding and finding.failed):
            # A Softmax, an ArgMax or a host layer would hide much of what is wrong with its bottoms.
            outputs = set(self._net.graph.outputs)
            ends = [layer for layer in self._layers if layer.engine == "host" or outputs.intersection(layer.tops)]
            inner = self._check_prefix(len(self._layers), [name for layer in ends for name in layer.bottoms])
            finding = max(filter(None, (finding, inner)), key=_severity, default=None)
        if finding:
            yield self._locate() or finding if finding.failed else finding
        if self._trains and (finding := self._check_gradients()):
            yield finding

    def _draw(self, given: Mapping[str, Array]) -> dict[str, Array]:
        """For the inputs, for MemoryData, and for data layers whose data set is replaced by a shape."""
        shapes: dict[str, Shape] = {}
        for index, layer in enumerate(self._layers):
            is_fed = layer_types.get(layer.type).is_input or layer.message.HasField("memory_data_param")
            if is_fed or self._net.hosts.is_unopened(index):
                shapes.update(zip(layer.tops, self._info.top_shapes[index], strict=True))
        return draw_inputs(self._info, {name: x for name, x in shapes.items() if name not in given}, self._generator)

    def _call_host(self, index: int, blobs: dict[str, Array]) -> Finding:
        layer = self._layers[index]
        if layer_types.get(layer.type).writes_files:
            self._run.tops[index] = Reply([], {})
            return Finding(layer, "not run: it writes a file")
        if layer.bottoms:
            tops, edits = self._net.calls.forward(index, [blobs[name].copy() for name in layer.bottoms], self._run)
            blobs.update(zip(layer.tops, tops, strict=True))
            for bottom, array in edits.items():
                write_through(blobs, self._net.graph.sharing.get(bottom, [bottom]), array, np.reshape)
            return Finding(layer, "runs on the host, once for both")
        self._net.calls.run_source(index, blobs, self._run)
        for name in layer.tops:
            self._inputs[name] = blobs[name] = np.asarray(blobs[name])
        return Finding(layer, "gives both their input")

    def _check_layer(self, index: int, blobs: dict[str, Array]) -> Finding:
        layer, span = self._layers[index], range(index, index + 1)
        goes_back = self._trains and self._info.backward.layers[index]
        wanted = [name for name, wants in zip(layer.bottoms, self._info.backward.bottoms[index], strict=True) if wants]
        diffs: dict[str, Array] = {}

        def job(net: Net, feed: dict[str, Array]) -> _Results:
            run = self._replay()
            tops = net.forward(feed, span, layer.tops, goes_back, run).blobs
            results = {_top(index, name): array for name, array in tops.items()}
            if goes_back:
                # The net's own gradients are often zero, or sum to zero, and would show less than random ones.
                for name in (name for name in tops if name not in diffs):
                    diffs[name] = rounded(self._generator.standard_normal(tops[name].shape), self._dtype)
                for name, array in net.backward(diffs, span, wanted, run).items():
                    results[_Result(index, f"gradient of bottom {quoted(name)}")] = array
            return results | self._variables(net, span, goes_back)

        feed = {name: blobs[name] for name in layer.bottoms}
        has_products = any(isinstance(node.op, PRODUCTS) for node in expand_alone(self._info, index)[1].nodes)
        is_finite = all(np.isfinite(array).all() for array in feed.values())
        self._has_products |= has_products
        self._is_finite &= is_finite
        finding, expected = self._compare(job, feed, span, Bounds.of(self._net.options, has_products, is_finite))
        blobs.update((name, rounded(expected[_top(index, name)], self._dtype)) for name in layer.tops)
        return finding or Finding(layer, "has no result")

    def _check_prefix(self, stop: int, names: Iterable[str]) -> Finding | None:
        """Of these blobs after the first `stop` layers, those that are computed."""
        writers = {name: index for index in range(stop) for name in self._layers[index].tops}
        observe = list(dict.fromkeys(name for name in names if name in writers))
        computed = [name for name in observe if self._layers[writers[name]].engine != "host"]

        def job(net: Net, feed: dict[str, Array]) -> _Results:
            blobs = net.forward(feed, range(stop), observe, run=self._replay()).blobs
            return {_top(writers[name], name): blobs[name] for name in computed}

        return self._compare_whole(job, range(stop)) if computed else None

    def _locate(self) -> Finding | None:
        """By bisection, the layer with which the blobs that are still needed go out of bounds."""
        findings: dict[int, Finding | None] = {}

        def fails(stop: int) -> bool:
            needed = [*self._net.graph.outputs, *(name for layer in self._layers[stop:] for name in layer.bottoms)]
            finding = findings[stop] = self._check_prefix(stop, needed)
            return bool(finding and finding.failed)

        return findings.get(bisect.bisect_left(range(len(self._layers) + 1), True, key=fails))

    def _check_gradients(self) -> Finding | None:
        def job(net: Net, feed: dict[str, Array]) -> _Results:
            net.accumulate_gradients(feed, run=self._replay())
            return self._variables(net, net.all_layers, gradients=True)

        return self._compare_whole(job, self._net.all_layers) if any(self._info.backward.layers) else None

    def _compare_whole(self, job: _Job, span: range) -> Finding | None:
        # How far a NaN spreads differs between kernels. The layers' own checks have covered those of the inputs.
        feed = {name: np.nan_to_num(array, posinf=0, neginf=0) for name, array in self._inputs.items()}
        bounds = Bounds.of(self._net.options, self._has_products, self._is_finite, is_whole_net=True)
        return self._compare(job, feed, span, bounds)[0]

    def _compare(
        self, job: _Job, feed: dict[str, Array], span: range, bounds: Bounds
    ) -> tuple[Finding | None, _Results]:
        def run(net: Net, perturb: Perturb = np.asarray) -> _Results:
            """Each run starts from the same weights, statistics and state."""
            for _, _, param in self._params(net, span):
                net.weights.assign(param, perturb(self._weights[param.key]))
                if self._trains and net.info.is_differentiated(param):
                    net.weights.gradient(param).write(0)
            for variable in net.weights.of_kind(Kind.STATE).values():
                variable.write(0)
            return job(net, {name: perturb(array) for name, array in feed.items()})

        actual, expected = run(self._net), run(self._twin("float64"))
        errors = measure(actual, expected, bounds, lambda perturb, dtype: run(self._twin(dtype), perturb))
        findings = [Finding(self._layers[result.layer], result.what, error) for result, error in errors.items()]
        # A wrong gradient spoils those of the layers before it, so the last layer is the first to go wrong.
        failures = [finding for finding in findings if finding.failed]
        last = max(failures, key=lambda finding: finding.layer.number, default=None)
        return last or max(findings, key=_severity, default=None), expected

    def _variables(self, net: Net, span: range, gradients: bool) -> _Results:
        """The statistics that a pass has left, and its params' gradients."""
        results = {}
        for index, position, param in self._params(net, span):
            if gradients and net.info.is_differentiated(param):
                results[_Result(index, f"gradient of param {position}")] = net.weights.gradient(param).copy()
            elif self._trains and not param.learnable:
                results[_Result(index, f"statistics in param {position}")] = net.weights.data(param).copy()
        return results

    def _params(self, net: Net, span: range) -> Iterator[tuple[int, int, Param]]:
        """With each, its layer and its position there."""
        for index in (index for index in span if self._layers[index].engine != "host"):
            yield from ((index, position, use.param) for position, use in enumerate(net.info.uses[index]))

    def _replay(self) -> Run:
        """A pass records its inputs among the tops, and these may be perturbed, so it gets a copy."""
        return dataclasses.replace(self._run, tops=dict(self._run.tops))


def _top(index: int, name: str) -> _Result:
    return _Result(index, f"top {quoted(name)}")


def _severity(finding: Finding) -> float:
    return finding.error.share if finding.error else 0.0


def _reference_options(options: Options, dtype: str) -> Options:
    """In int8 the reference rounds as the net does, so what is checked is the kernels, and not the calibration."""
    if options.precision == "int8":
        return Options(optimize=False, precision="int8", scales=options.scales)
    return Options(dtype=dtype, optimize=False)
