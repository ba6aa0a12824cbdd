"""What a literal means for a field of each scalar type."""

from __future__ import annotations

import re
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from lark import Token

from caffec.diagnostics import quoted, suggest
from caffec.grammar.syntax import Strings
from caffec.proto.origins import layer_advice

_INTEGER_RANGES = {
    FieldDescriptor.TYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.TYPE_UINT32: range(2**32),
    FieldDescriptor.TYPE_INT64: range(-(2**63), 2**63),
    FieldDescriptor.TYPE_UINT64: range(2**64),
}
_LONGEST_INTEGER = 100
_INTEGER = re.compile(r"-?(?:(?P<hex>0[xX][0-9a-fA-F]+)|(?P<octal>0[0-7]*)|[1-9][0-9]*)")
_FLOAT = re.compile(
    r"(-?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?)f?|(-?(?:inf|infinity|nan))",
    re.IGNORECASE,
)
_BOOLEANS = dict.fromkeys(("true", "True", "t"), True) | dict.fromkeys(("false", "False", "f"), False)
_ESCAPE = re.compile(
    rb"\\(?:(?P<octal>[0-7]{1,3})|[xX](?P<hex>[0-9a-fA-F]{1,2})"
    rb"|(?P<unicode>(?:u[0-9a-fA-F]{4})(?:\\u[0-9a-fA-F]{4})*|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|.)"
)
_SIMPLE_ESCAPES = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))


class BadValue(Exception):
    """A diagnostic's code, what is wrong (to follow the field's name), and help."""


def scalar_value(field: Any, literal: Token | Strings) -> Any:
    if field.type == FieldDescriptor.TYPE_STRING:
        return _text(_bytes(literal))
    if field.type == FieldDescriptor.TYPE_BYTES:
        return _bytes(literal)
    if isinstance(literal, Strings):
        raise _needless_quotes(field, literal)
    if field.type == FieldDescriptor.TYPE_ENUM:
        return _enum(field.enum_type, literal)
    if field.type == FieldDescriptor.TYPE_BOOL:
        return _boolean(literal)
    if field.type in _INTEGER_RANGES:
        return _integer(literal, _INTEGER_RANGES[field.type])
    return _float(literal)


def _shown(literal: str) -> str:
    return literal if len(literal) <= 40 else literal[:40] + "..."


def _needless_quotes(field: Any, literal: Strings) -> BadValue:
    help = "remove the quotes"
    if field.containing_type.name == "V1LayerParameter" and field.name == "type":
        help = "a type in quotes goes in a `layer` block; `layers` is the old format"
    elif field.enum_type:
        help = "write one of these, with no quotes: " + ", ".join(field.enum_type.values_by_name)
    return BadValue("wrong-type", f"does not take text, such as {quoted(literal.parts[0][1:-1][:40])}", help)


def _whole_number(literal: str) -> int | None:
    match = _INTEGER.fullmatch(literal) if len(literal) <= _LONGEST_INTEGER else None
    if match is None:
        return None
    return int(literal, 16 if match["hex"] else 8 if match["octal"] else 10)


def _integer(literal: str, allowed: range) -> int:
    number = _whole_number(literal)
    if number is None:
        help = "write digits alone, with no leading zero"
        if (real := _real_number(literal)) is not None and real.is_integer() and int(real) in allowed:
            help = f"write {int(real)}"
        elif literal.isidentifier():
            help = "write a number; if this file is a template, fill it in first"
        raise BadValue("wrong-type", f"takes an integer, not {_shown(literal)}", help)
    if number not in allowed:
        help = f"use a value from {allowed[0]} to {allowed[-1]}"
        raise BadValue("out-of-range", f"cannot hold {_shown(literal)}", help)
    return number


def _real_number(literal: str) -> float | None:
    match = _FLOAT.fullmatch(literal)
    return float(match[1] or match[2]) if match else None


def _float(literal: str) -> float:
    number = _real_number(literal)
    if number is None:
        raise BadValue("wrong-type", f"takes a number, not {_shown(literal)}", "write it as in 0.01 or 1e-2")
    return number


def _boolean(literal: str) -> bool:
    if literal in _BOOLEANS:
        return _BOOLEANS[literal]
    number = _whole_number(literal)
    if number not in (0, 1):
        raise BadValue("wrong-type", f"cannot be {_shown(literal)}", "write true or false")
    return bool(number)


def _enum(enum: Any, literal: str) -> int:
    if literal in enum.values_by_name:
        return int(enum.values_by_name[literal].number)
    number = _whole_number(literal)
    if number is None or number not in [value.number for value in enum.values]:
        names = [value.name for value in enum.values]
        origin = layer_advice(literal) if enum.name == "LayerType" else None
        help = origin or suggest(_shown(literal), names) or "use one of " + ", ".join(names)
        raise BadValue("unknown-enum", f"cannot be {_shown(literal)}", help)
    return number


def _bytes(literal: Token | Strings) -> bytes:
    if not isinstance(literal, Strings):
        help = f'write "{_shown(literal)}"'
        raise BadValue("wrong-type", f"takes text in quotes, not {_shown(literal)}", help)
    try:
        parts = [part[1:-1].encode(errors="surrogateescape") for part in literal.parts]
        return b"".join(_ESCAPE.sub(_unescape, part) for part in parts)
    except UnicodeError:
        raise BadValue("bad-encoding", "holds half of a UTF-16 pair", "write the character itself") from None


def _unescape(escape: re.Match[bytes]) -> bytes:
    if escape["octal"]:
        return bytes([int(escape["octal"], 8) & 0xFF])
    if escape["hex"]:
        return bytes([int(escape["hex"], 16)])
    if escape["unicode"]:
        # The trip through UTF-16 joins surrogate pairs.
        return escape[0].decode("unicode_escape").encode("utf-16", "surrogatepass").decode("utf-16").encode()
    if escape[0][1] not in _SIMPLE_ESCAPES:
        problem = f"holds the unknown escape {quoted(escape[0].decode(errors='replace'))}"
        raise BadValue("bad-escape", problem, "write a backslash as \\\\, or use / in a path")
    return bytes([_SIMPLE_ESCAPES[escape[0][1]]])


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise BadValue("bad-encoding", "holds text that is not UTF-8", "save the file as UTF-8") from None
