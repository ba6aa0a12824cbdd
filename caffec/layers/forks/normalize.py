"""The layers called Normalize: SSD's, with a learned scale, and that of face recognition, without. And L2Normalize."""

from collections.abc import Sequence

from caffec.diagnostics import quoted
from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.net import Layer
from caffec.ir.types import Shape
from caffec.layers.base import Expansion, layer, reshape_vectors
from caffec.layers.forks.faces import is_for_faces
from caffec.layers.forks.neighbours import with_block
from caffec.layers.site import LayerSite
from caffec.proto import Message

_SSD, _FACES = "norm_param", "normalize_param"
# By the kind of norm, as on the GPU.
_FACE_EPS = {"L2": 1e-12, "L1": 1e-6}
_C3D_EPS = 1e-7


def _has_no_scale(layer: Layer) -> bool:
    message = layer.message
    for_faces, for_ssd = message.HasField(_FACES) or len(message.top) > 1, message.HasField(_SSD)
    if not (for_faces or for_ssd or message.param):
        for_faces, for_ssd = any(map(is_for_faces, layer.peers)), bool(with_block(layer, _SSD))
    if for_faces and for_ssd:
        problem = "is ambiguous: it could be SSD's Normalize, which has a scale, or that of face nets, which has none"
        raise layer.problem("ambiguous-layer", problem, help=f"give it {_SSD} for the first, or {_FACES}")
    return for_faces


def _spell(layer: Layer, message: Message, bottoms: Sequence[Shape]) -> list[Message]:
    if _has_no_scale(layer):
        message.normalize_param.SetInParent()
    return [message]


@layer(
    "Normalize",
    tops=(1, 2),
    blocks=(_SSD, _FACES),
    in_place=True,
    adapt_weights=reshape_vectors,
    any_size=True,
    spell=_spell,
)
def normalize(site: LayerSite, x: Value) -> Expansion:
    site.axis(1, x, "bottom")
    return _for_faces(site, x) if _has_no_scale(site.layer) else _for_ssd(site, x)


@layer("L2Normalize", any_size=True)
def l2_normalize(site: LayerSite, x: Value) -> Expansion:
    kept = (site.axis(0, x, "bottom"),)
    unit, inverse = _unit(x, kept, _C3D_EPS)
    return Expansion(unit, lambda dy: (dy - unit * _along(dy, unit, kept)) * inverse)


def _unit(x: Value, kept: Shape, eps: float) -> tuple[Value, Value]:
    """`x` with a length of 1 over all axes but these, and what that multiplied it by."""
    inverse = ops.broadcast(1 / ops.sqrt(ops.unbroadcast(x * x, kept) + eps), x.shape, kept)
    return x * inverse, inverse


def _along(dy: Value, unit: Value, kept: Shape) -> Value:
    return ops.broadcast(ops.unbroadcast(dy * unit, kept), unit.shape, kept)


def _for_ssd(site: LayerSite, x: Value) -> Expansion:
    param = site.message.norm_param
    scale_axes = [] if param.channel_shared else [1]
    filler = param.scale_filler if param.HasField("scale_filler") else 1.0
    scale = ops.broadcast(site.param((x.shape[1],) * len(scale_axes), filler), x.shape, scale_axes)
    kept = (0,) if param.across_spatial else ops.other_axes(x, [1])
    unit, inverse = _unit(x, kept, param.eps)

    def backward(dy: Value) -> list[Value]:
        scaled = dy * scale
        return [(scaled - unit * _along(scaled, unit, kept)) * inverse, ops.unbroadcast(dy * unit, scale_axes)]

    return Expansion(unit * scale, backward)


def _for_faces(site: LayerSite, bottom: Value) -> Expansion:
    """Across channels. The tops have four axes, and the second is the norm."""
    param = site.message.normalize_param
    kind = param.normalize_type
    if kind not in _FACE_EPS:
        message = f"has the unknown normalize_type {quoted(kind)}"
        raise site.error("bad-value", message, _FACES, "normalize_type", help='use "L1" or "L2"')
    x = ops.reshape(bottom, bottom.shape + (1,) * (4 - bottom.rank))
    kept = ops.other_axes(x, [1])
    total = ops.sum(x * x if kind == "L2" else abs(x), [1]) + _FACE_EPS[kind]
    norm = ops.sqrt(total) if kind == "L2" else total
    inverse = ops.broadcast(1 / norm, x.shape, kept)
    unit = x * inverse

    def backward(dy: Value, norm_diff: Value | None = None) -> Value:
        outward = unit if kind == "L2" else ops.sign(x)
        dx = dy - outward * _along(dy, unit, kept)
        if not param.fix_gradient:
            dx = dx * inverse
        if param.bp_norm and norm_diff is not None:
            dx = dx + outward * ops.broadcast(ops.reshape(norm_diff, norm.shape), x.shape, kept)
        return ops.reshape(dx, bottom.shape)

    return Expansion([unit, ops.reshape(norm, (x.shape[0], 1, *x.shape[2:]))][: site.top_count], backward)
