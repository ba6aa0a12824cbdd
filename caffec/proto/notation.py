"""The notation that the schema is written in, and its translation to a protobuf file descriptor.

enum Phase: TRAIN TEST                 an enum; values count on from the last, or say NAME=3
PoolingParameter                       opens a message, new or existing; its lines are indented
    enum RoundMode: CEIL FLOOR         a nested enum; naming it again adds values
    3 stride: uint32 = 1               number, name, type, default
    order: uint32[]                    repeated, and with a number chosen from the name
    5 data: float[] packed
    1 min: float required
"""

from __future__ import annotations

import re
import textwrap
import zlib
from collections.abc import Iterable
from typing import Any

from caffec.diagnostics import Diagnostic, quoted

PACKAGE = "caffe"
# Where BVLC takes one value and a fork takes several, they go to a repeated field of the same name with this ending.
LIST_SUFFIX = "__list"

_SCALARS = {"bool", "bytes", "double", "float", "int32", "int64", "string", "uint32", "uint64"}
_ENUM = re.compile(r"enum (?P<name>\w+):(?P<values>( +\w+(=-?\d+)?)+)")
_FIELD = re.compile(
    r"((?P<number>\d{1,9}) +)?(?P<name>\w+): *(?P<type>[\w.]+)(?P<repeated>\[\])?"
    r"( +(?P<option>packed|required))?( *= *(?P<default>.+))?"
)
# Chosen numbers lie above those that most forks use and those that protobuf reserves.
_CHOSEN_NUMBERS = range(20_000, 2**29)

# The line of each field, by its message's name and its own.
_Fields = dict[tuple[str, str], re.Match[str]]


def schema_error(message: str) -> Diagnostic:
    return Diagnostic(
        "bad-schema",
        f"cannot extend the prototxt schema: {message}",
        help="correct the text given to caffec.proto.extend",
    )


def describe(caffe: str, forks: Iterable[str], extensions: Iterable[str]) -> Any:
    """The FileDescriptorProto of everything that the texts declare.

    Forks reuse each other's names and numbers, and an extension may follow any fork. So it can declare a field of
    `forks` anew, or take that field's number for one of its own.
    """
    from google.protobuf.descriptor_pb2 import FileDescriptorProto

    file = FileDescriptorProto(name="caffe.proto", package=PACKAGE)
    messages: dict[str, Any] = {}
    firm: _Fields = {}
    movable: _Fields = {}
    for texts, fields in (([caffe], firm), (forks, movable), (extensions, firm)):
        for text in texts:
            _declare(text, file, messages, fields)
    for key in firm.keys() & movable.keys():
        # Other layers may look for a block, so a block stays one.
        if movable[key]["type"] in messages and firm[key]["type"] not in messages:
            _require_agreement(key[0], movable[key], firm[key])
    taken = {(owner, line["number"]) for (owner, _), line in firm.items()}
    # Fields come last, so that they may name a type declared anywhere.
    for (owner, name), line in (firm | {key: line for key, line in movable.items() if key not in firm}).items():
        displaced = (owner, name) not in firm and (owner, line["number"]) in taken
        _add_field(file, messages, messages[owner], line, None if displaced else line["number"])
    return file


def _require_agreement(owner: str, earlier: re.Match[str], later: re.Match[str]) -> None:
    if earlier.groupdict() != later.groupdict():
        raise schema_error(f"{owner} already has the field {quoted(earlier.string)}")


def _declare(text: str, file: Any, messages: dict[str, Any], fields: _Fields) -> None:
    message = None
    for indented in textwrap.dedent(text).splitlines():
        line = indented.partition("#")[0].strip()
        if not line:
            continue
        if not indented[0].isspace():
            message = None
        if message is None and line.isidentifier():
            if line not in messages:
                messages[line] = file.message_type.add(name=line)
            message = messages[line]
        elif enum := _ENUM.fullmatch(line):
            _add_enum_values(file if message is None else message, enum["name"], enum["values"].split())
        elif message is not None and (field := _FIELD.fullmatch(line)):
            _require_agreement(message.name, fields.setdefault((message.name, field["name"]), field), field)
        else:
            raise schema_error(f"{quoted(line)} is not a message name, an enum or an indented field")


def _add_enum_values(scope: Any, name: str, values: list[str]) -> None:
    """A negative number only holds a place, so a later declaration of that value replaces it."""
    existing = [enum for enum in scope.enum_type if enum.name == name]
    enum = existing[0] if existing else scope.enum_type.add(name=name)
    labels = [value.partition("=")[0] for value in values]
    for held in [each for each in enum.value[1:] if each.number < 0 and each.name in labels]:
        enum.value.remove(held)
    numbers = {value.name: value.number for value in enum.value}
    for value in values:
        label, _, written = value.partition("=")
        following = max(numbers.values(), default=-1) + 1
        number = int(written) if written else numbers.get(label, following)
        if numbers.get(label) == number:
            continue
        if label in numbers or number in numbers.values():
            raise schema_error(f"{value} clashes with another value of the enum {name}")
        numbers[label] = number
        enum.value.add(name=label, number=number)


def _add_field(file: Any, messages: dict[str, Any], message: Any, line: re.Match[str], number: str | None) -> None:
    name = line["name"]
    # A number taken from the name is the same whichever other extensions are installed.
    chosen = _CHOSEN_NUMBERS[zlib.crc32(name.encode()) % len(_CHOSEN_NUMBERS)]
    field = message.field.add(name=name, number=int(number or chosen))
    if line["repeated"]:
        field.label = field.LABEL_REPEATED
    else:
        field.label = field.LABEL_REQUIRED if line["option"] == "required" else field.LABEL_OPTIONAL
    if line["option"] == "packed":
        field.options.packed = True
    if line["default"]:
        field.default_value = line["default"].strip('"')

    type_name = line["type"]
    if type_name in _SCALARS:
        field.type = field.Type.Value(f"TYPE_{type_name.upper()}")
    elif enum := _find_enum(file, messages, message, type_name):
        field.type, field.type_name = field.TYPE_ENUM, f".{PACKAGE}.{enum}"
    elif type_name in messages:
        field.type, field.type_name = field.TYPE_MESSAGE, f".{PACKAGE}.{type_name}"
    else:
        raise schema_error(f"{message.name}.{name} has the unknown type {quoted(type_name)}")


def _find_enum(file: Any, messages: dict[str, Any], message: Any, type_name: str) -> str | None:
    for candidate in (f"{message.name}.{type_name}", type_name):
        owner, _, name = candidate.rpartition(".")
        scope = messages.get(owner) if owner else file
        if scope is not None and any(enum.name == name for enum in scope.enum_type):
            return candidate
    return None
