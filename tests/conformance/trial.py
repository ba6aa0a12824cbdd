"""A case made concrete: its net, and the seeded numbers that go into it."""

import dataclasses
import functools

import numpy as np

from caffec.api.nets import open_net
from caffec.diagnostics import Diagnostic
from caffec.grammar import parse_text
from caffec.ir.net import NetState
from tests.conformance.data import normal, positive
from tests.conformance.engines import REFERENCE
from tests.conformance.table import Entry


def source_layer(name, shape, kind="Input"):
    dims = " ".join(f"dim: {size}" for size in shape)
    return f'layer {{ name: "{name}" type: "{kind}" top: "{name}" {kind.lower()}_param {{ shape {{ {dims} }} }} }}'


def net_text(entry, learned=()):
    """The case's layers behind their inputs. Those named in `learned` are params, which get stored gradients."""
    kinds = dict.fromkeys(entry.bottoms, "Input") | dict.fromkeys(learned, "Parameter")
    return "\n".join(
        [*(source_layer(name, data.shape, kinds[name]) for name, data in entry.bottoms.items()), entry.layers]
    )


@functools.lru_cache(16)
def _parsed(text):
    return parse_text(text, "NetParameter")


def build(text, phase, engine):
    return open_net(_parsed(text), NetState(phase), engine.options, seed=1)


def draw_bottoms(entry, shapes=None):
    named = zip(entry.bottoms.items(), shapes or [None] * len(entry.bottoms), strict=True)
    return {name: data.array(f"{entry.name}/{name}", shape) for (name, data), shape in named}


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """What is differentiated is the net's loss plus, for each output without a loss weight, sum(output * probe)."""

    entry: Entry
    bottoms: dict
    # By `Param.key`. Those of `learnable` get gradients; the others are statistics.
    params: dict
    learnable: list
    outputs: list
    probes: dict

    @classmethod
    def of(cls, entry):
        case = entry.case
        net = build(net_text(entry), case.phase, REFERENCE)
        params = {}
        for index, param in enumerate(net.info.params):
            if case.params != "fillers":
                given = case.params[index] if index < len(case.params) else None
                data = given or (normal() if param.learnable else positive())
                net.weights.assign(param, data.array(f"{entry.name}/{index}", data.shape or param.shape))
            params[param.key] = np.float32(net.weights.data(param).read())
        learnable = [param.key for param in net.info.params if param.learnable]
        return cls(entry, {}, params, learnable, net.graph.outputs, {})._fed(net, draw_bottoms(entry))

    def reshaped(self):
        """The same net and params with bottoms of other shapes, or None if the case rules that out."""
        case = self.entry.case
        if isinstance(case.reshaped, str) or not self.bottoms:
            return None
        shapes = [array.shape for array in self.bottoms.values()]
        net = build(net_text(self.entry), case.phase, REFERENCE)
        for param in net.info.params:
            net.weights.assign(param, self.params[param.key])
        refusal = None
        for candidate in [case.reshaped] if case.reshaped else _other_shapes(shapes):
            try:
                return self._fed(net, draw_bottoms(self.entry, candidate))
            except Diagnostic as error:
                refusal = error
        raise AssertionError("give `reshaped` other shapes that the net takes, or the reason for none") from refusal

    @property
    def differentiable(self):
        """The bottoms whose gradients are compared."""
        forced = self.entry.case.force_backward
        return [name for name, data in self.entry.bottoms.items() if data.differentiable and forced]

    def prototxt(self, probed=False, learned=()):
        """With `probed`, the probes are further inputs and their sums are part of the net's loss."""
        case = self.entry.case
        lines = ["force_backward: true"] if case.backward and case.force_backward else []
        lines.append(net_text(self.entry, learned))
        for name, probe in self.probes.items() if probed else ():
            lines.append(source_layer(f"probe_{name}", probe.shape))
            lines.append(
                f'layer {{ name: "probed_{name}" type: "Eltwise" bottom: "{name}" bottom: "probe_{name}" '
                f'top: "probed_{name}" loss_weight: 1 eltwise_param {{ operation: PROD }} }}'
            )
        return "\n".join(lines)

    def feed(self, probed=False):
        return self.bottoms | {f"probe_{name}": probe for name, probe in self.probes.items() if probed}

    def _fed(self, net, bottoms):
        # Some shapes depend on the data, so only running the net tells them.
        tops = net.forward(bottoms).blobs
        layers = net.graph.layers
        losses = {top for layer in layers for top, weight in zip(layer.tops, layer.loss_weights, strict=True) if weight}
        probed = [name for name in self.outputs if name not in losses and self.entry.case.backward]
        seeds = {name: f"{self.entry.name}/probe/{index}" for index, name in enumerate(probed)}
        probes = {name: normal().array(seed, tops[name].shape) for name, seed in seeds.items()}
        return dataclasses.replace(self, bottoms=bottoms, probes=probes)


def _other_shapes(shapes):
    batch = shapes[0][:1]
    more = [(shape[0] + 1, *shape[1:]) if shape and shape[:1] == batch else shape for shape in shapes]
    larger = [(*shape[:2], *(size + 2 for size in shape[2:])) for shape in more]
    longer = [(*shape[:-1], shape[-1] + 1) if shape else shape for shape in shapes]
    return [candidate for candidate in (larger, more, longer) if candidate != shapes]


@functools.lru_cache(4)
def trial_of(entry):
    return Trial.of(entry)


@functools.lru_cache(4)
def reshaped_trial_of(entry):
    return trial_of(entry).reshaped()
