"""Intel Caffe's BatchNorm, rewritten for a net whose layers are not merged."""

from caffec.diagnostics import Diagnostic
from caffec.grammar import editing as edit
from caffec.proto import Document


def move_batch_norm_fillers(net: Document) -> None:
    """Intel Caffe merges a Scale into the BatchNorm before it, so its nets give the scale's filler there."""
    if not any(layer.batch_norm_param.HasField("filler") for layer in net.message.layer):
        return
    layers = edit.blocks(net, "layer")
    for index, layer in enumerate(layers):
        if not layer.message.batch_norm_param.HasField("filler"):
            continue
        [settings] = edit.blocks(layer, "batch_norm_param")
        readers = (each for each in layers[index + 1 :] if each.message.bottom[:1] == layer.message.top[:1])
        scale = next(readers, None)
        if scale is None or scale.message.type != "Scale":
            raise Diagnostic(
                "unsupported-field",
                "Intel Caffe's `filler` is for a scale, but no Scale layer follows this BatchNorm",
                settings.origin.at("filler").span,
                help="add a Scale layer with `bias_term: true`",
            )
        if not scale.message.scale_param.HasField("filler"):
            edit.carry(settings, "filler", edit.open_block(scale, "scale_param", settings.origin.span))
        edit.remove(settings, "filler")
