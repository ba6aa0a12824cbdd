"""CSV whose text stays text in a spreadsheet, which would otherwise run a cell that starts like a formula."""

import csv
from typing import Any, TextIO

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def csv_writer(file: TextIO) -> Any:
    return csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def text_cell(text: str) -> str:
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text


def path_cell(path: str) -> str:
    """With "./" before a name that would be taken for a formula, a number or a date. It still leads to the file."""
    is_numeric = not any(map(str.isalpha, path.lower().replace("e", "", 1))) and not path.startswith(("/", "./"))
    return f"./{path}" if is_numeric or text_cell(path) != path else path
