"""A diagram as rectangles, lines of text and arrows, in pixels."""

import functools
import unicodedata
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from caffec.export.drawing.diagram import Diagram, Row
from caffec.export.drawing.layout import Slot, lay_out

DIRECTIONS = ("TB", "BT", "LR", "RL")

_NAME_SIZE, _DETAIL_SIZE = 13, 11
_MARGIN, _PADDING, _LEADING, _ARROWHEAD = 20, 4, 3, 7
_CURVE_STEPS = 16

Point = tuple[float, float]


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    colour: str


class Text(NamedTuple):
    """Placed by the middle of its baseline."""

    x: float
    y: float
    size: int
    text: str


@dataclass
class Scene:
    title: str
    width: float
    height: float
    rectangles: list[Rectangle] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    lines: list[list[Point]] = field(default_factory=list)
    arrowheads: list[list[Point]] = field(default_factory=list)


@functools.cache
def font(size: float) -> Any:
    from PIL import ImageFont

    return ImageFont.load_default(size)


def compose(diagram: Diagram, direction: str) -> Scene:
    upright = direction in ("TB", "BT")
    sizes = [(max(map(_width, box)), sum(map(_height, box))) for box in diagram.boxes]
    slots = lay_out([size if upright else size[::-1] for size in sizes], diagram.arrows)
    breadth = max(slot.across + slot.breadth / 2 for slot in slots)
    depth = max(slot.along + slot.depth / 2 for slot in slots)

    def point(across: float, along: float) -> Point:
        along = depth - along if direction in ("BT", "RL") else along
        x, y = (across, along) if upright else (along, across)
        return x + _MARGIN, y + _MARGIN

    width, height = (breadth, depth) if upright else (depth, breadth)
    scene = Scene(diagram.title, width + 2 * _MARGIN, height + 2 * _MARGIN)
    for box, slot, size in zip(diagram.boxes, slots, sizes, strict=False):
        _add_box(scene, box, point(slot.across, slot.along), size)
    bands = {slot.rank: 0.0 for slot in slots}
    for slot in slots:
        bands[slot.rank] = max(bands[slot.rank], slot.depth / 2)
    for source in slots:
        for target in source.after:
            line = _route(source, target, bands)
            scene.lines.append([point(*each) for each in line])
            if target.breadth:
                across, tip = line[-1]
                corners = [(across, tip), (across - 3.5, tip - _ARROWHEAD), (across + 3.5, tip - _ARROWHEAD)]
                scene.arrowheads.append([point(*each) for each in corners])
    return scene


def _route(source: Slot, target: Slot, bands: dict[int, float]) -> list[Point]:
    """It bends only between ranks, where there is no box to hit. Arrows into one box arrive side by side."""
    arrivals = sorted(target.before, key=lambda slot: slot.across)
    spacing = min(14, target.breadth / len(arrivals))
    start, end = source.across, target.across + spacing * (arrivals.index(source) - (len(arrivals) - 1) / 2)
    if len(arrivals) == 1 and abs(start - end) < target.breadth / 2 - _ARROWHEAD:
        end = start
    top = source.along + bands[source.rank]
    bottom = target.along - bands[target.rank] - (_ARROWHEAD if target.breadth else 0)
    steps = [step / _CURVE_STEPS for step in range(_CURVE_STEPS + 1)] if start != end else []
    curve = [
        (start + (end - start) * t * t * (3 - 2 * t), top + (bottom - top) * t * (1.5 - 1.5 * t + t * t)) for t in steps
    ]
    first = source.along + source.depth / 2
    return [(start, first), *curve, (end, target.along + target.depth / (-2 if target.breadth else 2))]


def _lines(row: Row) -> list[tuple[str, int]]:
    name, *details = row.lines
    return [(name, _NAME_SIZE if details else _DETAIL_SIZE), *((line, _DETAIL_SIZE) for line in details)]


def _width(row: Row) -> float:
    """With room to spare, since an SVG viewer picks its own font."""
    widths = []
    for line, size in _lines(row):
        wide = sum(unicodedata.east_asian_width(character) in "WF" for character in line)
        widths.append(1.1 * float(font(size).getlength(line)) + wide * size / 2)
    return max(widths) + 4 * _PADDING


def _height(row: Row) -> float:
    return sum(size + _LEADING for _, size in _lines(row)) + _PADDING * min(len(row.lines), 2)


def _add_box(scene: Scene, box: list[Row], centre: Point, size: Point) -> None:
    top = centre[1] - size[1] / 2
    for row in box:
        scene.rectangles.append(Rectangle(centre[0] - size[0] / 2, top, size[0], _height(row), row.colour))
        baseline = top + _PADDING * min(len(row.lines), 2) / 2
        for line, text_size in _lines(row):
            scene.texts.append(Text(centre[0], baseline + text_size, text_size, line))
            baseline += text_size + _LEADING
        top += _height(row)
