"""The 2013 format, `layers { layer { type: "conv" } }`, rewritten as the V1 format that followed it."""

from __future__ import annotations

from caffec.diagnostics import Diagnostic, quoted, suggest, warn
from caffec.grammar import editing as edit
from caffec.proto import Document

_RENAMED_TYPES = {
    "conv": "CONVOLUTION",
    "images": "IMAGE_DATA",
    "innerproduct": "INNER_PRODUCT",
    "pool": "POOLING",
}
_KEPT_TYPES = """accuracy bnll concat data dropout euclidean_loss flatten hdf5_data hdf5_output im2col
    infogain_loss lrn multinomial_logistic_loss relu sigmoid softmax softmax_loss split tanh window_data"""
_TYPES = {name: name.upper() for name in _KEPT_TYPES.split()} | _RENAMED_TYPES

_LAYER_FIELDS = ("name", "blobs", "blobs_lr", "weight_decay")
_TRANSFORM_FIELDS = ("scale", "meanfile", "cropsize", "mirror")
_WEIGHTED = ("num_output", "biasterm", "weight_filler", "bias_filler")
_WINDOW = ("pad", "kernelsize", "stride")
_DETECTION = ("det_fg_threshold", "det_bg_threshold", "det_fg_fraction", "det_context_pad", "det_crop_mode")
# For each type, the block that its settings move to, and which they are.
_SETTINGS = {
    "concat": ("concat_param", ("concat_dim",)),
    "conv": ("convolution_param", (*_WEIGHTED, *_WINDOW, "group")),
    "data": ("data_param", ("source", "batchsize", "rand_skip")),
    "dropout": ("dropout_param", ("dropout_ratio",)),
    "hdf5_data": ("hdf5_data_param", ("source", "batchsize")),
    "images": (
        "image_data_param",
        ("source", "batchsize", "rand_skip", "shuffle_images", "new_height", "new_width"),
    ),
    "infogain_loss": ("infogain_loss_param", ("source",)),
    "innerproduct": ("inner_product_param", _WEIGHTED),
    "lrn": ("lrn_param", ("local_size", "alpha", "beta", "k")),
    "pool": ("pooling_param", (*_WINDOW, "pool")),
    "window_data": ("window_data_param", ("source", "batchsize", *_DETECTION)),
}
_RENAMED_FIELDS = {name: name.removeprefix("det_") for name in _DETECTION} | {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}


def upgrade_v0_layers(net: Document) -> None:
    if not any(layer.HasField("layer") for layer in net.message.layers):
        return
    old_layers = _fold_padding(edit.blocks(edit.copy(net), "layers"))
    edit.remove(net, "layers")
    for old in old_layers:
        layer = edit.open_block(net, "layers", old.origin.span)
        for name in edit.present(old):
            if name != "layer":
                edit.carry(old, name, layer)
        for settings in edit.blocks(old, "layer"):
            _move_settings(settings, layer)


def _fold_padding(layers: list[Document]) -> list[Document]:
    """Padding was once a layer. Turn each into the `pad` of the layers that read it."""
    kept = []
    writers: dict[str, Document] = {}
    for layer in layers:
        for bottom in list(layer.message.bottom):
            if bottom in writers and writers[bottom].message.layer.type == "padding":
                _absorb_padding(writers[bottom], layer)
        writers.update(dict.fromkeys(layer.message.top, layer))
        if layer.message.layer.type != "padding":
            kept.append(layer)
    return kept


def _absorb_padding(padding: Document, reader: Document) -> None:
    counts = (len(padding.message.bottom), len(padding.message.top), len(reader.message.bottom))
    if reader.message.layer.type not in ("conv", "pool") or counts != (1, 1, 1):
        raise Diagnostic(
            "bad-padding-layer",
            f"the padding layer {quoted(padding.message.layer.name)} cannot be folded into "
            f"layer {quoted(reader.message.layer.name)}, which reads it",
            reader.origin.at("bottom").span,
            help='a padding layer has one bottom and one top, and feeds a "conv" or "pool" layer',
        )
    settings = edit.open_block(reader, "layer", reader.origin.span)
    edit.put(settings, "pad", padding.message.layer.pad, padding.origin.at("layer", "pad"))
    edit.remove(reader, "bottom")
    edit.carry(padding, "bottom", reader)


def _move_settings(settings: Document, layer: Document) -> None:
    kind = settings.message.type
    label = f"layer {quoted(settings.message.name)}"
    if kind not in _TYPES:
        raise Diagnostic(
            "unknown-layer-type",
            f"{label} has the type {quoted(kind)}, which the oldest prototxt format does not have",
            settings.origin.at("type").span,
            help=suggest(kind, _TYPES) or "use one of " + ", ".join(sorted(_TYPES)),
        )
    edit.put(layer, "type", layer.message.LayerType.Value(_TYPES[kind]), settings.origin.at("type"))
    own_block, own_fields = _SETTINGS.get(kind, ("", ()))
    for name in edit.present(settings):
        span = settings.origin.at(name).span
        if name in _LAYER_FIELDS or (name, kind) == ("hdf5_output_param", "hdf5_output"):
            edit.carry(settings, name, layer)
        elif name in _TRANSFORM_FIELDS or name in own_fields:
            block = own_block if name in own_fields else "transform_param"
            edit.carry(settings, name, edit.open_block(layer, block, span), _RENAMED_FIELDS.get(name))
        elif name != "type":
            message = f'{label} sets "{name}", which means nothing to a {quoted(kind)} layer'
            warn(Diagnostic("ignored-field", message, span, help="remove it"))
