"""Functions of one number that are made of others."""

from caffec.compiler.rewrites.spelling.arithmetic import absolute, activate, add, clip, greater, less, mul, sub, tanh
from caffec.compiler.rewrites.spelling.views import Tensor

# From here on, float32 holds only whole numbers.
_WHOLE = 2.0**23


def softplus(x: Tensor) -> Tensor:
    return activate(x, layer_type="BNLL")


def mish(x: Tensor) -> Tensor:
    return mul(x, tanh(softplus(x)))


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return clip(add(mul(x, alpha), beta), low=0, high=1)


def elu(x: Tensor, alpha: float) -> Tensor:
    return activate(x, layer_type="ELU", elu_param={"alpha": alpha})


def sign(x: Tensor) -> Tensor:
    return sub(greater(x, 0.0), less(x, 0.0))


def rint(x: Tensor) -> Tensor:
    return mul(sub(add(absolute(x), _WHOLE), _WHOLE), sign(x))


def floor(x: Tensor) -> Tensor:
    nearest = rint(x)
    return sub(nearest, greater(nearest, x))


def trunc(x: Tensor) -> Tensor:
    return mul(floor(absolute(x)), sign(x))
