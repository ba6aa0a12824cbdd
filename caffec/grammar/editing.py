"""Edits that change a message and its origin together, so that it still points at the user's text."""

from __future__ import annotations

from typing import Any

from caffec.diagnostics import Origin, Span
from caffec.proto import Document, is_repeated


def copy(document: Document) -> Document:
    message = type(document.message)()
    message.CopyFrom(document.message)
    return Document(message, _copy_origin(document.origin))


def _copy_origin(origin: Origin) -> Origin:
    fields = {name: [_copy_origin(each) for each in found] for name, found in origin.fields.items()}
    return Origin(origin.span, fields)


def present(document: Document) -> list[str]:
    """The names of the fields that are set."""
    return [field.name for field, _ in document.message.ListFields()]


def occurrences(document: Document, name: str) -> list[tuple[Any, Origin]]:
    """Each value that a field has, with where it was written."""
    value = getattr(document.message, name)
    if not _repeats(document, name):
        value = [value] if document.message.HasField(name) else []
    return [(each, document.origin.at(name, index)) for index, each in enumerate(value)]


def blocks(document: Document, name: str) -> list[Document]:
    """The messages in a field. Editing one edits `document`."""
    return [Document(message, origin) for message, origin in occurrences(document, name)]


def open_block(document: Document, name: str, span: Span | None) -> Document:
    """Append a message to a repeated field, or reach a singular one. A new one is attributed to `span`."""
    message = getattr(document.message, name)
    if _repeats(document, name):
        message = message.add()
    elif document.message.HasField(name):
        return Document(message, document.origin.fields.setdefault(name, [Origin(span)])[0])
    message.SetInParent()
    origin = Origin(span)
    _record(document, name, origin)
    return Document(message, origin)


def put(document: Document, name: str, value: Any, origin: Origin) -> None:
    """Append to a repeated field, or set a singular one."""
    if _repeats(document, name):
        getattr(document.message, name).append(value)
    elif document.message.DESCRIPTOR.fields_by_name[name].message_type:
        getattr(document.message, name).CopyFrom(value)
    else:
        setattr(document.message, name, value)
    _record(document, name, origin)


def carry(source: Document, name: str, target: Document, new_name: str | None = None) -> None:
    """Copy every value of a field to another message."""
    for value, origin in occurrences(source, name):
        put(target, new_name or name, value, origin)


def remove(document: Document, *names: str) -> None:
    for name in names:
        document.message.ClearField(name)
        document.origin.fields.pop(name, None)


def _repeats(document: Document, name: str) -> bool:
    return is_repeated(document.message.DESCRIPTOR.fields_by_name[name])


def _record(document: Document, name: str, origin: Origin) -> None:
    earlier = document.origin.fields.setdefault(name, [])
    if not _repeats(document, name):
        earlier.clear()
    earlier.append(origin)
