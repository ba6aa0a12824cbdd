"""Reads the objects of an image from a VOC XML file, a COCO JSON file or a text file."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from caffec.diagnostics import Diagnostic, quoted, suggest, warn
from caffec.ir.types import Array
from caffec.layers.forks.ssd.label_files import bad_line, read_lines, read_text
from caffec.proto import Message

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Object(NamedTuple):
    label: int
    # Left, top, right and bottom, in pixels.
    box: Array
    difficult: bool


class Annotation(NamedTuple):
    path: str
    # The height and width that the file states, if it does.
    size: tuple[float, float] | None
    objects: list[_Object]

    def store(self, record: Message, height: int, width: int) -> None:
        """Add the objects to the AnnotatedDatum of an image that had this size, in fractions of the stated size."""
        rows, columns = self.size or (height, width)
        if (rows, columns) != (height, width):
            self._warn(f"is for an image of {rows:g} by {columns:g} pixels, but its image has {height} by {width}")
        groups: dict[int, Message] = {}
        for label, pixels, difficult in self.objects:
            box = pixels / np.array([columns, rows] * 2, np.float32)
            shown = " ".join(f"{corner:g}" for corner in pixels)
            if (box[2:] <= box[:2]).any():
                self._warn(f"has the box {shown}, which has no area, so training passes over it")
            elif ((box < 0) | (box > 1)).any():
                self._warn(f"has the box {shown}, which reaches outside the image")
            if label not in groups:
                groups[label] = record.annotation_group.add(group_label=label)
            corners = dict(zip(_CORNERS, box.tolist(), strict=True))
            instances = groups[label].annotation
            instances.add(instance_id=len(instances), bbox=corners | {"difficult": difficult})

    def _warn(self, fault: str) -> None:
        warn(Diagnostic("odd-annotation", f"{quoted(self.path)} {fault}"))


class AnnotationReader:
    def __init__(self, label_type: str, labels: Mapping[str, int]) -> None:
        """`labels` is the label map. Text files name no classes, and need none."""
        self._read: Callable[[str, str], Annotation] = {"xml": self._xml, "json": self._json, "txt": self._text}[
            label_type
        ]
        self._labels = labels
        # Many images share the one file of a whole COCO set.
        self._parse_json = functools.lru_cache(4)(_parse_json)

    def read(self, path: str, image: str) -> Annotation:
        """`image` is the path of the image that it is listed with."""
        if not os.path.exists(path):
            warn(Diagnostic("missing-file", f"{quoted(path)} does not exist, so its image is stored without objects"))
            return Annotation(path, None, [])
        return self._read(path, image)

    def _label(self, path: str, *names: str) -> int:
        """That of the first name that is known."""
        for name in names:
            if name in self._labels:
                return self._labels[name]
        message = f"{quoted(path)} has an object of the class {quoted(names[0])}, which is not in the label map"
        raise Diagnostic("unknown-class", message, help=suggest(names[-1], self._labels) or "add it to the label map")

    def _xml(self, path: str, image: str) -> Annotation:
        from xml.etree import ElementTree

        # Labelling tools write their own paths into these files, in any encoding.
        text = read_text(path).encode(errors="replace").decode().lstrip()
        try:
            root = ElementTree.fromstring(text)
        except ElementTree.ParseError as error:
            raise _bad(path, f"is not XML: {error}") from None
        if root.tag.rpartition("}")[2] != "annotation":
            raise _bad(path, "is not in VOC's format: its outermost element is not <annotation>")
        objects = []
        for element in root.iterfind("{*}object"):
            name = element.findtext("{*}name", "")
            label = self._label(path, name, name.strip())
            corners = [element.findtext(f"{{*}}bndbox/{{*}}{corner}") for corner in _CORNERS]
            box = np.array([_number(path, *each) for each in zip(_CORNERS, corners, strict=True)], np.float32)
            objects.append(_Object(label, box, element.findtext("{*}difficult", "").strip().lower() in ("1", "true")))
        sides = [root.findtext(f"{{*}}size/{{*}}{side}") for side in ("height", "width")]
        return Annotation(path, _stated_size(path, *sides), objects)

    def _json(self, path: str, image: str) -> Annotation:
        try:
            pages, categories = self._parse_json(path)
            page = pages.get(None) or _find_page(path, pages, image)
            objects = []
            for entry in page["annotation"]:
                category = str(entry["category_id"])
                label = self._label(path, category, categories.get(category, category))
                if len(entry["bbox"]) != len(_CORNERS):
                    raise _bad(path, f"has the bbox {entry['bbox']}, which is not [left, top, width, height]")
                box = np.array([_number(path, "bbox", value) for value in entry["bbox"]], np.float32)
                box[2:] += box[:2]
                objects.append(_Object(label, box, bool(_number(path, "iscrowd", entry.get("iscrowd") or 0))))
            stated = page.get("image", {})
            return Annotation(path, _stated_size(path, stated.get("height"), stated.get("width")), objects)
        except KeyError as error:
            raise _bad(path, f"is not in COCO's format: it lacks {quoted(str(error.args[0]))}") from None
        except (TypeError, AttributeError):
            raise _bad(path, "is not in COCO's format") from None

    def _text(self, path: str, image: str) -> Annotation:
        objects = []
        for line, span in read_lines(path):
            fields = line.split()
            if len(fields) != 1 + len(_CORNERS) or not (fields[0].isdecimal() and len(fields[0]) < 10):
                raise bad_line(span, "a label's number, and then a box's left, top, right and bottom in pixels")
            if self._labels and int(fields[0]) not in self._labels.values():
                message = f"{quoted(path)} has an object with the label {fields[0]}, which is not in the label map"
                raise Diagnostic("unknown-class", message, span)
            box = np.array([_number(path, *each) for each in zip(_CORNERS, fields[1:], strict=True)], np.float32)
            if box.max() <= 1 and box.max() % 1:
                raise bad_line(span, "in pixels; Darknet's fractions of the image are another format")
            objects.append(_Object(int(fields[0]), box, False))
        return Annotation(path, None, objects)


def _bad(path: str, fault: str) -> Diagnostic:
    return Diagnostic("bad-annotation", f"{quoted(path)} {fault}")


def _number(path: str, what: str, value: Any) -> float:
    if value is None:
        raise _bad(path, f"has an object without {what}")
    try:
        if abs(number := float(value)) < 2**31:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise _bad(path, f"has the {what} {quoted(str(value))}, which is not a number of pixels")


def _stated_size(path: str, height: Any, width: Any) -> tuple[float, float] | None:
    """Some tools write 0 for a size that they do not know."""
    size = _number(path, "height", height or 0), _number(path, "width", width or 0)
    return size if min(size) >= 1 else None


def _parse_json(path: str) -> tuple[dict[str | None, Any], dict[str, str]]:
    """Each image's part in the fork's form, by file name, or by None if it is alone; and the classes' names."""
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise _bad(path, f"is not JSON: {error}") from None
    if "images" not in content:
        return {None: {"annotation": content["annotation"]} | content}, {}
    by_id = {image["id"]: {"image": image, "annotation": []} for image in content["images"]}
    for entry in content.get("annotations", []):
        if entry["image_id"] in by_id:
            by_id[entry["image_id"]]["annotation"].append(entry)
    categories = {str(each["id"]): str(each["name"]) for each in content.get("categories", [])}
    return {page["image"]["file_name"].replace("\\", "/"): page for page in by_id.values()}, categories


def _find_page(path: str, pages: Mapping[str | None, Any], image: str) -> Any:
    """The one whose file name is the longest ending of the image's path."""
    parts = image.replace("\\", "/").split("/")
    for start in range(len(parts)):
        if page := pages.get("/".join(parts[start:])):
            return page
    raise _bad(path, f"has no image whose file_name is {quoted(parts[-1])}")
