"""Seeded properties: agreement with protobuf's own text format, and no crash on damaged text."""

import random
import struct

import pytest
from google.protobuf import text_format

from caffec.diagnostics import Diagnostic
from caffec.grammar import parse_file, parse_text
from caffec.grammar.upgrade import upgrade_net, upgrade_solver
from caffec.proto import is_repeated, new

UPGRADES = {"NetParameter": upgrade_net, "SolverParameter": upgrade_solver}
STYLES = [
    {},
    {"as_one_line": True, "as_utf8": False},
    {"pointy_brackets": True, "use_short_repeated_primitives": True, "as_utf8": True},
]
DEBRIS = [*(bytes([byte]) for byte in b"{}<>[]:;,-.\"'\\#\n0e\xff\0"), b"layers {", b"1e99", b"\\u", b"0x"]


def random_scalar(field, rng):
    if field.enum_type:
        return rng.choice(list(field.enum_type.values)).number
    bits = rng.choice([3, 31])
    real = struct.unpack("f", rng.randbytes(4))[0]
    return {
        field.CPPTYPE_BOOL: rng.random() < 0.5,
        field.CPPTYPE_INT32: rng.randrange(-(2**bits), 2**bits),
        field.CPPTYPE_INT64: rng.randrange(-(4**bits), 4**bits),
        field.CPPTYPE_UINT32: rng.getrandbits(bits + 1),
        field.CPPTYPE_STRING: "".join(rng.choices("ab /\\\"'#{}\n\r\t\x007é网😀", k=rng.randrange(6))),
    }.get(field.cpp_type, real if real == real else 0.0)


def fill(message, rng):
    fields = list(message.DESCRIPTOR.fields)
    for field in rng.sample(fields, min(len(fields), rng.randrange(2, 7))):
        holder = getattr(message, field.name)
        for _ in range(rng.randrange(1, 4) if is_repeated(field) else 1):
            if field.message_type:
                fill(holder.add() if is_repeated(field) else holder, rng)
            elif is_repeated(field):
                holder.append(random_scalar(field, rng))
            else:
                setattr(message, field.name, random_scalar(field, rng))
    return message


def random_messages(type_name, rng, count):
    messages = (fill(new(type_name), rng) for _ in range(count))
    return [message for message in messages if message.IsInitialized()]


@pytest.mark.parametrize("type_name", UPGRADES)
def test_parser_agrees_with_protobuf(type_name):
    rng = random.Random(1)
    for message in random_messages(type_name, rng, 120):
        text = text_format.MessageToString(message, **rng.choice(STYLES))
        assert parse_text(text, type_name).message == text_format.Parse(text, new(type_name)) == message, text


@pytest.mark.parametrize("type_name", UPGRADES)
def test_damaged_text_gives_a_message_or_a_diagnostic(type_name, tmp_path):
    rng = random.Random(2)
    outcomes = set()
    for message in random_messages(type_name, rng, 250):
        text = bytearray(text_format.MessageToString(message, **rng.choice(STYLES)).encode())
        for _ in range(rng.randrange(3)):
            start = rng.randrange(len(text) + 1)
            text[start : start + rng.choice([0, 1, 9])] = rng.choice(DEBRIS)
        (tmp_path / "damaged").write_bytes(text)
        try:
            UPGRADES[type_name](parse_file(tmp_path / "damaged", type_name))
            outcomes.add("read")
        except Diagnostic as error:
            assert error.render().encode()
            outcomes.add(error.code)
    assert {"read", "syntax", "unknown-field", "unclosed-string"} <= outcomes
