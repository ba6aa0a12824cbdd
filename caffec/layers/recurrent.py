"""LSTM, LSTMUnit and RNN, unrolled in time.

Only the product with the hidden state is made once per step. Every other product, and every weight
gradient, covers all steps at once. A sequence is a matrix with a row for each step of each stream.
"""

import math
from collections.abc import Sequence
from typing import Any

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.types import Shape, shape_text
from caffec.layers.base import Expansion, all_bottoms, layer
from caffec.layers.site import LayerSite

_BLOCK = "recurrent_param"
MAX_STEPS = 4096


def _per_row(column: Value, like: Value) -> Value:
    return ops.broadcast(column, like.shape, [0])


def _linear(x: Value, weights: Value) -> Value:
    return ops.matmul(x, ops.transpose(weights))


def _weight_grad(x: Value, dy: Value) -> Value:
    return ops.matmul(ops.transpose(dy), x)


def _require_shape(site: LayerSite, position: int, value: Value, shape: Shape, what: str) -> None:
    if value.shape != shape:
        message = f"needs {what} of shape {shape_text(shape)}, not {shape_text(value.shape)}"
        raise site.error("shape-mismatch", message, "bottom", position)


class _Cell:
    """One step of an LSTM for all streams. The gates come in the order input, forget, output, candidate."""

    def __init__(self, previous: Value, gate_inputs: Value, cont: Value) -> None:
        i, f, o, g = ops.split(gate_inputs, 1, [previous.shape[1]] * 4)
        self.previous = previous
        self.i, self.o, self.g = ops.sigmoid(i), ops.sigmoid(o), ops.tanh(g)
        self.f = _per_row(cont, previous) * ops.sigmoid(f)
        self.c = self.f * previous + self.i * self.g
        self.squashed = ops.tanh(self.c)
        self.h = self.o * self.squashed

    def backward(self, dc: Value, dh: Value) -> tuple[Value, Value]:
        """The gradients of the previous cell state and of the gate inputs."""
        total = dc + dh * self.o * (1 - self.squashed * self.squashed)
        gates = [
            total * self.g * self.i * (1 - self.i),
            # Caffe's formula, which is the true gradient where cont is 0 or 1.
            total * self.previous * self.f * (1 - self.f),
            dh * self.squashed * self.o * (1 - self.o),
            total * self.i * (1 - self.g * self.g),
        ]
        return total * self.f, ops.concat(gates, 1)


@layer("LSTMUnit", bottoms=3, tops=2, any_size=True)
def lstm_unit(site: LayerSite, previous: Value, gate_inputs: Value, cont: Value) -> Expansion:
    if previous.rank != 3 or previous.shape[0] != 1:
        message = f"needs a cell state of shape (1, streams, size), not {shape_text(previous.shape)}"
        raise site.error("shape-mismatch", message, "bottom", 0)
    _, streams, size = previous.shape
    _require_shape(site, 1, gate_inputs, (1, streams, 4 * size), "gate inputs")
    _require_shape(site, 2, cont, (1, streams), "sequence indicators")
    cell = _Cell(*(_squeezed(value) for value in (previous, gate_inputs, cont)))

    def backward(dc: Value, dh: Value) -> list[Value]:
        return [_unsqueezed(gradient) for gradient in cell.backward(_squeezed(dc), _squeezed(dh))]

    return Expansion([_unsqueezed(cell.c), _unsqueezed(cell.h)], backward)


def _squeezed(x: Value) -> Value:
    return ops.reshape(x, x.shape[1:])


def _unsqueezed(x: Value) -> Value:
    return ops.reshape(x, (1, *x.shape))


