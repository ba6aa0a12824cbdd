"""Scenes as SVG or as bitmaps, and diagrams as DOT."""

import html
import io
import math

from caffec.diagnostics import Diagnostic
from caffec.export.drawing.diagram import Diagram
from caffec.export.drawing.scene import Point, Scene, font

_INK, _STROKE = "#1b1f24", "#66707a"
# A bitmap is drawn larger and then reduced, which smooths its lines.
_OVERSAMPLING = 2
_MAX_PIXELS, _MAX_SIDE = 60_000_000, 65_000


def svg(scene: Scene) -> str:
    def points(line: list[Point]) -> str:
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in line)

    width, height = math.ceil(scene.width), math.ceil(scene.height)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        f"<title>{html.escape(scene.title)}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        f'<g stroke="{_STROKE}">',
        *(f'<polyline points="{points(line)}" fill="none"/>' for line in scene.lines),
        *(f'<polygon points="{points(head)}" fill="{_STROKE}"/>' for head in scene.arrowheads),
        *(
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{w:.1f}" height="{h:.1f}" fill="{colour}"/>'
            for x, y, w, h, colour in scene.rectangles
        ),
        f'</g>\n<g font-family="Helvetica, Arial, sans-serif" text-anchor="middle" fill="{_INK}">',
        *(
            f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}">{html.escape(text)}</text>'
            for x, y, size, text in scene.texts
        ),
        "</g>\n</svg>\n",
    ]
    return "\n".join(parts)


def bitmap(scene: Scene, format: str) -> bytes:
    from PIL import Image, ImageDraw

    pixels = scene.width * scene.height
    if pixels > _MAX_PIXELS or max(scene.width, scene.height) > _MAX_SIDE:
        message = f"the picture would be {scene.width:.0f} by {scene.height:.0f} pixels, too large for a bitmap"
        raise Diagnostic("picture-too-large", message, help="draw it as SVG")
    scale = _OVERSAMPLING if pixels * _OVERSAMPLING**2 <= _MAX_PIXELS else 1

    def scaled(line: list[Point]) -> list[Point]:
        return [(x * scale, y * scale) for x, y in line]

    image = Image.new("RGB", (math.ceil(scene.width) * scale, math.ceil(scene.height) * scale), "white")
    pen = ImageDraw.Draw(image)
    for line in scene.lines:
        pen.line(scaled(line), _STROKE, scale)
    for head in scene.arrowheads:
        pen.polygon(scaled(head), _STROKE)
    for x, y, width, height, colour in scene.rectangles:
        pen.rectangle(scaled([(x, y), (x + width, y + height)]), colour, _STROKE)
    for x, y, size, text in scene.texts:
        pen.text((x * scale, y * scale), text, _INK, font(size * scale), anchor="ms")
    content = io.BytesIO()
    image.reduce(scale).save(content, format)
    return content.getvalue()


def dot(diagram: Diagram, direction: str) -> str:
    lines = [
        f'digraph "{_dot_text(diagram.title)}" {{',
        f"  rankdir={direction};",
        '  node [shape=box, style=filled, fontname="Helvetica"];',
    ]
    for number, box in enumerate(diagram.boxes):
        label = "\\n".join(_dot_text(line) for row in box for line in row.lines)
        lines.append(f'  n{number} [label="{label}", fillcolor="{box[0].colour}"];')
    labels = {box: f' [label="{_dot_text(text)}"]' for box, text in diagram.arrow_labels.items()}
    lines += [f"  n{source} -> n{target}{labels.get(source, '')};" for source, target in diagram.arrows]
    return "\n".join([*lines, "}\n"])


def _dot_text(text: str) -> str:
    """Graphviz reads HTML entities even in a quoted string."""
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
