"""Errors and warnings as data, and the one place that renders them."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from caffec.log import logger

_EXCERPT_WIDTH = 120


@dataclass(frozen=True, eq=False)
class Source:
    """A text that spans point into."""

    name: str
    text: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of one line. Lines and columns count from 1."""

    source: Source
    line: int
    column: int
    length: int = 1

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def excerpt(self) -> list[str]:
        lines = self.source.text.split("\n")
        line = lines[self.line - 1].rstrip("\r") if self.line <= len(lines) else ""
        start = max(0, self.column - _EXCERPT_WIDTH * 2 // 3)
        shown = "".join(c if c.isprintable() else " " for c in line[start : start + _EXCERPT_WIDTH])
        indent = self.column - 1 - start
        marks = "^" * max(1, min(self.length, len(shown) - indent))
        gutter = " " * len(str(self.line))
        return [
            f"{gutter}--> {self}",
            f"{gutter} |",
            f"{self.line} | {shown}",
            f"{gutter} | {' ' * indent}{marks}",
        ]


@dataclass(slots=True)
class Origin:
    """Where a parsed value was written. For a message, also where each occurrence of its fields was."""

    span: Span | None = None
    fields: dict[str, list[Origin]] = field(default_factory=dict)

    def at(self, *path: str | int) -> Origin:
        """Follow field names, each optionally followed by an index, as far as the text goes."""
        origin = self
        for position, name in enumerate(path):
            if isinstance(name, int):
                continue
            following = path[position + 1] if position + 1 < len(path) else 0
            index = following if isinstance(following, int) else 0
            occurrences = origin.fields.get(name, [])
            if index >= len(occurrences):
                return Origin(origin.span)
            origin = occurrences[index]
        return origin


class DeferredOrigin(Origin):
    """Found only when somebody asks for a span, which spares a plan the parsing of its text."""

    __slots__ = ("_find",)

    def __init__(self, find: Callable[[], Origin]) -> None:
        self._find = find

    def __getattr__(self, name: str) -> Any:
        if name not in ("span", "fields"):
            raise AttributeError(name)
        found = self._find()
        self.span, self.fields = found.span, found.fields
        return getattr(found, name)

    def at(self, *path: str | int) -> Origin:
        return DeferredOrigin(lambda: self._find().at(*path))


class Diagnostic(RuntimeError):
    """Something wrong with the user's input. It is a RuntimeError because pycaffe scripts catch that."""

    def __init__(
        self,
        code: str,
        message: str,
        span: Span | None = None,
        *,
        notes: Sequence[str] = (),
        help: str | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.span = span
        self.notes = tuple(notes)
        self.help = help

    def render(self, severity: str = "error") -> str:
        lines = [f"{severity}[{self.code}]: {self.message}"]
        if self.span:
            lines += self.span.excerpt()
        lines += [f"note: {note}" for note in self.notes]
        if self.help:
            lines.append(f"help: {self.help}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.render()


class InternalError(Exception):
    """A broken invariant: caffec's bug, never the user's."""

    def __str__(self) -> str:
        return f"{self.args[0]} (this is a bug in caffec, not in your files)"


def warn(diagnostic: Diagnostic) -> None:
    logger.warning("%s", diagnostic.render("warning"), stacklevel=2)


def printable(text: str) -> str:
    """With control characters escaped, so that a user's name stays on its line and means nothing to a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(text: str) -> str:
    return f'"{printable(text)}"'


def suggest(name: str, known: Iterable[str]) -> str | None:
    """`did you mean "x"?` for the known name nearest to `name`, if one is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f"did you mean {quoted(by_folded[nearest[0]])}?" if nearest else None


def escape_in(path: str) -> str | None:
    """Help for a Windows path in a prototxt, where the `\\t` of `data\\train` has become a tab."""
    if any(character < " " for character in path):
        return "it holds a control character; in a prototxt, write a backslash as \\\\, or use /"
    return None


def unreadable_file(path: str | os.PathLike[str], error: Exception, span: Span | None = None) -> Diagnostic:
    """The diagnostic for a file that could not be opened or read."""
    shown, help = quoted(os.fspath(path)), escape_in(os.fspath(path))
    if not isinstance(error, FileNotFoundError):
        reason = getattr(error, "strerror", error)
        return Diagnostic("unreadable-file", f"cannot read {shown}: {reason}", span, help=help)
    file = Path(path)
    help = help or suggest(file.name, (neighbour.name for neighbour in file.parent.glob("*")))
    if help is None and not file.is_absolute():
        help = f"relative paths start at the working directory, {quoted(os.getcwd())}"
    return Diagnostic("missing-file", f"the file {shown} does not exist", span, help=help)
