"""LSTM, LSTMUnit and RNN.

Each pass is one `Scan`, which holds only the product with the hidden state. Every other product, and every weight
gradient, covers all time steps at once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.scan import Body, scan
from caffec.ir.types import Shape, shape_text
from caffec.layers.base import Expansion, all_bottoms, layer
from caffec.layers.site import LayerSite

_BLOCK = "recurrent_param"


def _per_unit(cont: Value, size: int) -> Value:
    return ops.broadcast(cont, (*cont.shape, size), [0, 1])


def _rows(sequence: Value) -> Value:
    """A matrix with a row for each time step of each stream."""
    return ops.reshape(sequence, (math.prod(sequence.shape[:2]), math.prod(sequence.shape[2:])))


def _linear(x: Value, weights: Value) -> Value:
    return ops.matmul(x, ops.transpose(weights))


def _weight_grad(x: Value, dy: Value) -> Value:
    return ops.matmul(ops.transpose(dy), x)


def _require_shape(site: LayerSite, position: int, value: Value, shape: Shape, what: str) -> None:
    if value.shape != shape:
        message = f"needs {what} of shape {shape_text(shape)}, not {shape_text(value.shape)}"
        raise site.error("shape-mismatch", message, "bottom", position)


class _Cell(NamedTuple):
    """What an LSTM's time step keeps for its gradient. The gates come in the order input, forget, output, candidate."""

    previous: Value
    i: Value
    f: Value
    o: Value
    g: Value
    squashed: Value

    def backward(self, dc: Value, dh: Value) -> tuple[Value, list[Value]]:
        """The gradients of the previous cell state and of the gate inputs."""
        total = dc + dh * self.o * (1 - self.squashed * self.squashed)
        gates = [
            total * self.g * self.i * (1 - self.i),
            # Caffe's formula, which is the true gradient where cont is 0 or 1.
            total * self.previous * self.f * (1 - self.f),
            dh * self.squashed * self.o * (1 - self.o),
            total * self.i * (1 - self.g * self.g),
        ]
        return total * self.f, gates


def _run_cell(previous: Value, gate_inputs: Sequence[Value], cont: Value) -> tuple[Value, Value, _Cell]:
    """The new cell state and hidden state. All operands have one shape."""
    i, f, o, g = gate_inputs
    i, f, o, g = ops.sigmoid(i), cont * ops.sigmoid(f), ops.sigmoid(o), ops.tanh(g)
    c = f * previous + i * g
    squashed = ops.tanh(c)
    return c, o * squashed, _Cell(previous, i, f, o, g, squashed)


@layer("LSTMUnit", bottoms=3, tops=2, any_size=True)
def lstm_unit(site: LayerSite, previous: Value, gate_inputs: Value, cont: Value) -> Expansion:
    if previous.rank != 3 or previous.shape[0] != 1:
        message = f"needs a cell state of shape (1, streams, size), not {shape_text(previous.shape)}"
        raise site.error("shape-mismatch", message, "bottom", 0)
    _, streams, size = previous.shape
    _require_shape(site, 1, gate_inputs, (1, streams, 4 * size), "gate inputs")
    _require_shape(site, 2, cont, (1, streams), "sequence indicators")
    c, h, cell = _run_cell(previous, ops.split(gate_inputs, 2, [size] * 4), _per_unit(cont, size))

    def backward(dc: Value, dh: Value) -> list[Value]:
        previous_grad, gate_grads = cell.backward(dc, dh)
        return [previous_grad, ops.concat(gate_grads, 2)]

    return Expansion([c, h], backward)


class Weights(NamedTuple):
    """Of the affine map from x, the static inputs and h to the gate inputs; or their gradients."""

    input: Value
    bias: Value
    statics: list[Value]
    hidden: Value


# Those of x and of the static inputs, and those of the weights.
_Gradients = tuple[list[Value], Weights]


