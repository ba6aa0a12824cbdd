"""Draws pictures of shapes into a folder, with annotations in VOC's format: `python draw_shapes.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ["ellipse", "rectangle", "triangle"]
WIDTH, HEIGHT = 128, 96


def draw(random: np.random.Generator) -> tuple[Image.Image, str]:
    """Up to three bright shapes that do not touch, on a dark and grainy ground."""
    ground = random.integers(0, 60, 3) + random.integers(0, 30, (HEIGHT, WIDTH, 3))
    image = Image.fromarray(ground.astype(np.uint8))
    pen, boxes, objects = ImageDraw.Draw(image), [], ""
    for _ in range(3):
        width, height = random.integers(28, 56, 2)
        left, top = random.integers(0, [WIDTH - width, HEIGHT - height])
        right, bottom = left + width, top + height
        if any(left <= box[2] and right >= box[0] and top <= box[3] and bottom >= box[1] for box in boxes):
            continue
        boxes.append((left, top, right, bottom))
        name, color = random.choice(CLASSES), tuple(random.integers(130, 256, 3))
        if name == "triangle":
            pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], color)
        else:
            getattr(pen, name)(boxes[-1], color)
        corners = f"<xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
        objects += f"  <object><name>{name}</name><bndbox>{corners}</bndbox></object>\n"
    size = f"  <size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n"
    return image, f"<annotation>\n{size}{objects}</annotation>\n"


def main(folder: Path) -> None:
    for name in ("JPEGImages", "Annotations"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in CLASSES))
    random = np.random.default_rng(0)
    for part, count in (("train", 1000), ("test", 200)):
        lines = []
        for number in range(count):
            image, annotation = draw(random)
            paths = f"JPEGImages/{part}{number}.jpg", f"Annotations/{part}{number}.xml"
            image.save(folder / paths[0], quality=90)
            (folder / paths[1]).write_text(annotation)
            lines.append(" ".join(paths) + "\n")
        (folder / f"{part}.txt").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
