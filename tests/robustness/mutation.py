"""Token-level changes to valid prototxt."""

import re

from caffec import proto
from caffec.layers import layer_types

_TOKEN = re.compile(r'"[^"]*"|[\w.+-]+|\S')
_INTEGERS = [0, 0, 1, 2, 3, 7, -1, -2, -5, 33, 1000, 65535, 10**6, 2**31 - 1, 2**31, 2**32 - 1, -(2**31), 2**63 - 1]
_FLOATS = ["0", "1", "-1", "0.5", "1e-45", "3e38", "-3e38", "1e400", "inf", "-inf", "nan"]
_STRINGS = ['""', '"a/b"', '"."', r'"a\nb"', r'"\000"', '"%s {}"', '"é"']


def mutate(text, root, random):
    """One to three changes. `root` names the message that the text is."""
    tokens = _TOKEN.findall(text)
    for _ in range(random.choice([1, 1, 2, 3])):
        change = random.choice([_new_number, _new_number, _new_string, _new_type, _drop, _double, _add, _add])
        change(tokens, root, random)
    return " ".join(tokens)


def _values(tokens, pattern):
    return [index for index, token in enumerate(tokens) if re.fullmatch(pattern, token)]


def _new_number(tokens, root, random):
    if places := _values(tokens, r"-?[\d.][\d.e-]*"):
        place = random.choice(places)
        tokens[place] = str(random.choice(_INTEGERS if tokens[place].lstrip("-").isdigit() else _FLOATS))


def _new_string(tokens, root, random):
    if places := _values(tokens, '".*"'):
        others = [tokens[place] for place in places]
        tokens[random.choice(places)] = random.choice(random.choice([others, _STRINGS]))


def _new_type(tokens, root, random):
    if places := [place + 2 for place in _values(tokens[:-2], "type")]:
        tokens[random.choice(places[-2:])] = f'"{random.choice(sorted(layer_types))}"'


def _some_field(tokens, random):
    """The slice of one field, be it a scalar, a list or a block."""
    starts = [index for index, token in enumerate(tokens[1:]) if token in (":", "{") and tokens[index] != ":"]
    start, depth = random.choice(starts or [0]), 0
    for stop in range(start + 1, len(tokens)):
        depth += (tokens[stop] in ("{", "[")) - (tokens[stop] in ("}", "]"))
        if depth <= 0 and tokens[stop] != ":":
            return slice(start, stop + 1)
    return slice(start, None)


def _drop(tokens, root, random):
    del tokens[_some_field(tokens, random)]


def _double(tokens, root, random):
    tokens[_some_field(tokens, random)] *= 2


def _add(tokens, root, random):
    """A scalar field of the schema that the text lacks, in one of the blocks that it has."""
    open_blocks = [proto.new(root).DESCRIPTOR]
    blocks = [(0, open_blocks[0])]
    for index, token in enumerate(tokens):
        if token == "{":
            name = tokens[index - 2] if tokens[index - 1] == ":" else tokens[index - 1]
            open_blocks.append(open_blocks[-1].fields_by_name[name].message_type)
            blocks += [(index + 1, open_blocks[-1])] * (4 if name.endswith("_param") else 1)
        elif token == "}":
            open_blocks.pop()
    place, block = random.choice(blocks[len(blocks) // 2 :])
    if fields := [field for field in block.fields if not field.message_type and field.name not in tokens]:
        field = random.choice(fields)
        choices = {
            field.CPPTYPE_BOOL: ["true", "false"],
            field.CPPTYPE_FLOAT: _FLOATS,
            field.CPPTYPE_DOUBLE: _FLOATS,
            field.CPPTYPE_STRING: _STRINGS,
            field.CPPTYPE_ENUM: field.enum_type and list(field.enum_type.values_by_name),
        }
        tokens[place:place] = [field.name, ":", str(random.choice(choices.get(field.cpp_type, _INTEGERS)))]
