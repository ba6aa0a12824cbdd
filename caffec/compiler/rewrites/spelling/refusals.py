"""What cannot be spelt, and the one error that lists all of it."""

import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from caffec.diagnostics import Diagnostic, Span, printable, quoted

T = TypeVar("T")

_MAX_NAMES = 3


class Unspellable(Exception):
    """The reason continues a sentence about an operator or a layer. `missing` is a layer type that would do."""

    def __init__(self, reason: str, missing: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.missing = missing
        # Which one is at fault, if that is not the one being spelt.
        self.label = ""


def first_of(*spellings: Callable[[], T]) -> T:
    """The first that the vocabulary allows. If none is, the first's reason stands."""
    refusals = []
    for spelling in spellings:
        try:
            return spelling()
        except Unspellable as refusal:
            refusals.append(refusal)
    raise refusals[0]


class Refusal(NamedTuple):
    type: str
    name: str
    cause: Unspellable


def refuse_all(refusals: Sequence[Refusal], noun: str, outputs: Sequence[str], span: Span | None = None) -> Diagnostic:
    """`outputs` are the blobs at which to cut the net so that it has none of them."""
    groups: dict[tuple[str, str], list[str]] = {}
    for each in refusals:
        groups.setdefault((printable(each.type), each.cause.reason), []).append(quoted(each.name))
    notes = []
    for (kind, reason), names in groups.items():
        more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
        notes.append(f"{kind} {reason}: {', '.join(names[:_MAX_NAMES])}{more}")
    advice = [f"cut the net before that with --outputs {printable(shlex.quote(','.join(outputs)))}"] if outputs else []
    if missing := sorted({each.cause.missing for each in refusals} - {""}):
        advice.append(f"if your toolchain has {', '.join(missing)}, say so in --layers")
    kinds = ", ".join(dict.fromkeys(kind for kind, _ in groups))
    message = f"{len(refusals)} {noun}{'s' * (len(refusals) > 1)} cannot be spelt in the layers allowed: {kinds}"
    return Diagnostic("cannot-spell", message, span, notes=notes, help="; or ".join(advice) or None)
