"""Prototxt: protobuf's text format, read into Caffe's messages with the position of every value."""

from __future__ import annotations

import io
import os

from caffec.diagnostics import Diagnostic, Source, Span, quoted, unreadable_file
from caffec.garbage import collection_paused
from caffec.proto import Document, new

MAX_CHARACTERS = 16 * 2**20

# The errors of fields that were left out, each with the span of the outermost block around it, such as its layer.
Skipped = dict[Diagnostic, Span | None]


def parse_file(path: str | os.PathLike[str], type_name: str, skipped: Skipped | None = None) -> Document:
    """Read a prototxt as the message named, such as "NetParameter" or "SolverParameter".

    Given `skipped`, a field that cannot be read is left out, and its error is added there.
    """
    try:
        # Bytes that are not UTF-8 survive as surrogates, so comments may be in any encoding.
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except (OSError, ValueError) as error:
        raise unreadable_file(path, error) from None
    if not text:
        message = f"the file {quoted(os.fspath(path))} is empty"
        raise Diagnostic("empty-file", message, help="save, download or copy it again")
    return parse_text(text, type_name, os.fspath(path), skipped)


@collection_paused()
def parse_text(text: str, type_name: str, name: str = "<text>", skipped: Skipped | None = None) -> Document:
    # Importing lark takes longer than parsing most files, and running a plan may never need it.
    from caffec.grammar.reader import read_into

    _refuse_other_content(text, name)
    message = new(type_name)
    source = Source(name, io.StringIO(text, newline=None).read())
    return Document(message, read_into(message, source, skipped))


def _refuse_other_content(text: str, name: str) -> None:
    shown = quoted(name)
    start = text[:200].lstrip().casefold()
    if text.startswith(("\udcff\udcfe", "\udcfe\udcff")):
        raise Diagnostic("bad-encoding", f"{shown} is UTF-16 or UTF-32 text", help="save it as UTF-8")
    if text.startswith("PK\x03\x04"):
        help = "give the .prototxt here; a plan runs with `caffec run PLAN JOB`"
        raise Diagnostic("binary-file", f"{shown} is a plan or another zip file, not prototxt", help=help)
    if "\0" in text:
        help = "give the .prototxt here; a .caffemodel holds weights, and UTF-16 must be saved as UTF-8"
        raise Diagnostic("binary-file", f"{shown} is a binary file, not prototxt", help=help)
    if start.startswith(("<!doctype html", "<html")):
        help = "download the raw file, not the page that shows it"
        raise Diagnostic("html-file", f"{shown} is a web page, not prototxt", help=help)
    if start.startswith("version https://git-lfs"):
        help = "fetch the file itself with `git lfs pull`"
        raise Diagnostic("lfs-pointer", f"{shown} is a Git LFS pointer, not prototxt", help=help)
    if len(text) > MAX_CHARACTERS:
        message = f"{shown} is longer than the limit of {MAX_CHARACTERS:,} characters"
        raise Diagnostic("file-too-large", message, help="keep weights in a .caffemodel, not in the prototxt")
