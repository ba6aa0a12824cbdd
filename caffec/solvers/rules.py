"""Caffe's update rules."""

from caffec.ir.graph import Value
from caffec.solvers.base import UpdateSite, solver


@solver("SGD")
def sgd(site: UpdateSite, gradient: Value, velocity: Value) -> tuple[Value, Value]:
    # The rate is inside the history, unlike PyTorch's.
    velocity = site.message.momentum * velocity + site.rate * gradient
    return velocity, velocity
