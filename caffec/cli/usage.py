"""The text of `--help`."""

import argparse
import textwrap

from caffec.cli.actions import ACTIONS, Action, Argument, Flag

_WIDTH = 100
_NAME_WIDTH = 30


def overview(program: str) -> str:
    rows = [_row(name, ACTIONS.get(name).summary) for name in ACTIONS]
    footer = f"`{program} COMMAND --help` describes a command."
    return "\n".join([f"usage: {program} COMMAND [ARGUMENTS] [FLAGS]", "", *rows, "", footer])


def synopsis(action: Action, program: str) -> str:
    required = [_spelling(flag) for flag in action.flags if flag.required]
    return " ".join(["usage:", program, *map(_placeholder, action.arguments), *required, "[FLAGS]"])


def describe(action: Action, program: str) -> str:
    rows = [_row(argument.name.upper(), argument.help) for argument in action.arguments]
    for flag in action.flags:
        if flag.help != argparse.SUPPRESS:
            has_default = flag.default is not False and flag.default not in (None, "", (), [])
            rows.append(_row(_spelling(flag), flag.help + (f" (default: {flag.default})" * has_default)))
    return "\n".join([synopsis(action, program), "", action.summary, "", *rows])


def _placeholder(argument: Argument) -> str:
    word = argument.name.upper() + ("..." if argument.repeat else "")
    return f"[{word}]" if argument.optional else word


def _spelling(flag: Flag) -> str:
    names = f"-{flag.short}, --{flag.name}" if flag.short else f"--{flag.name}"
    if flag.kind is bool:
        return f"--[no]{flag.name}" if flag.default else names
    value = flag.metavar or ("|".join(map(str, flag.choices)) if flag.choices else flag.key.upper())
    return f"{names} {value}" if flag.bare is None else f"{names}[={value}]"


def _row(name: str, text: str) -> str:
    first = f"  {name}  ".ljust(_NAME_WIDTH)
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=" " * _NAME_WIDTH) or first
