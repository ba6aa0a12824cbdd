"""Fills a protobuf message from a tree of fields, noting where each value was written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from lark import Token

from caffec.diagnostics import Diagnostic, Origin, Source, Span
from caffec.grammar import Skipped
from caffec.grammar.hints import unknown_field
from caffec.grammar.scalars import BadValue, scalar_value
from caffec.grammar.syntax import Block, Field, Strings, Value, Values, parse_fields, span_of
from caffec.proto import Message, is_repeated
from caffec.proto.notation import LIST_SUFFIX


def read_into(message: Message, source: Source, skipped: Skipped | None = None) -> Origin:
    return _Reader(source, skipped).fill(message, parse_fields(source), Span(source, 1, 1))


def unknown_scalars(block: Span, message: Message) -> dict[str, str]:
    """The text of each value that the schema has no field for, at any depth in the outermost block at this span."""

    def walk(value: Value | Values, descriptor: Any) -> Iterator[tuple[str, str]]:
        for name, inner in value.fields if isinstance(value, Block) else ():
            field = descriptor and descriptor.fields_by_name.get(name)
            yield from walk(inner, field and field.message_type)
            if not field and isinstance(inner, Token | Strings):
                yield str(name), str(inner) if isinstance(inner, Token) else "".join(x[1:-1] for x in inner.parts)

    blocks = [value for name, value in parse_fields(block.source) if span_of(block.source, name) == block]
    return {name: text for value in blocks for name, text in walk(value, message.DESCRIPTOR)}


def _items(value: Value | Values) -> Sequence[Value]:
    return value.items if isinstance(value, Values) else [value]


class _Reader:
    def __init__(self, source: Source, skipped: Skipped | None) -> None:
        self.source = source
        self.skipped = skipped
        self.enclosing: list[Message] = []
        self.outermost: Span | None = None

    def fill(self, message: Message, fields: list[Field], span: Span) -> Origin:
        origin = Origin(span)
        self.enclosing.append(message)
        if len(self.enclosing) == 2:
            self.outermost = span
        for name, value in fields:
            try:
                self._read_field(message, name, value, origin, fields)
            except Diagnostic as error:
                if self.skipped is None:
                    raise
                self.skipped[error] = self.outermost if len(self.enclosing) > 1 else None
        self.enclosing.pop()
        if not message.IsInitialized():
            missing = " and ".join(message.FindInitializationErrors())
            problem = f"{message.DESCRIPTOR.name} needs a value for {missing}"
            raise Diagnostic("missing-field", problem, span, help=f"add {missing} to this block")
        return origin

    def _read_field(
        self, message: Message, name: Token, value: Value | Values, origin: Origin, siblings: list[Field]
    ) -> None:
        field = message.DESCRIPTOR.fields_by_name.get(name)
        if field is None:
            names = [str(sibling.name) for sibling in siblings]
            raise unknown_field(name, span_of(self.source, name), self.enclosing, names)
        occurrences = origin.fields.setdefault(field.name, [])
        if several := message.DESCRIPTOR.fields_by_name.get(name + LIST_SUFFIX):
            if sum(len(_items(each.value)) for each in siblings if each.name == name) > 1:
                field, origin.fields[several.name] = several, occurrences
        elif not is_repeated(field):
            self._check_single(name, value, occurrences)
        for item in _items(value):
            occurrences.append(self._store(message, field, name, item))

    def _check_single(self, name: Token, value: Value | Values, earlier: list[Origin]) -> None:
        if isinstance(value, Values):
            raise self._problem("wrong-type", name, "takes one value, not a list", value, "remove the brackets")
        if earlier:
            raise Diagnostic(
                "repeated-field",
                f'"{name}" is given twice, but takes one value',
                span_of(self.source, name),
                notes=[f"first given at {earlier[0].span}"],
                help="Caffe reads one value here; a net that means a list needs the fork that it was written for",
            )

    def _store(self, message: Message, field: Any, name: Token, value: Value) -> Origin:
        if field.message_type:
            if not isinstance(value, Block):
                raise self._problem("wrong-type", name, "takes a block", value, f"write {name} {{ ... }}")
            child = getattr(message, field.name)
            if is_repeated(field):
                child = child.add()
            child.SetInParent()
            return self.fill(child, value.fields, span_of(self.source, name))
        if isinstance(value, Block):
            help = f"write {name}: VALUE"
            if field.containing_type.name == "V1LayerParameter":
                help += ", or rename this old-format `layers` block to `layer`"
            raise self._problem("wrong-type", name, "takes a value, not a block", value, help)
        try:
            scalar = scalar_value(field, value)
        except BadValue as error:
            code, problem, help = error.args
            raise self._problem(code, name, problem, value, help) from None
        if is_repeated(field):
            getattr(message, field.name).append(scalar)
        else:
            setattr(message, field.name, scalar)
        return Origin(span_of(self.source, value))

    def _problem(self, code: str, name: Token, problem: str, value: Value | Values, help: str) -> Diagnostic:
        return Diagnostic(code, f'"{name}" {problem}', span_of(self.source, value), help=help)