class Recurrence:
    """The time steps of one pass, from the `initial` states, of which h is the first."""

    def __init__(
        self, x: Value, cont: Value, statics: Sequence[Value], weights: Weights, initial: Sequence[Value]
    ) -> None:
        self.x, self.cont, self.statics, self.weights = x, cont, statics, weights
        self.steps, self.streams = cont.shape
        self.size = weights.hidden.shape[1]
        self.gates = weights.hidden.shape[0] // self.size
        self.rows = _rows(x)
        self.static_rows = [ops.reshape(each, (self.streams, math.prod(each.shape[1:]))) for each in statics]

        driven = _linear(self.rows, weights.input)
        driven = self.sequence(driven + ops.broadcast(weights.bias, driven.shape, [1]))
        for rows, matrix in zip(self.static_rows, weights.statics, strict=True):
            driven = driven + ops.broadcast(_linear(rows, matrix), driven.shape, [1, 2])
        self._driven = ops.split(driven, 2, [self.size] * self.gates)
        # What each h is multiplied by before the next time step reads it. For the last, any number will do.
        following = ops.narrow(ops.concat([cont, cont], 0), 0, 1, self.steps)
        self._next_cont = _per_unit(following, self.size)
        self._initial = [ops.reshape(state, (1, self.streams, self.size)) for state in initial]

    def sequence(self, rows: Value) -> Value:
        return ops.reshape(rows, (self.steps, self.streams, rows.shape[1]))

    def forward(self, step: Body) -> tuple[list[Value], list[Value]]:
        """The final states, and the sequences of h and of what `step` gives out.

        `step` takes the gate inputs, the states after h, and cont. It gives the states, h first.
        """

        def body(products: list[Value], states: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            cont, next_cont, *driven = rows
            (h, *others), given = step([a + b for a, b in zip(products, driven, strict=True)], states[1:], [cont])
            return [h * next_cont, *others], [states[0], h, *given]

        h, *others = self._initial
        first = h * _per_unit(ops.narrow(self.cont, 0, 0, 1), self.size)
        sequences = [_per_unit(self.cont, self.size), self._next_cont, *self._driven]
        final, (self._carried, *given) = scan(body, ops.transpose(self.weights.hidden), [first, *others], sequences)
        final[0] = ops.narrow(given[0], 0, self.steps - 1, 1)
        return final, given

    def backward(self, step: Body, h_grads: Value, tape: Sequence[Value]) -> _Gradients:
        """As in Caffe, no gradient passes through the initial or final states.

        `step` takes the gradient of h, those of the other states, and a time step of the tape. It gives the gradients
        of those states before it, and of the gate inputs.
        """

        def body(products: list[Value], states: list[Value], rows: list[Value]) -> tuple[list[Value], Sequence[Value]]:
            next_cont, direct, *taped = rows
            others, gates = step([products[0] * next_cont + direct], states[self.gates :], taped)
            return [*gates, *others], gates

        zeros = [ops.full_like(self._initial[0], 0)] * (self.gates + len(self._initial) - 1)
        _, gates = scan(body, self.weights.hidden, zeros, [self._next_cont, h_grads, *tape], reverse=True)
        sequence = ops.concat(gates, 2)
        grads, steady = _rows(sequence), ops.sum(sequence, [0])
        statics = zip(self.statics, self.weights.statics, strict=True)
        inputs = [
            ops.reshape(ops.matmul(grads, self.weights.input), self.x.shape),
            *(ops.reshape(ops.matmul(steady, matrix), static.shape) for static, matrix in statics),
        ]
        return inputs, Weights(
            _weight_grad(self.rows, grads),
            ops.sum(grads, [0]),
            [_weight_grad(rows, steady) for rows in self.static_rows],
            _weight_grad(_rows(self._carried), grads),
        )


def run_lstm(net: Recurrence, clip: float = 0) -> tuple[list[Value], Value, Callable[[Value], _Gradients]]:
    """The final states, the sequence of h, and its backward function. A positive `clip` bounds the gates' gradients."""

    def step(gate_inputs: list[Value], states: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        c, h, cell = _run_cell(states[0], gate_inputs, rows[0])
        return [h, c], list(cell)

    def step_back(dh: list[Value], dc: list[Value], cell: list[Value]) -> tuple[list[Value], list[Value]]:
        previous_grad, gates = _Cell(*cell).backward(dc[0], dh[0])
        return [previous_grad], [ops.minimum(ops.maximum(each, -clip), clip) for each in gates] if clip > 0 else gates

    final, (output, *cells) = net.forward(step)
    return final, output, lambda top_diff: net.backward(step_back, top_diff, cells)


class _Wiring:
    """What LSTM and RNN share: the order of their bottoms and params, and states that are exposed or carried over."""

    def __init__(self, site: LayerSite, bottoms: Sequence[Value], states: int, gates: int) -> None:
        self.site = site
        self.param: Any = site.message.recurrent_param
        self.exposed = states if self.param.expose_hidden else 0
        self._check(bottoms)
        x, cont, *statics = bottoms[: len(bottoms) - self.exposed]
        size = self.param.num_output

        def matrix(columns: int) -> Value:
            return site.param((gates * size, columns), self.param.weight_filler)

        weights = Weights(
            matrix(math.prod(x.shape[2:])),
            site.param((gates * size,), self.param.bias_filler),
            [matrix(math.prod(each.shape[1:])) for each in statics],
            matrix(size),
        )
        self._kept = [] if self.exposed else [site.state((cont.shape[1], size)) for _ in range(states)]
        self.net = Recurrence(x, cont, statics, weights, [*bottoms[len(bottoms) - self.exposed :], *self._kept])

    def finish(self, final: Sequence[Value]) -> Sequence[Value]:
        """Carries the final states over, or gives them as tops."""
        for state, value in zip(self._kept, final, strict=False):
            self.site.assign(state, value)
        return final[: self.exposed]

    def in_order(self, gradients: _Gradients) -> list[Value | None]:
        (dx, *statics), weights = gradients
        params = [weights.input, weights.bias, *weights.statics, weights.hidden]
        return [dx, None, *statics, *[None] * self.exposed, *params]

    def _check(self, bottoms: Sequence[Value]) -> None:
        site, x, inputs = self.site, bottoms[0], len(bottoms) - self.exposed
        if self.param.num_output == 0:
            raise site.error("missing-field", "needs a num_output of 1 or more", _BLOCK, "num_output")
        advice = "expose_hidden adds a bottom and a top for each state: h, and in an LSTM then c"
        if inputs not in (2, 3):
            message = f"has {len(bottoms)} bottoms, but takes {2 + self.exposed}, or one more for a static input"
            raise site.error("wrong-bottom-count", message, "bottom", help=advice)
        if site.top_count != 1 + self.exposed:
            message = f"has {site.top_count} tops, but produces {1 + self.exposed}"
            raise site.error("wrong-top-count", message, "top", help=advice)
        if x.rank < 2 or x.shape[0] == 0:
            message = f"needs an input of shape (steps, streams, ...) with a step or more, not {shape_text(x.shape)}"
            raise site.error("shape-mismatch", message, "bottom", 0)
        _require_shape(site, 1, bottoms[1], x.shape[:2], "sequence indicators")
        if inputs == 3:
            _require_shape(site, 2, bottoms[2], (x.shape[1], *bottoms[2].shape[1:]), "a static input")
        for position in range(inputs, len(bottoms)):
            _require_shape(site, position, bottoms[position], (1, x.shape[1], self.param.num_output), "a state")


@layer("LSTM", bottoms=(2, 5), tops=(1, 3), blocks=(_BLOCK,), any_size=True, backward_reads=all_bottoms, is_subnet=True)
def lstm(site: LayerSite, *bottoms: Value) -> Expansion:
    wiring = _Wiring(site, bottoms, states=2, gates=4)
    final, output, backward = run_lstm(wiring.net)
    return Expansion([output, *wiring.finish(final)], lambda top_diff, *_: wiring.in_order(backward(top_diff)))


@layer("RNN", bottoms=(2, 4), tops=(1, 2), blocks=(_BLOCK,), any_size=True, backward_reads=all_bottoms, is_subnet=True)
def rnn(site: LayerSite, *bottoms: Value) -> Expansion:
    wiring = _Wiring(site, bottoms, states=1, gates=1)
    net = wiring.net
    weights = site.param((net.size, net.size), wiring.param.weight_filler)
    bias = site.param((net.size,), wiring.param.bias_filler)

    def step(gate_inputs: list[Value], *_: list[Value]) -> tuple[list[Value], list[Value]]:
        return [ops.tanh(gate_inputs[0])], []

    def step_back(dh: list[Value], _: list[Value], h: list[Value]) -> tuple[list[Value], list[Value]]:
        return [], [dh[0] * (1 - h[0] * h[0])]

    final, (states,) = net.forward(step)
    hidden = _rows(states)
    output = ops.tanh(_linear(hidden, weights) + ops.broadcast(bias, hidden.shape, [1]))

    def backward(top_diff: Value, *_: Value) -> list[Value | None]:
        inner = _rows(top_diff) * (1 - output * output)
        shared = net.backward(step_back, net.sequence(ops.matmul(inner, weights)), [states])
        return [*wiring.in_order(shared), _weight_grad(hidden, inner), ops.sum(inner, [0])]

    return Expansion([net.sequence(output), *wiring.finish(final)], backward)
