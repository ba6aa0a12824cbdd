"""A layer and a solver from outside caffec. Importing this module registers them."""

from caffec import proto
from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.layers import Expansion, LayerSite, layer
from caffec.solvers import UpdateSite, solver

proto.extend("""
    SoftsignParameter
        1 softness: float = 1
    LayerParameter
        softsign_param: SoftsignParameter
""")


@layer("Softsign", blocks=("softsign_param",), in_place=True)
def softsign(site: LayerSite, x: Value) -> Expansion:
    softness = site.message.softsign_param.softness
    if softness <= 0:
        raise site.error("bad-softness", "needs a softness above 0", "softsign_param", "softness")
    divisor = softness + abs(x)
    return Expansion(x / divisor, backward=lambda dy: dy * softness / (divisor * divisor))


@solver("Signum", slots=1)
def signum(site: UpdateSite, gradient: Value, mean: Value) -> tuple[Value, Value]:
    mean = site.message.momentum * mean + (1 - site.message.momentum) * gradient
    return site.rate * ops.sign(mean), mean
