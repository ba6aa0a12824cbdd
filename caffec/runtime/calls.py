"""Calls a net's host layers on behalf of a run: once each, however often the run is repeated."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from caffec.ir.description import NetInfo
from caffec.ir.graph import Role, Section
from caffec.ir.opset import HostCall
from caffec.ir.types import Array
from caffec.ir.unit import Edit
from caffec.runtime.hosts import Hosts, Mirror, Reply
from caffec.runtime.run import Abandoned, Run
from caffec.runtime.tape import felt_backward_edits
from caffec.runtime.variables import note_changes
from caffec.runtime.weights import Weights


class Misprediction(Exception):
    """These host layers do what no program can allow for: their tops change shape, or they edit these bottoms."""

    def __init__(self, layers: Iterable[int], edits: Iterable[Edit] = (), backward_edits: Iterable[Edit] = ()) -> None:
        self.layers = layers
        self.edits = edits
        self.backward_edits = backward_edits


class Calls:
    def __init__(self, info: NetInfo, hosts: Hosts, weights: Weights) -> None:
        self._info = info
        self._hosts = hosts
        self._weights = weights
        self._felt = felt_backward_edits(info, hosts.layers)
        self._mirrors = [
            (Mirror(array), find, use.param)
            for index, host in hosts.layers.items()
            for arrays, find in ((host.params, weights.data), (host.param_diffs, weights.gradient))
            for use, array in zip(info.uses[index], arrays, strict=False)
        ]

    def push_params(self) -> None:
        """Make edits to the host layers' params count."""
        for mirror, find, param in self._mirrors:
            mirror.push(find(param))

    def pull_params(self) -> None:
        """Show the host layers their params as the net has them. Edits that were not pushed are lost."""
        for mirror, find, param in self._mirrors:
            mirror.pull(find(param))

    def run_source(self, index: int, blobs: dict[str, Array], run: Run) -> None:
        """Put its tops in `blobs`, but for those that are there already."""
        names = self._info.net.layers[index].tops
        arrays = []
        for name in names:
            if name in blobs:
                arrays.append(blobs[name])
        if not names or len(arrays) < len(names):
            arrays = list(map(blobs.setdefault, names, self.forward(index, [], run).arrays))
        run.tops[index] = Reply(arrays, {})

    def forward(self, index: int, bottoms: Sequence[Array], run: Run) -> Reply:
        return self._once(run, index, Section.FORWARD, lambda: self._hosts.forward(index, bottoms))

    def serve(self, run: Run, call: HostCall, operands: list[Array]) -> Sequence[Array]:
        """A call from within a program."""
        index = call.layer
        if call.backward:
            diffs, edits = self._once(run, index, Section.BACKWARD, lambda: self._backward(call, operands))
            if edits and (news := self._felt & {(index, name) for name in edits if name not in call.edits}):
                raise Misprediction((), backward_edits=news)
            return [*diffs, *(edits.get(name, self._hosts.bottom(index, name)) for name in call.edits)]
        tops, edits = self.forward(index, operands, run)
        if edits or tuple(top.shape for top in tops) != call.shapes:
            raise Misprediction([index], [(index, name) for name in edits])
        return tops

    def _backward(self, call: HostCall, operands: list[Array]) -> Reply:
        index, wanted = call.layer, self._info.backward.bottoms[call.layer]
        split = len(operands) - len(call.rereads)
        current = dict(zip(call.rereads, operands[split:], strict=True))
        gradients, edits = self._hosts.backward(index, operands[:split], wanted, current)
        gradients += [None] * len(wanted)
        self.push_params()
        for use, gradient in zip(self._info.uses[index], gradients[len(wanted) :], strict=False):
            if gradient is not None:
                variable = self._weights.gradient(use.param)
                variable.write(variable.read() + np.reshape(gradient, variable.shape))
        given = [gradient for gradient, wants in zip(gradients, wanted, strict=False) if wants]
        diffs = [
            np.zeros(shape, call.dtype) if gradient is None else np.asarray(gradient, call.dtype).reshape(shape)
            for gradient, shape in zip(given, call.shapes, strict=False)
        ]
        return Reply(diffs, edits)

    def _once(self, run: Run, index: int, section: Section, call: Callable[[], Reply]) -> Reply:
        results = run.tops if section is Section.FORWARD else run.diffs
        if index in results:
            return results[index]
        if self._info.uses[index]:
            self.push_params()
            # The program that calls may have added to a gradient that the layer shares.
            note_changes(self._weights.gradient(use.param) for use in self._info.uses[index])
            self.pull_params()
        run.calling = Role(self._info.net.layers[index], section)
        try:
            results[index] = call()
        finally:
            is_abandoned, run.calling, run.abandoned = run.abandoned, None, False
            self.push_params()
        if is_abandoned:
            raise Abandoned
        return results[index]
