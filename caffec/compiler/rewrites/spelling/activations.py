"""Activations that are made of others."""

from caffec.compiler.rewrites.spelling.arithmetic import activate, add, clip, mul, tanh
from caffec.compiler.rewrites.spelling.views import Tensor


def softplus(x: Tensor) -> Tensor:
    return activate(x, layer_type="BNLL")


def mish(x: Tensor) -> Tensor:
    return mul(x, tanh(softplus(x)))


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return clip(add(mul(x, alpha), beta), low=0, high=1)


def elu(x: Tensor, alpha: float) -> Tensor:
    return activate(x, layer_type="ELU", elu_param={"alpha": alpha})
