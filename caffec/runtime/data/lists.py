"""Text files that list images and their labels."""

import codecs
import os
import re
from dataclasses import dataclass

from caffec.diagnostics import Diagnostic, Source, Span, quoted, warn
from caffec.ir.types import Array
from caffec.runtime.data.images import Color, decode_image, read_file
from caffec.system.names import decode_name

_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})(\.0*)?")
# Either path may have spaces, so the image's is taken to end with its extension.
_TWO_PATHS = re.compile(r"(\S+)\s+(\S+)|(.*?\.\w{3,4})\s+(.*)")


def read_list(path: str, what: str) -> Source:
    # Decoded as file names are, so that a path's bytes reach the file system unchanged in any locale.
    text = decode_name(b"\n".join(read_file(path, what).removeprefix(codecs.BOM_UTF8).splitlines()))
    if "\0" in text:
        raise Diagnostic(
            "bad-list",
            f"the {what} {quoted(path)} is not UTF-8 text",
            help="it must be a text file that names the data files; if it is UTF-16, save it as UTF-8",
        )
    if not text.strip():
        raise Diagnostic("empty-list", f"the {what} {quoted(path)} is empty")
    return Source(path, text)


def path_prefix(root: str, first_path: str) -> str:
    """Caffe puts the root before each path as it is. A folder that lacks its final slash is given one."""
    if os.path.isdir(root) and not os.path.exists(root + first_path):
        return os.path.join(root, "")
    return root


@dataclass(frozen=True, slots=True)
class ListedImage:
    path: str
    label: int
    line: int
    # The path of the file that has its boxes.
    annotation: str = ""


class ImageList:
    _form = "each line is a path, then a space or a tab, then a whole number"
    _may_lack_labels = True

    def __init__(self, path: str, root: str) -> None:
        self._source = read_list(path, "image list")
        numbered = enumerate(map(str.strip, self._source.text.split("\n")), 1)
        lines = [(number, line) for number, line in numbered if line]
        labelled = not self._may_lack_labels or any(len(line.split()) > 1 for _, line in lines)
        if labelled:
            self.entries = [self._parse(number, line) for number, line in lines]
        else:
            self.entries = [ListedImage(line, 0, number) for number, line in lines]
        self._folder = os.getcwd()
        self._prefix = path_prefix(root, self.entries[0].path)
        if not labelled:
            if not os.path.exists(self._prefix + self.entries[0].path):
                raise self._bad_line(*lines[0], "has no label, and is not the name of a file")
            warn(Diagnostic("no-labels", f"the image list {quoted(path)} has no labels, so all are 0"))

    def _parse(self, number: int, line: str) -> ListedImage:
        *path, label = line.rsplit(None, 1)
        if not path:
            raise self._bad_line(number, line, "has no label")
        whole = _WHOLE_NUMBER.fullmatch(label)
        if not whole:
            raise self._bad_line(number, line, f"has the label {quoted(label)}, which is not a whole number")
        if not -(2**31) <= int(whole[1]) < 2**31:
            raise self._bad_line(number, line, f"has the label {label}, which does not fit in 32 bits")
        return ListedImage(path[0], int(whole[1]), number)

    def _bad_line(self, number: int, line: str, fault: str) -> Diagnostic:
        span = Span(self._source, number, 1, len(line))
        message = f"line {number} of {quoted(self._source.name)} {fault}"
        return Diagnostic("bad-list", message, span, help=self._form)

    def resolve(self, path: str) -> str:
        return self._prefix + path

    def name(self, entry: ListedImage) -> str:
        return f"the image {quoted(self.resolve(entry.path))}"

    def read(self, entry: ListedImage, color: Color) -> tuple[bytes, Array]:
        """The file's bytes and its pixels."""
        try:
            data = read_file(self.resolve(entry.path), "image", self._folder)
            return data, decode_image(data, self.name(entry), color)
        except Diagnostic as problem:
            note = f"listed on line {entry.line} of {quoted(self._source.name)}"
            raise Diagnostic(problem.code, problem.message, notes=[*problem.notes, note], help=problem.help) from None


class AnnotatedImageList(ImageList):
    """SSD's list, with an annotation file in place of each label."""

    _form = "each line is an image's path, then a space or a tab, then its annotation's path"
    _may_lack_labels = False

    def _parse(self, number: int, line: str) -> ListedImage:
        if not (paths := _TWO_PATHS.fullmatch(line)):
            raise self._bad_line(number, line, "has no annotation file")
        image, annotation = filter(None, paths.groups())
        return ListedImage(image, -1, number, annotation)
