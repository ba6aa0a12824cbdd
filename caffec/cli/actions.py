"""The registry of commands, and how a command's words become its arguments, by the rules of gflags."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn

from caffec.diagnostics import Diagnostic, quoted, suggest
from caffec.registry import Registry

Run = Callable[[argparse.Namespace], None]

_TRUE, _FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")
_FLAG = re.compile(r"--?(?P<name>[A-Za-z_][^=]*)(=(?P<value>.*))?", re.DOTALL)


@dataclass(frozen=True)
class Argument:
    """A positional word. One that is `optional` and absent has its default; `repeat` gives a list."""

    name: str
    help: str
    _: KW_ONLY
    optional: bool = False
    default: Any = None
    repeat: bool = False
    type: Callable[[str], Any] = str
    choices: Sequence[Any] | None = None


@dataclass(frozen=True)
class Flag:
    """A named option, of its default's type unless `type` is given.

    `repeat` gathers every use in a list. `short="O"` also allows `-O 0` and `-O0`. With `bare="final"`, the
    flag alone means "final" and any other value must follow `=`, as in `--dump-ir[=PASS]`.
    """

    name: str
    default: Any
    help: str
    _: KW_ONLY
    type: Callable[[str], Any] | None = None
    choices: Sequence[Any] | None = None
    repeat: bool = False
    required: bool = False
    short: str | None = None
    bare: str | None = None
    metavar: str | None = None

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")

    @property
    def kind(self) -> Callable[[str], Any]:
        return self.type or (str if self.default is None or self.repeat else type(self.default))


COMMON_FLAGS = (
    Flag("plugin", None, "a Python file that adds layers or solvers; may be repeated", repeat=True, metavar="FILE"),
    Flag("log_dir", None, "also write the log to a file in this folder (or set GLOG_log_dir)"),
    Flag("minloglevel", None, "1 hides information, 2 warnings too", type=int, choices=range(4)),
    Flag("logtostderr", False, "write no log file, even with a log folder"),
    # Scripts pass these glog flags too. The log always reaches stderr, unbuffered and uncoloured.
    Flag("alsologtostderr", False, argparse.SUPPRESS),
    Flag("colorlogtostderr", False, argparse.SUPPRESS),
    Flag("stderrthreshold", None, argparse.SUPPRESS),
    Flag("logbufsecs", None, argparse.SUPPRESS),
    Flag("v", None, argparse.SUPPRESS),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Diagnostic("usage", message, help=f"see `{self.prog} --help`")


@dataclass(frozen=True)
class Action:
    name: str
    summary: str
    arguments: tuple[Argument, ...]
    flags: tuple[Flag, ...]
    run: Run

    def parse(self, words: Sequence[str], program: str) -> argparse.Namespace:
        options, positionals = self.split(words)
        parser = self.parser(program)
        args = parser.parse_args([*options, "--", *positionals] if positionals else options)
        for flag in self.flags:
            if flag.repeat and getattr(args, flag.key) is None:
                setattr(args, flag.key, list(flag.default or ()))
        return args

    def split(self, words: Sequence[str]) -> tuple[list[str], list[str]]:
        """The flags, each respelt as `--name=value` for argparse, and the other words."""
        options, positionals = [], []
        remaining = iter(words)
        for word in remaining:
            if word == "--":
                positionals += list(remaining)
            elif match := _FLAG.fullmatch(word):
                flag, value = self._find_flag(match["name"].replace("-", "_"), match["value"])
                if value is None:
                    value = next(remaining, None)
                if value is None:
                    raise Diagnostic("usage", f"the flag --{flag.name} needs a value", help=flag.help)
                options.append(f"--{flag.name}={value}")
            else:
                positionals.append(word)
        return options, positionals

    def _find_flag(self, name: str, value: str | None) -> tuple[Flag, str | None]:
        """The flag that a word names, and its value unless that is the next word."""
        for flag in self.flags:
            if name in (flag.key, flag.short):
                implied = "true" if flag.kind is bool else flag.bare
                return flag, implied if value is None else value
        for flag in self.flags if value is None else ():
            if flag.kind is bool and name in (f"no{flag.key}", f"no_{flag.key}"):
                return flag, "false"
            if name[0] == flag.short and name[1:].isdigit():
                return flag, name[1:]
        shown = [flag.name for flag in self.flags if flag.help != argparse.SUPPRESS]
        raise Diagnostic(
            "unknown-flag",
            f"{self.name} has no flag {quoted(name)}",
            help=suggest(name, shown) or "its flags are " + ", ".join(shown),
        )

    def parser(self, program: str) -> argparse.ArgumentParser:
        parser = _Parser(prog=program, add_help=False)
        for argument in self.arguments:
            counts = {(True, True): "*", (True, False): "+", (False, True): "?"}
            settings: dict[str, Any] = {"nargs": counts.get((argument.repeat, argument.optional))}
            if argument.optional:
                settings["default"] = argument.default
            parser.add_argument(
                argument.name,
                metavar=argument.name.upper(),
                type=argument.type,
                choices=argument.choices,
                **settings,
            )
        for flag in self.flags:
            parser.add_argument(
                f"--{flag.name}",
                dest=flag.key,
                action="append" if flag.repeat else "store",
                default=None if flag.repeat else flag.default,
                type=boolean if flag.kind is bool else flag.kind,
                choices=flag.choices,
                required=flag.required,
            )
        return parser


def boolean(word: str) -> bool:
    if word.lower() not in _TRUE + _FALSE:
        raise ValueError(word)
    return word.lower() in _TRUE


ACTIONS: Registry[Action] = Registry("command")


def action(name: str, summary: str, *parameters: Argument | Flag) -> Callable[[Run], Run]:
    """Register the decorated function as the command `name`."""
    arguments = tuple(each for each in parameters if isinstance(each, Argument))
    flags = tuple(each for each in parameters if isinstance(each, Flag))

    def register(run: Run) -> Run:
        ACTIONS.add(name, Action(name, summary, arguments, flags + COMMON_FLAGS, run))
        return run

    return register
