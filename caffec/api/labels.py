"""The names of a net's classes."""

import os
import re

from caffec.diagnostics import Diagnostic, quoted
from caffec.runtime.data.images import read_file

_NUMBERED = re.compile(r"(\d+)(?:\s*[:,]\s*|\s+)(.+)")
_MAP_ITEM = re.compile(r"^\s*item\s*:?\s*\{([^}]*)\}", re.MULTILINE)


def read_labels(source: str, classes: int | None, has_background: bool) -> dict[int, str]:
    """From a file, or from names between commas. A list for a detector may leave out class 0, the background."""
    is_inline = "," in source and not os.path.exists(source)
    text = source.replace(",", "\n") if is_inline else _read_text(source)
    lines = [line.strip() for line in text.strip().splitlines()]
    names = _label_map(text) or _numbered(lines)
    if not names:
        names = dict(enumerate(lines, has_background and len(lines) + 1 == classes))
    if classes and names.keys() | ({0} if has_background else set()) != set(range(classes)):
        numbers = f", numbered {min(names)} to {max(names)}" if names else ""
        message = f"{quoted(source)} has {len(names)} labels{numbers}, but the net has {classes} classes"
        raise Diagnostic("bad-labels", message, help="give one on each line, in the order of the classes")
    return names


def _read_text(path: str) -> str:
    data = read_file(path, "list of labels")
    try:
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError:
        raise Diagnostic("bad-encoding", f"{quoted(path)} is not UTF-8 text", help="save it as UTF-8") from None


def _numbered(lines: list[str]) -> dict[int, str]:
    """Lines such as "3 cat", if all are so and they number the classes, which names such as "20 km/h" do not."""
    names = {int(match[1]): match[2] for match in map(_NUMBERED.fullmatch, lines) if match}
    first = min(names, default=0)
    return names if first <= 1 and sorted(names) == list(range(first, first + len(lines))) else {}


def _label_map(text: str) -> dict[int, str]:
    """SSD's `item { name: "cat" label: 8 display_name: "Cat" }`."""
    names = {}
    for item in _MAP_ITEM.findall(text):
        fields = {name: a or b or c for name, a, b, c in re.findall(r"""(\w+)\s*:\s*(?:"(.*?)"|'(.*?)'|(\d+))""", item)}
        if fields.get("label", "").isdecimal():
            names[int(fields["label"])] = fields.get("display_name") or fields.get("name", "")
    return names
