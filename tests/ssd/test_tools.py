import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffe.proto import caffe_pb2
from caffec.cli.main import main
from caffec.layers.forks.ssd.label_files import read_label_map
from caffec.runtime.data.databases import DatabaseReader
from caffec.runtime.data.images import Color, decode_image
from tests.data.samples import noise
from tests.ssd.samples import CORNERS, image_file


def voc(name="cat", box=(4, 5, 20, 15), size=(40, 20), after=""):
    corners = "".join(f"<{corner}>{value}</{corner}>" for corner, value in zip(CORNERS, box, strict=False))
    return f"""<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>
        <object><name>{name}</name><bndbox>{corners}</bndbox>{after}</object></annotation>"""


@pytest.fixture(autouse=True)
def _photo():
    Path("my photo.jpg").write_bytes(image_file(noise(20, 40, 3), "jpeg"))
    Path("map.prototxt").write_text('item { name: "cat" label: 1 } item { name: "18" label: 2 }')


def convert(annotation, form="xml", *flags):
    Path("my notes").write_bytes(annotation if isinstance(annotation, bytes) else annotation.encode())
    Path("list.txt").write_text("my photo.jpg my notes\r\n")
    settings = ["--anno_type=detection", f"--label_type={form}", "--label_map_file=map.prototxt", "--encoded=True"]
    return main(["convert_annoset", *settings, *flags, ".", "list.txt", "db"])


def stored():
    [(_, value)] = DatabaseReader("db")
    return caffe_pb2.AnnotatedDatum.FromString(value)


def objects():
    """The label, the corners in pixels, and whether it is difficult."""
    return [
        [
            group.group_label,
            *np.round([getattr(each.bbox, x) for x in CORNERS] * np.array([40, 20] * 2), 3),
            each.bbox.difficult,
        ]
        for group in stored().annotation_group
        for each in group.annotation
    ]


def test_a_record_has_the_forks_key_and_fields():
    assert convert(voc()) == 0
    datum = {"channels": 3, "height": 20, "width": 40, "label": -1, "encoded": True}
    box = {"xmin": 0.1, "ymin": 0.25, "xmax": 0.5, "ymax": 0.75, "difficult": False}
    expected = caffe_pb2.AnnotatedDatum(
        datum=datum | {"data": Path("my photo.jpg").read_bytes()},
        type=caffe_pb2.AnnotatedDatum.BBOX,
        annotation_group=[{"group_label": 1, "annotation": [{"instance_id": 0, "bbox": box}]}],
    )
    assert list(DatabaseReader("db")) == [(b"00000000_my photo.jpg", expected.SerializeToString())]


COCO = {
    "images": [{"id": 3, "file_name": "other.jpg"}, {"id": 4, "file_name": "my photo.jpg", "height": 20, "width": 40}],
    "categories": [{"id": 17, "name": "cat"}],
    "annotations": [
        {"image_id": 3, "category_id": 99, "bbox": [0, 0, 1, 1]},
        {"image_id": 4, "category_id": 17, "bbox": [4, 5, 16, 10], "iscrowd": 1},
    ],
}


@pytest.mark.parametrize(
    ("annotation", "form", "expected"),
    [
        (voc(box=("4.5", " 5.25 ", "2e1", "15.")), "xml", [1, 4.5, 5.25, 20, 15, False]),
        (voc(after="<difficult>1</difficult>"), "xml", [1, 4, 5, 20, 15, True]),
        (voc(size=(0, 0), name="\n cat "), "xml", [1, 4, 5, 20, 15, False]),
        (voc(size=(80, 40.0)), "xml", [1, 2, 2.5, 10, 7.5, False]),
        (b"\xef\xbb\xbf" + voc(after="<path>é</path>").encode("latin-1"), "xml", [1, 4, 5, 20, 15, False]),
        (json.dumps(COCO), "json", [1, 4, 5, 20, 15, True]),
        ("\r\n2\t4.5 5 20 15\r\n", "txt", [2, 4.5, 5, 20, 15, False]),
    ],
    ids=["fractions", "difficult_last", "no_size", "other_size", "encoding", "whole_coco", "text"],
)
def test_annotations_as_tools_write_them(annotation, form, expected):
    assert convert(annotation, form) == 0
    assert objects() == [expected]


