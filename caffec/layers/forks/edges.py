"""Edge detection in HED and RCF: their data layer, RCF's AutoCrop, and their balanced SigmoidCrossEntropyLoss.

That loss has BVLC's name and no field of its own, so the rest of the net has to show which of the three is meant.
"""

from collections.abc import Sequence

from caffec import proto
from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.net import Layer
from caffec.ir.types import Shape
from caffec.layers.base import Expansion, LayerType, layer, layer_types
from caffec.layers.crop import cut
from caffec.layers.forks.aligned_crop import later_layer, required_offsets
from caffec.layers.shape_checks import require_images
from caffec.layers.site import LayerSite
from caffec.proto import Message

_DATA, _AUTO_CROP = "ImageLabelmapData", "AutoCrop"
# How much more RCF weighs the pixels that are not edges.
_RCF_NEGATIVE_GAIN = 1.1

layer_types.add(
    _DATA, LayerType(_DATA, 0, 2, ("image_data_param", "transform_param"), is_source=True), replaceable=True
)


def _spell_auto_crop(crop: Layer, message: Message, bottoms: Sequence[Shape]) -> list[Message]:
    message.type = "Crop"
    message.crop_param.offset[:] = required_offsets(crop)
    return [message]


@layer(_AUTO_CROP, bottoms=2, blocks=("crop_param",), any_size=True, value_bottoms=1, spell=_spell_auto_crop)
def auto_crop(site: LayerSite, x: Value, model: Value) -> Expansion:
    require_images(site, x)
    return cut(site, x, model, required_offsets(site.layer))


def _has(layer: Layer, kind: str) -> bool:
    return any(each.type == kind for each in layer.peers)


def _stated_balance(layer: Layer) -> str | None:
    param = layer.message.loss_param
    return proto.enum_name(param, "balance") if param.HasField("balance") else None


def keeps_soft_labels(data: Layer) -> bool:
    """RCF's ImageLabelmapData gives each pixel's share of 255, and HED's rounds that to 0 or 1."""
    stated = set(map(_stated_balance, data.peers)) & {"HED", "RCF"}
    return "RCF" in stated if stated else _has(data, _AUTO_CROP)


def balance_of(loss: Layer) -> str:
    """Whose SigmoidCrossEntropyLoss this is: "BVLC", "HED" or "RCF"."""
    param = loss.message.loss_param
    unread = [name for name in ("ignore_label", "normalization", "normalize") if param.HasField(name)]
    if stated := _stated_balance(loss):
        if unread and stated != "BVLC":
            message = f"has {unread[0]}, which {stated}'s loss does not read"
            raise loss.problem("conflicting-fields", message, "loss_param", unread[0])
        return stated
    is_rcf = _has(loss, _AUTO_CROP)
    if not is_rcf and not _has(loss, _DATA):
        return "BVLC"
    doubt = f"the loss has {unread[0]}" if unread else None
    if not is_rcf and (later := later_layer(loss)):
        doubt = f"it has {later}, which HED lacks"
    if doubt:
        message = (
            "is ambiguous: HED and RCF each balance the two classes in their own way, and BVLC does not; "
            f"the net has {_AUTO_CROP if is_rcf else _DATA}, but {doubt}"
        )
        raise loss.problem("ambiguous-layer", message, help="in loss_param, set balance to BVLC, HED or RCF")
    return "RCF" if is_rcf else "HED"


def spell_balance(loss: Layer, message: Message, bottoms: Sequence[Shape]) -> list[Message]:
    if (balance := balance_of(loss)) != "BVLC":
        message.loss_param.balance = balance
    return [message]


def balancing_weights(balance: str, targets: Value) -> tuple[Value, Value]:
    """For a row of targets to each image, the weights of the losses and those of the gradients.

    Each class weighs the other's share of the image. Targets between 0 and 1 have no loss, but in HED a gradient.
    """
    is_edge, is_clear = ops.equal(targets, 1), ops.equal(targets, 0)
    edges, clear = ops.sum(is_edge, [1]), ops.sum(is_clear, [1])
    counted, gain = ops.maximum(edges + clear, 1), _RCF_NEGATIVE_GAIN if balance == "RCF" else 1
    of_edges, of_clear = (ops.broadcast(each / counted, targets.shape, [0]) for each in (clear, gain * edges))
    weights = is_edge * of_edges + is_clear * of_clear
    return weights, weights if balance == "RCF" else ops.where(is_edge + is_clear, weights, 1)
