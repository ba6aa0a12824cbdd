"""Guesses at what was meant by a field that its block does not have."""

from collections.abc import Sequence
from typing import Any

from caffec.diagnostics import Diagnostic, Span, printable, quoted, suggest
from caffec.proto import Message, file_descriptor
from caffec.proto.origins import fork_of_field, fork_of_layer
from caffec.registry import layer_types

_FILE_KINDS = {"NetParameter": "net", "SolverParameter": "solver"}
_OLD_LAYER_FIELDS = {
    "blobs_lr": "param { lr_mult: ... }",
    "weight_decay": "param { decay_mult: ... }",
    "blob_share_mode": "param { share_mode: ... }",
}
_MAX_BLOCKS_NAMED = 4
_BLOCK_SUFFIX = "_param"
_FROM_A_FORK = (
    "it {}, whose results depend on it; "
    "a plugin can declare it with caffec.proto.extend, in a layer type that does what the fork does"
)


def unknown_field(name: str, span: Span, enclosing: Sequence[Message], siblings: list[str]) -> Diagnostic:
    """`enclosing` runs from the whole file's message to the block at fault, which holds `siblings`."""
    descriptor = enclosing[-1].DESCRIPTOR
    name = name[:80]
    if len(enclosing) == 1 and (other := _other_file_kind(descriptor, siblings)):
        wanted = _FILE_KINDS[descriptor.name]
        message = f"this file describes a {other}, but a {wanted} is needed here"
        return Diagnostic(f"{other}-as-{wanted}", message, span, help=f"give the {wanted}'s prototxt instead")
    fork = fork_of_field(name)
    help = (
        _unknown_layer_type(enclosing)
        or _right_place(name, enclosing)
        or (fork and _FROM_A_FORK.format(f"comes from {fork}"))
        or _respelling(name, list(descriptor.fields_by_name))
        or _other_owner(name)
        or _FROM_A_FORK.format("may come from a fork of Caffe")
    )
    layers = [block for block in enclosing if block.DESCRIPTOR.name in ("LayerParameter", "V1LayerParameter")]
    notes = way_around(layers[0]) if layers and (help is _FROM_A_FORK or _unknown_layer_type(enclosing)) else []
    return Diagnostic("unknown-field", f"{descriptor.name} has no field {quoted(name)}", span, notes=notes, help=help)


def way_around(layer: Message) -> list[str]:
    """A note on how to run the rest of a net without this layer. A layer that is half read may lack its blobs."""
    if layer.bottom:
        blobs = printable(",".join(name for name in layer.bottom if name not in layer.top)) or "BLOB"
        return [f"to compile or export only the layers before it, add --outputs {blobs} (in Python, outputs=)"]
    if layer.top:
        return [f"to compile or export with an input in its place, add --shape {printable(layer.top[0])}=N,C,H,W"]
    return ["to compile or export without it, cut the net with --outputs, or replace a data layer with --shape"]


def _other_file_kind(descriptor: Any, names: list[str]) -> str | None:
    def known(message: Any) -> int:
        return sum(name in message.fields_by_name for name in names)

    if descriptor.name in _FILE_KINDS:
        for type_name, kind in _FILE_KINDS.items():
            if known(file_descriptor().message_types_by_name[type_name]) > known(descriptor):
                return kind
    return None


def _unknown_layer_type(enclosing: Sequence[Message]) -> str | None:
    # The registry is empty in a tool that only rewrites files, which cannot tell.
    known = set(layer_types)
    for block in enclosing:
        if known and block.DESCRIPTOR.name == "LayerParameter" and block.type and block.type not in known:
            fork = fork_of_layer(block.type)
            origin = f", which comes from {fork};" if fork else "; if it comes from a fork of Caffe,"
            return f"caffec has no layer type {quoted(block.type)}{origin} a plugin can add it"
    return None


def _right_place(name: str, enclosing: Sequence[Message]) -> str | None:
    message = enclosing[-1]
    is_layer = message.DESCRIPTOR.name == "LayerParameter"
    if is_layer and name in _OLD_LAYER_FIELDS:
        return f"that is from the old `layers` format; in `layer`, write {_OLD_LAYER_FIELDS[name]}"
    for outer in reversed(enclosing[:-1]):
        if name in outer.DESCRIPTOR.fields_by_name:
            return f'it belongs in the enclosing {outer.DESCRIPTOR.name}; is a "}}" above it missing?'
    blocks = [
        field.name
        for field in message.DESCRIPTOR.fields
        if field.message_type and name in field.message_type.fields_by_name
    ]
    if is_layer:
        own = f"{message.type}param".casefold()
        blocks = [block for block in blocks if block.replace("_", "") == own] or blocks
    if blocks:
        return "it belongs inside " + " or ".join(f"{block} {{ }}" for block in blocks[:_MAX_BLOCKS_NAMED])
    return None


def _respelling(name: str, known: list[str]) -> str | None:
    # All the blocks of a layer end in "_param", which alone must not make two names alike.
    if name.endswith(_BLOCK_SUFFIX):
        stem = name.removesuffix(_BLOCK_SUFFIX)
        spelt_out = [each for each in known if each.startswith(stem) and each.endswith(_BLOCK_SUFFIX)]
        known = spelt_out or [each for each in known if suggest(stem, [each.removesuffix(_BLOCK_SUFFIX)])]
    return suggest(name, known)


def _other_owner(name: str) -> str | None:
    layer = file_descriptor().message_types_by_name["LayerParameter"]
    blocks = [field.name for field in layer.fields if field.message_type and name in field.message_type.fields_by_name]
    if not blocks:
        return None
    return "it is a field of " + " and ".join(blocks[:_MAX_BLOCKS_NAMED])