class _Recurrence:
    """What LSTM and RNN share: the bottoms, the affine map from x and h to each step's input, and the carry-over."""

    def __init__(self, site: LayerSite, bottoms: Sequence[Value], states: int, gates: int) -> None:
        self.site = site
        self.param: Any = site.message.recurrent_param
        self.exposed = states if self.param.expose_hidden else 0
        self._check(bottoms)
        self.x, cont, *self.statics = bottoms[: len(bottoms) - self.exposed]
        self.steps, self.streams = cont.shape
        self.size: int = self.param.num_output
        self.cont = self.by_step(ops.reshape(cont, (cont.size,)))

        self.rows = ops.reshape(self.x, (cont.size, math.prod(self.x.shape[2:])))
        self.static_rows = [ops.reshape(each, (self.streams, math.prod(each.shape[1:]))) for each in self.statics]
        width, filler = gates * self.size, self.param.weight_filler
        self.input_weights = site.param((width, self.rows.shape[1]), filler)
        bias = site.param((width,), self.param.bias_filler)
        self.static_weights = [site.param((width, rows.shape[1]), filler) for rows in self.static_rows]
        self.hidden_weights = site.param((width, self.size), filler)

        driven = _linear(self.rows, self.input_weights)
        self._driven = self.by_step(driven + ops.broadcast(bias, driven.shape, [1]))
        self._steady = [_linear(*pair) for pair in zip(self.static_rows, self.static_weights, strict=True)]
        self._carried: list[Value] = []
        exposed = [_squeezed(value) for value in bottoms[len(bottoms) - self.exposed :]]
        self.initial = exposed or [site.state((self.streams, self.size)) for _ in range(states)]

    def by_step(self, sequence: Value) -> list[Value]:
        return [ops.narrow(sequence, 0, step * self.streams, self.streams) for step in range(self.steps)]

    def step_input(self, step: int, h: Value) -> Value:
        """Call it for each step in turn, with the hidden state before that step."""
        self._carried.append(h * _per_row(self.cont[step], h))
        return ops.add_all([_linear(self._carried[step], self.hidden_weights), self._driven[step], *self._steady])

    def hidden_grad(self, step: int, input_grad: Value) -> Value:
        """The gradient of the `h` that `step_input` was given."""
        gradient = ops.matmul(input_grad, self.hidden_weights)
        return gradient * _per_row(self.cont[step], gradient)

    def tops(self, output: Value, final: Sequence[Value]) -> list[Value]:
        """Also carries the final states over to the next pass, unless they are tops."""
        sequence = ops.reshape(output, (self.steps, self.streams, self.size))
        if self.exposed:
            return [sequence, *map(_unsqueezed, final)]
        for state, value in zip(self.initial, final, strict=True):
            self.site.assign(state, value)
        return [sequence]

    def gradients(self, input_grads: Sequence[Value]) -> list[Value | None]:
        """For the bottoms and for the params made here. As in Caffe, no gradient passes through exposed states."""
        grads = ops.concat(input_grads, 0)
        steady = ops.sum(ops.reshape(grads, (self.steps, self.streams, grads.shape[1])), [0])
        statics = zip(self.statics, self.static_weights, strict=True)
        return [
            ops.reshape(ops.matmul(grads, self.input_weights), self.x.shape),
            None,
            *(ops.reshape(ops.matmul(steady, weights), static.shape) for static, weights in statics),
            *[None] * self.exposed,
            _weight_grad(self.rows, grads),
            ops.sum(grads, [0]),
            *(_weight_grad(rows, steady) for rows in self.static_rows),
            _weight_grad(ops.concat(self._carried, 0), grads),
        ]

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
        advice = "feed a long sequence in pieces: the state carries over from one pass to the next"
        site.layer.check_limit(x.shape[0], MAX_STEPS, "would be unrolled for {} steps", "bottom", help=advice)
        _require_shape(site, 1, bottoms[1], x.shape[:2], "sequence indicators")
        if inputs == 3:
            _require_shape(site, 2, bottoms[2], (x.shape[1], *bottoms[2].shape[1:]), "a static input")
        for position in range(inputs, len(bottoms)):
            _require_shape(site, position, bottoms[position], (1, x.shape[1], self.param.num_output), "a state")


@layer("LSTM", bottoms=(2, 5), tops=(1, 3), blocks=(_BLOCK,), any_size=True, backward_reads=all_bottoms, is_subnet=True)
def lstm(site: LayerSite, *bottoms: Value) -> Expansion:
    net = _Recurrence(site, bottoms, states=2, gates=4)
    h, c = net.initial
    cells = []
    for step in range(net.steps):
        cells.append(_Cell(c, net.step_input(step, h), net.cont[step]))
        h, c = cells[step].h, cells[step].c
    output = ops.concat([cell.h for cell in cells], 0)

    def backward(top_diff: Value, *_: Value) -> list[Value | None]:
        direct = net.by_step(ops.reshape(top_diff, output.shape))
        dh = dc = ops.full_like(h, 0)
        input_grads = []
        for step in reversed(range(net.steps)):
            dc, input_grad = cells[step].backward(dc, dh + direct[step])
            dh = net.hidden_grad(step, input_grad)
            input_grads.append(input_grad)
        return net.gradients(input_grads[::-1])

    return Expansion(net.tops(output, [h, c]), backward)


@layer("RNN", bottoms=(2, 4), tops=(1, 2), blocks=(_BLOCK,), any_size=True, backward_reads=all_bottoms, is_subnet=True)
def rnn(site: LayerSite, *bottoms: Value) -> Expansion:
    net = _Recurrence(site, bottoms, states=1, gates=1)
    weights = site.param((net.size, net.size), net.param.weight_filler)
    bias = site.param((net.size,), net.param.bias_filler)
    (h,) = net.initial
    states = []
    for step in range(net.steps):
        h = ops.tanh(net.step_input(step, h))
        states.append(h)
    hidden = ops.concat(states, 0)
    output = ops.tanh(_linear(hidden, weights) + ops.broadcast(bias, hidden.shape, [1]))

    def backward(top_diff: Value, *_: Value) -> list[Value | None]:
        inner = ops.reshape(top_diff, output.shape) * (1 - output * output)
        direct = net.by_step(ops.matmul(inner, weights))
        dh = ops.full_like(h, 0)
        input_grads = []
        for step in reversed(range(net.steps)):
            input_grads.append((dh + direct[step]) * (1 - states[step] * states[step]))
            dh = net.hidden_grad(step, input_grads[-1])
        return [*net.gradients(input_grads[::-1]), _weight_grad(hidden, inner), ops.sum(inner, [0])]

    return Expansion(net.tops(output, [h]), backward)
