"""R-CNN's window file: for each image, boxes with a class and their overlap with an object of that class."""

import re
from dataclasses import dataclass

import numpy as np

from caffec.diagnostics import Diagnostic, Span, quoted
from caffec.ir.types import Array
from caffec.runtime.data.lists import path_prefix, read_list

# The image's number and path; its channels, height and width; the number of windows.
_HEADER = re.compile(r"#\s*\d+\s+(?P<path>\S.*?)(?:\s+\d+){3}\s+(?P<count>\d+)(?=\s*?$|\s)", re.ASCII)
_FORM = "each image has `# number`, path, channels, height, width, count, then `class overlap x1 y1 x2 y2` lines"


@dataclass(frozen=True)
class WindowFile:
    """Every array has one row for each window."""

    paths: list[str]
    images: Array
    labels: Array
    overlaps: Array
    # x1, y1, x2, y2, both ends included.
    boxes: Array


def read_window_file(path: str, root: str) -> WindowFile:
    source = read_list(path, "window file")
    text = source.text

    def malformed(offset: int, fault: str) -> Diagnostic:
        span = Span(source, text.count("\n", 0, offset) + 1, 1)
        return Diagnostic("bad-window-file", f"in the window file {quoted(path)}, {fault}", span, help=_FORM)

    headers = list(_HEADER.finditer(text))
    if not headers or text[: headers[0].start()].strip():
        raise malformed(0, "the first lines do not describe an image")
    tables = []
    ends = [header.start() for header in headers[1:]] + [len(text)]
    for header, end in zip(headers, ends, strict=True):
        try:
            table = np.array(text[header.end() : end].split(), np.float32).reshape(int(header["count"]), 6)
        except ValueError:
            fault = f"{quoted(header['path'])} is not followed by {header['count']} windows of six numbers"
            raise malformed(header.start(), fault) from None
        if not (np.abs(table) < 2**24).all() or (table[:, 4:] < table[:, 2:4]).any():
            fault = f"a window of {quoted(header['path'])} ends before it starts, or is out of range"
            raise malformed(header.start(), fault)
        tables.append(table)

    prefix = path_prefix(root, headers[0]["path"])
    windows = np.concatenate(tables)
    return WindowFile(
        paths=[prefix + header["path"] for header in headers],
        images=np.arange(len(tables)).repeat([len(table) for table in tables]),
        labels=windows[:, 0].astype(np.int32),
        overlaps=windows[:, 1],
        boxes=windows[:, 2:].astype(np.int32),
    )