@pytest.mark.parametrize(
    ("annotation", "form", "words"),
    [
        (voc("Cat"), "xml", 'class "Cat", which is not in the label map\nhelp: did you mean "cat"?'),
        (voc(box=(1, 2, 3)), "xml", "has an object without ymax"),
        (voc(box=(1, 2, "3,5", "nan")), "xml", 'has the xmax "3,5"'),
        (voc()[:-9], "xml", "is not XML"),
        ("<html/>", "xml", "is not in VOC's format"),
        ('{"annotation": [{"category_id": 5, "bbox": [1, 1, 2, 2]}]}', "json", 'class "5"'),
        ('{"annotation": [{"category_id": 18}]}', "json", 'lacks "bbox"'),
        ("[1]", "json", "is not in COCO's format"),
        (json.dumps(COCO | {"images": []}), "json", "has no image"),
        ("3 1 1 5 5", "txt", "label 3, which is not in the label map"),
        ("cat 1 1 5 5", "txt", "line 1"),
        ("1 0.5 0.5 0.2 0.1", "txt", "Darknet"),
    ],
)
def test_a_bad_annotation_is_named_and_leaves_no_database(annotation, form, words, capsys):
    assert convert(annotation, form) == 1
    log = capsys.readouterr().err
    assert words in log and '"./my notes"' in log
    assert sorted(os.listdir()) == ["list.txt", "map.prototxt", "my notes", "my photo.jpg"]


@pytest.mark.parametrize("size", [(40, 20), (20, 40)])
def test_a_turned_photograph_is_stored_as_it_was_annotated(size):
    orientation = Image.Exif()
    orientation[0x0112] = 6
    Path("my photo.jpg").write_bytes(image_file(noise(20, 40, 3), "jpeg", exif=orientation))
    assert convert(voc(size=size)) == 0
    for color in (Color.AS_STORED, Color.BGR):
        assert decode_image(stored().datum.data, "", color).shape[1::-1] == size


def test_classification_stores_a_label_and_no_type():
    Path("list.txt").write_text("my photo.jpg 7\n")
    assert main(["convert_annoset", "--gray", "--max_dim=10", ".", "list.txt", "db"]) == 0
    record = stored()
    assert (record.datum.label, len(record.datum.data), record.HasField("type")) == (7, 5 * 10, False)


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("cat\r\n\r\nbébé\n", [], [("cat", 0), ("bébé", 1)]),
        ("cat\ndog", ["--include_background"], [("none_of_the_above", 0), ("cat", 1), ("dog", 2)]),
        ("10,4,traffic light\n", ["--delimiter=,"], [("10", 4)]),
        ("cat\ntraffic light\n", [], None),
        ("traffic light\n", [], None),
    ],
)
def test_create_label_map(text, flags, expected):
    Path("names.txt").write_text(text, encoding="utf-8")
    assert main(["create_label_map", *flags, "names.txt", "out.prototxt"]) == (expected is None)
    assert read_label_map("out.prototxt") == expected if expected else not Path("out.prototxt").exists()


def test_get_image_size_skips_what_convert_annoset_skips():
    Path("list.txt").write_text("absent.jpg a.xml\nmy photo.jpg b.xml\n")
    Path("ids.txt").write_text("my photo 042\n")
    for flags, name in ([], "my photo"), (["--name_id_file=ids.txt"], "42"):
        assert main(["get_image_size", *flags, ".", "list.txt", "sizes.txt"]) == 0
        assert Path("sizes.txt").read_text() == f"{name} 20 40\n"
