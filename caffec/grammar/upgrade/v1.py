"""The 2014 format, `layers { type: CONVOLUTION }`, rewritten as today's `layer { type: "Convolution" }`."""

from __future__ import annotations

from caffec.diagnostics import Diagnostic
from caffec.grammar import editing as edit
from caffec.proto import Document, enum_name

# Every other type is its enum name in CamelCase.
_IRREGULAR_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BN": "BN",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "NONE": "",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
_PARAM_SPEC_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
_DATA_BLOCKS = {"DATA": "data_param", "IMAGE_DATA": "image_data_param", "WINDOW_DATA": "window_data_param"}
_TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")


def upgrade_v1_layers(net: Document) -> None:
    if net.message.layers and net.message.layer:
        first_new = net.origin.at("layer").span
        raise Diagnostic(
            "mixed-layer-formats",
            "the net has both `layers` blocks (the old format) and `layer` blocks",
            net.origin.at("layers").span,
            notes=[f"the first `layer` block is at {first_new}"] if first_new else [],
            help="use one format; `caffec upgrade_net_proto_text` rewrites a file of `layers` blocks",
        )
    for old in edit.blocks(net, "layers"):
        _move_transform_fields(old)
        _convert(old, edit.open_block(net, "layer", old.origin.span))
    edit.remove(net, "layers")


def _move_transform_fields(layer: Document) -> None:
    block = _DATA_BLOCKS.get(enum_name(layer.message, "type"))
    for settings in edit.blocks(layer, block) if block else []:
        for name in _TRANSFORM_FIELDS:
            if settings.message.HasField(name):
                transform = edit.open_block(layer, "transform_param", settings.origin.span)
                edit.carry(settings, name, transform)
                edit.remove(settings, name)


def _convert(old: Document, layer: Document) -> None:
    specs: list[Document] = []
    for name in edit.present(old):
        if name == "type":
            kind = enum_name(old.message, "type")
            modern = _IRREGULAR_TYPES.get(kind, kind.title().replace("_", ""))
            edit.put(layer, "type", modern, old.origin.at("type"))
            if kind == "CROP":
                # BVLC never had this name, and its later Crop means something else.
                edit.put(edit.open_block(layer, "crop_param", old.origin.span), "align", True, old.origin.at("type"))
        elif name in _PARAM_SPEC_FIELDS:
            for position, (value, origin) in enumerate(edit.occurrences(old, name)):
                if position == len(specs):
                    specs.append(edit.open_block(layer, "param", origin.span))
                edit.put(specs[position], _PARAM_SPEC_FIELDS[name], value, origin)
        else:
            edit.carry(old, name, layer)
