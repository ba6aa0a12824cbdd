"""Writes predictions as they come: as a table, CSV or JSON, or drawn on their images."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from caffec.api.answers import Answer
from caffec.api.prediction import Prediction
from caffec.diagnostics import printable
from caffec.export.spreadsheet import csv_writer, path_cell, text_cell
from caffec.formats.atomic import replacing, writing
from caffec.runtime.data.preprocessing import read_image

# In the names of drawn pictures, so that they never take an original's place.
DRAWN_MARK = ".predicted"

_SIDES = ("left", "top", "right", "bottom")
_MAX_NAME_WIDTH = 60
_COLORS = ("#00a000", "#e6194b", "#0060e0", "#d07000", "#911eb4", "#008080", "#c000a0", "#806000")


def _pixels(answer: Answer, prediction: Prediction) -> list[int]:
    if not answer.box:
        return []
    height, width = prediction.size
    return [round(side * size) for side, size in zip(answer.box, (width, height, width, height), strict=True)]


def _rounded(score: float) -> float:
    return float(f"{score:.6g}")


def write_table(
    file: TextIO, predictions: Iterable[Prediction], labels: Mapping[int, str], boxes: bool, name_width: int
) -> None:
    width = min(max(name_width, len("file")), _MAX_NAME_WIDTH)
    sides = "".join(f"  {side:>6}" for side in _SIDES) if boxes else ""
    file.write(f"{'file':{width}}  {'class':>5}  {'score':>8}{sides}{'  label' * bool(labels)}\n")
    for each in predictions:
        name = f"{printable(each.file):{width}}"
        rows = [
            f"{name}  {answer.label:5}  {answer.score:8.4f}"
            + "".join(f"  {side:6}" for side in _pixels(answer, each))
            + (f"  {printable(labels.get(answer.label, ''))}\n" if labels else "\n")
            for answer in each.answers
        ]
        file.write("".join(rows) or f"{name}  {'-':>5}\n")


def write_csv(file: TextIO, predictions: Iterable[Prediction], labels: Mapping[int, str], boxes: bool) -> None:
    """An image with no answer has a row with its name alone."""
    writer, columns = csv_writer(file), ["file", "rank", "class", "label", "score", *_SIDES * boxes]
    cells = {number: text_cell(name) for number, name in labels.items()}
    writer.writerow(columns)
    for each in predictions:
        name = path_cell(each.file)
        rows = [
            (name, rank, answer.label, cells.get(answer.label, ""), _rounded(answer.score), *_pixels(answer, each))
            for rank, answer in enumerate(each.answers, 1)
        ]
        writer.writerows(rows or [(name, *[""] * (len(columns) - 1))])


def write_json(file: TextIO, predictions: Iterable[Prediction], labels: Mapping[int, str]) -> None:
    """A list with an image on each line."""
    file.write("[")
    for number, each in enumerate(predictions):
        answers: list[dict[str, Any]] = [
            {"class": answer.label, "label": labels.get(answer.label)}
            | {"score": _rounded(answer.score) if math.isfinite(answer.score) else None}
            | ({"box": _pixels(answer, each)} if answer.box else {})
            for answer in each.answers
        ]
        file.write((",\n" if number else "\n") + json.dumps({"file": each.file, "predictions": answers}))
    file.write("\n]\n")


def drawing(predictions: Iterable[Prediction], labels: Mapping[int, str], folder: str) -> Iterator[Prediction]:
    """Passes each prediction on, once its picture is in the folder."""
    with writing(folder):
        os.makedirs(folder, exist_ok=True)
    taken: dict[str, int] = {}
    for each in predictions:
        stem, suffix = os.path.splitext(os.path.basename(each.file))
        suffix = ".jpg" if suffix.lower() in (".jpg", ".jpeg") else ".png"
        key = (stem + suffix).casefold()
        taken[key] = taken.get(key, 0) + 1
        picture = _draw(each, labels)
        with replacing(Path(folder, f"{stem}{DRAWN_MARK}{taken[key] if taken[key] > 1 else ''}{suffix}")) as temporary:
            picture.save(temporary, quality=92)
        yield each


def _draw(prediction: Prediction, labels: Mapping[int, str]) -> Any:
    from PIL import Image, ImageDraw, ImageFont

    picture = Image.fromarray(read_image(prediction.file)[..., ::-1])
    pen, size = ImageDraw.Draw(picture), max(10, max(picture.size) // 50)
    font = ImageFont.load_default(size)
    # The best answer is drawn last, over the others.
    for rank, answer in reversed(list(enumerate(prediction.answers))):
        color, box = _COLORS[answer.label % len(_COLORS)], _pixels(answer, prediction)
        corner = (0, rank * (size + 2))
        if box:
            (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
            pen.rectangle((left, top, right, bottom), outline=color, width=max(1, size // 6))
            corner = (left, max(0, top - size - 2))
        text = f"{printable(labels.get(answer.label, str(answer.label)))} {answer.score:.2f}"
        pen.rectangle((*corner, corner[0] + pen.textlength(text, font) + 2, corner[1] + size + 2), fill=color)
        pen.text((corner[0] + 1, corner[1]), text, "white", font)
    return picture
