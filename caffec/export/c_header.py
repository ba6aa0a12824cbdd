"""The header that goes with an object file."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from caffec.backends.cpu.native.objects.entry_points import Status
from caffec.diagnostics import Diagnostic, quoted
from caffec.ir.target import Target
from caffec.ir.types import Shape

_FIRST_WORDS = "/* Written by caffec"
# The keywords of C and C++, and the prefixes that would replace functions of the system's.
_RESERVED = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const const_cast
consteval constexpr constinit continue decltype default delete do double dynamic_cast else enum explicit export extern
false float for friend goto if inline int long main mutable namespace new noexcept not not_eq nullptr operator or or_eq
private protected pthread public register reinterpret_cast requires restrict return sem short signed size_t sizeof
static static_assert static_cast std struct switch template this thread_local throw true try typedef typeid typename
typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
"""


class Declarations(NamedTuple):
    prefix: str
    target: Target
    max_threads: int
    inputs: Mapping[str, Shape]
    outputs: Mapping[str, Shape]
    # The outputs that may have fewer rows than their shapes say.
    bounded: Collection[str]


def prefix_of(path: Path) -> str:
    """The stem, with an underscore for each character that C does not allow in a name."""
    prefix = re.sub(r"\W", "_", path.stem, flags=re.ASCII)
    if not re.match("[A-Za-z]", prefix) or prefix in _RESERVED.split():
        message = f"{quoted(path.stem)} cannot begin the names of C functions"
        raise Diagnostic("usage", message, help=f"give the file another name, such as net_{prefix}{path.suffix}")
    return prefix


def check_header_is_ours(path: Path) -> None:
    """The user names only the object file, and may well have a header of that name."""
    if path.is_file() and not path.read_bytes().removeprefix(b"\xef\xbb\xbf").startswith(_FIRST_WORDS.encode()):
        message = f"the export would replace {quoted(str(path))}, which caffec did not write"
        raise Diagnostic("cannot-write", message, help="name another file with -o, or move that one")


def header_text(net: Declarations) -> str:
    name, macro, target = net.prefix, net.prefix.upper(), net.target
    libraries = "no further library" if target.is_windows else "-lpthread -lm"
    blobs = "\n".join(
        [
            *_macros(f"{macro}_INPUT", net.inputs, "SIZE"),
            *_macros(f"{macro}_OUTPUT", net.outputs, "CAPACITY", net.bounded),
        ]
    )
    return f"""\
{_FIRST_WORDS}, with the object file of the same name. Link that with {libraries}. */
#ifndef CAFFEC_{macro}_H
#define CAFFEC_{macro}_H

#include <stddef.h>

#define {macro}_TARGET "{target.name}"
#define {macro}_MAX_THREADS {net.max_threads}

/* Blobs are arrays of floats in row-major order. Sizes and capacities count floats. */
{blobs}
/* Why a run may fail. */
#define {macro}_NULL_ARGUMENT {Status.NULL_ARGUMENT:d}
#define {macro}_INDEX_OUT_OF_RANGE {Status.INDEX_OUT_OF_RANGE:d} /* an input held such an index or label */
#define {macro}_BUSY {Status.BUSY:d} /* another thread is running this instance */

#ifdef __cplusplus
extern "C" {{
#endif

typedef struct {name} {name};

/* A new instance, which runs on at most so many threads, the caller's included; 0 is one for each core.
   NULL if the CPU lacks the target's instructions, or if memory or threads run out. */
{name} *{name}_create(int threads);

/* 0 on success. Each output needs room for its capacity, or is NULL if it is not wanted. */
int {name}_run({name} *, const float *const inputs[], float *const outputs[]);

/* The floats that the last run wrote to an output. */
size_t {name}_output_count(const {name} *, int output);

void {name}_destroy({name} *);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _macros(prefix: str, blobs: Mapping[str, Shape], size: str, bounded: Collection[str] = ()) -> Iterator[str]:
    yield f"#define {prefix}_COUNT {len(blobs)}"
    for number, (name, shape) in enumerate(blobs.items()):
        remark = " /* a run may give fewer rows */" if name in bounded else ""
        yield f"#define {prefix}_{number}_NAME {_literal(name)}"
        yield f"#define {prefix}_{number}_SHAPE {{{', '.join(map(str, shape or (1,)))}}}{remark}"
        yield f"#define {prefix}_{number}_{size} {math.prod(shape)}"
    if blobs:
        for column, plural in (("NAME", "NAMES"), (size, {"SIZE": "SIZES", "CAPACITY": "CAPACITIES"}[size])):
            yield f"#define {prefix}_{plural} {{{', '.join(f'{prefix}_{n}_{column}' for n in range(len(blobs)))}}}"
    yield ""


def _literal(text: str) -> str:
    """A question mark could begin a trigraph."""
    plain = set(range(32, 127)) - set(b'"\\?')
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode()) + '"'
