"""Text to a tree of fields, knowing nothing of the schema."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken
from lark.lark import PostLex

from caffec.diagnostics import Diagnostic, Source, Span, quoted

MAX_DEPTH = 100

_CLOSERS = {"{": "}", "<": ">", "[": "]"}
_CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_CHARACTER_HELP = {
    "=": 'write a field as `name: value`, with ":"',
    "\uff1a": 'write a plain ":"',
    "\u2212": 'write a plain "-"',
    "\u2013": 'write a plain "-"',
    "+": 'write a positive number without "+"',
    "%": 'a comment starts with "#"',
    "$": "fill in the template's placeholder",
}
_EXPECTED = {"COLON": '":" or "{"', "STRING": "a value", "NAME": "a field name", "_CLOSE_LIST": '"," or "]"'}


class Strings(NamedTuple):
    """Adjacent string literals, which make one value."""

    parts: list[Token]


class Block(NamedTuple):
    start: Token
    fields: list[Field]


class Values(NamedTuple):
    """A list in square brackets."""

    start: Token
    items: list[Value]


Value = Token | Strings | Block


class Field(NamedTuple):
    name: Token
    value: Value | Values


def span_of(source: Source, value: Value | Values) -> Span:
    if isinstance(value, Token):
        token = value
    elif isinstance(value, Strings):
        token = value.parts[0]
    else:
        token = value.start
    return Span(source, token.line or 1, token.column or 1, len(token))


def parse_fields(source: Source) -> list[Field]:
    try:
        fields: Any = _parser().parse(source.text)
    except _BracketError as error:
        code, message, token, help = error.args
        raise Diagnostic(code, message, span_of(source, token), help=help) from None
    except UnexpectedCharacters as error:
        raise _bad_character(error.char, Span(source, error.line, error.column)) from None
    except UnexpectedToken as error:
        raise _bad_token(source, error) from None
    return list(fields)


@functools.cache
def _parser() -> Lark:
    grammar = Path(__file__).with_name("prototxt.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", postlex=_Brackets(), transformer=_TreeBuilder())


class _TreeBuilder(Transformer[Token, Any]):
    def start(self, fields: list[Field]) -> list[Field]:
        return fields

    def field(self, children: list[Any]) -> Field:
        return Field(*children)

    def extension(self, tokens: list[Token]) -> Token:
        return Token.new_borrow_pos("NAME", f"[{'.'.join(tokens[1:])}]", tokens[0])

    def negative(self, tokens: list[Token]) -> Token:
        return Token.new_borrow_pos("NUMBER", "".join(tokens), tokens[0])

    def strings(self, tokens: list[Token]) -> Strings:
        return Strings(tokens)

    def block(self, children: list[Any]) -> Block:
        return Block(children[0], children[1:])

    def values(self, children: list[Any]) -> Values:
        return Values(children[0], children[1:])


class _BracketError(Exception):
    """A diagnostic's code, message, token and help, from a stage that does not know the source."""


class _Brackets(PostLex):
    """Pairs brackets as they stream past, so that an error can point at the one that was opened."""

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        unclosed: list[Token] = []
        for token in stream:
            if token.type in ("OPEN", "OPEN_LIST"):
                unclosed.append(token)
                if len(unclosed) > MAX_DEPTH:
                    message = f"blocks are nested more than {MAX_DEPTH} deep"
                    help = "this is the outermost of them: look in it for a missing closing brace"
                    raise _BracketError("too-deep", message, unclosed[0], help)
            elif token.type in ("_CLOSE", "_CLOSE_LIST"):
                if not unclosed:
                    help = 'remove it, or add the "{" that is missing above'
                    raise _BracketError("unmatched-brace", f'"{token}" closes nothing', token, help)
                opener = unclosed.pop()
                if token != _CLOSERS[opener]:
                    message = f'"{token}" cannot close the "{opener}" of line {opener.line}'
                    raise _BracketError("unmatched-brace", message, token, f'write "{_CLOSERS[opener]}"')
            yield token
        if unclosed:
            opener = unclosed[-1]
            help = f'add the "{_CLOSERS[opener]}" that this block or one inside it lacks'
            raise _BracketError("unclosed-brace", f'this "{opener}" is never closed', opener, help)


def _bad_character(character: str, span: Span) -> Diagnostic:
    if character in "\"'":
        help = f"end it with {character} on the same line; a backslash is written \\\\"
        return Diagnostic("unclosed-string", "this string is never closed", span, help=help)
    if character in _CURLY_QUOTES:
        message = f"{character} is a typographic quote, as word processors write"
        return Diagnostic("smart-quote", message, span, help='use the straight quote "')
    if unicodedata.category(character) == "Cs":
        return Diagnostic("bad-encoding", "this byte is not UTF-8", span, help="save the file as UTF-8")
    shown = quoted(character)
    if not character.isascii():
        shown += f" ({unicodedata.name(character, 'unnamed').lower()})"
    help = _CHARACTER_HELP.get(character, 'put text in quotes, and start a comment with "#"')
    return Diagnostic("syntax", f"unexpected character {shown}", span, help=help)


def _bad_token(source: Source, error: UnexpectedToken) -> Diagnostic:
    token = error.token
    found = "the end of the file" if token.type == "$END" else quoted(token[:40].strip("\"'"))
    # LALR merges states, so `error.expected` is too wide; `accepts` tries each token.
    accepted = error.accepts
    expected = next((words for kind, words in _EXPECTED.items() if kind in accepted), "a number")
    if "$END" in accepted or "_CLOSE" in accepted:
        expected = _EXPECTED["NAME"]
    before = source.text[: token.start_pos]
    if token.type == "NUMBER" and before.endswith(",") and before[-2:-1].isdigit():
        help = "write a decimal with a point (0.5), a large number with no commas, and a list as [1, 2]"
    elif token in ("/", "."):
        help = 'put a path in quotes, and start a comment with "#"'
    else:
        help = "a field is written `name: value` or `name { ... }`"
    return Diagnostic("syntax", f"expected {expected}, found {found}", span_of(source, token), help=help)
