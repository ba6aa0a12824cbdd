"""Caffe's update rules."""

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.solvers.base import UpdateSite, solver


@solver("SGD", rate_in_history=True)
def sgd(site: UpdateSite, gradient: Value, velocity: Value) -> tuple[Value, Value]:
    # The rate is inside the history, unlike PyTorch's.
    velocity = site.message.momentum * velocity + site.rate * gradient
    return velocity, velocity


@solver("Nesterov", rate_in_history=True)
def nesterov(site: UpdateSite, gradient: Value, previous: Value) -> tuple[Value, Value]:
    momentum = site.message.momentum
    velocity = momentum * previous + site.rate * gradient
    return (1 + momentum) * velocity - momentum * previous, velocity


@solver("AdaGrad", takes_momentum=False, squares=(0,))
def adagrad(site: UpdateSite, gradient: Value, squares: Value) -> tuple[Value, Value]:
    squares = squares + gradient * gradient
    return site.rate * gradient / (ops.sqrt(squares) + site.message.delta), squares


@solver("RMSProp", takes_momentum=False, squares=(0,))
def rmsprop(site: UpdateSite, gradient: Value, squares: Value) -> tuple[Value, Value]:
    squares = _moving_average(squares, gradient * gradient, site.message.rms_decay)
    return site.rate * gradient / (ops.sqrt(squares) + site.message.delta), squares


@solver("AdaDelta", slots=2, squares=(0, 1))
def adadelta(site: UpdateSite, gradient: Value, squares: Value, moves: Value) -> tuple[Value, Value, Value]:
    decay, delta = site.message.momentum, site.message.delta
    squares = _moving_average(squares, gradient * gradient, decay)
    move = gradient * ops.sqrt((moves + delta) / (squares + delta))
    return site.rate * move, squares, _moving_average(moves, move * move, decay)


@solver("Adam", slots=2, squares=(1,))
def adam(site: UpdateSite, gradient: Value, mean: Value, squares: Value) -> tuple[Value, Value, Value]:
    beta1, beta2, time = site.message.momentum, site.message.momentum2, site.iteration + 1
    mean = _moving_average(mean, gradient, beta1)
    squares = _moving_average(squares, gradient * gradient, beta2)
    correction = ops.sqrt(1 - ops.power(beta2, time)) / (1 - ops.power(beta1, time))
    # Caffe adds delta to the root before the correction, unlike the paper.
    return site.rate * correction * mean / (ops.sqrt(squares) + site.message.delta), mean, squares


def _moving_average(average: Value, sample: Value, decay: float) -> Value:
    return decay * average + (1 - decay) * sample
