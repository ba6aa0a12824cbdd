import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffec.cli.main import main
from caffec.diagnostics import Diagnostic
from caffec.runtime.data.datums import serialize_encoded
from caffec.runtime.data.images import resize
from tests.data import odd_images, samples
from tests.data.samples import labels, write_images, write_windows


def image_layer(fields="batch_size: 2", **settings):
    return samples.make(samples.layer_text("ImageData", f'source: "list.txt" {fields}'), **settings)


def window_layer(fields, transform="crop_size: 4"):
    return samples.make(samples.layer_text("WindowData", f'source: "windows.txt" {fields}', transform))


@pytest.mark.parametrize(
    ("old", "new"),
    [([0, 100], [0, 25, 75, 100]), ([0, 10, 20, 40], [5, 30]), ([0, 90, 0, 0, 30, 0], [90, 30])],
)
def test_resize_samples_at_pixel_centres_without_smoothing(old, new):
    row = np.array(old, np.uint8).reshape(1, -1, 1)
    assert resize(row, 1, len(new)).ravel().tolist() == new
    assert resize(row.transpose(1, 0, 2), len(new), 1).ravel().tolist() == new


def test_images_are_blue_first():
    Image.new("RGB", (3, 2), (200, 20, 10)).save("a.png")
    Path("list.txt").write_text("a.png -3")
    source = image_layer("new_height: 1 new_width: 1")
    assert source.shapes == [(1, 3, 1, 1), (1,)]
    assert [top.ravel().tolist() for top in source.forward([])] == [[10, 20, 200], [-3]]
    assert image_layer("is_color: false").forward([])[0].tolist() == [[[[72] * 3] * 2]]


@pytest.mark.parametrize(
    "text",
    [
        "a.png 1\ndéjà vu 2.png 2\n",
        "\ufeffa.png 1\r\ndéjà vu 2.png 2\r\n",
        "a.png 1\rdéjà vu 2.png 2",
        "\n\na.png\t1\n \t\ndéjà vu 2.png\t2\n\n",
        "  a.png   +1  \ndéjà vu 2.png 2.0",
    ],
)
def test_lists_as_people_save_them(text):
    Image.new("L", (1, 1), 5).save("a.png")
    Image.new("L", (1, 1), 9).save("déjà vu 2.png")
    Path("list.txt").write_bytes(text.encode())
    data, label = image_layer("batch_size: 3").forward([])
    assert (data[:, 0].ravel().tolist(), label.tolist()) == ([5, 9, 5], [1, 2, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"images/0.png 0\n\nimages/1.png cat", 'line 3 of "list.txt" has the label "cat"'),
        (b"images/0.png 0.5", 'label "0.5", which is not a whole number'),
        (b"images/0.png 3000000000", "32 bits"),
        (b"images/0.png 0\nimages/1.png", "line 2 .* has no label"),
        (b"images/0.png,0", "line 1 .* has no label"),
        ("images/0.png 0".encode("utf-16"), "UTF-16"),
        (b"\n", "is empty"),
        (b"images/0.png 0\nabsent.png 1", '(?s)"absent.png": No such file.*line 2'),
        (b"images/0.png 0\nlist.txt 1", 'cannot decode the image "list.txt"'),
        (b"images/0.png 0\ncut.png 1", 'cannot decode the image "cut.png"'),
        (b"images/0.png 0\nsmall.png 1", r'"small.png" is \(3, 1, 1\)'),
    ],
)
def test_bad_lists(text, message):
    write_images(2)
    Path("cut.png").write_bytes(Path("images/0.png").read_bytes()[:200])
    Image.new("L", (1, 1)).save("small.png")
    Path("list.txt").write_bytes(text)
    with pytest.raises(Diagnostic, match=message):
        image_layer().forward([])


def test_a_list_without_labels_warns(caplog):
    write_images(2)
    Path("list.txt").write_text("images/0.png\nimages/1.png\n")
    assert labels(image_layer()) == [0, 0]
    assert "has no labels" in caplog.text


@pytest.mark.parametrize(("root", "path"), [("images/", "0.png"), ("images", "0.png"), ("ima", "ges/0.png")])
def test_root_folder(root, path):
    write_images(1)
    Path("list.txt").write_text(f"{path} 4")
    assert labels(image_layer(f'root_folder: "{root}"')) == [4]


def test_each_epoch_is_shuffled_anew():
    write_images(8)
    source = image_layer("batch_size: 8 shuffle: true")
    first, second = labels(source), labels(source)
    assert sorted(first) == sorted(second) == list(range(8))
    assert sorted(first) != first != second


def test_rand_skip_moves_only_the_start():
    write_images(4)
    runs = {tuple(labels(image_layer("batch_size: 3 rand_skip: 3", seed=seed))) for seed in range(20)}
    assert runs == {(0, 1, 2), (1, 2, 3), (2, 3, 0)}


def test_one_new_side_alone_is_refused():
    with pytest.raises(Diagnostic, match="new_height and new_width together"):
        image_layer("new_width: 3")


def test_backgrounds_come_first_and_middling_windows_never():
    write_images(1)
    write_windows(["5 0.9 0 0 3 3", "6 0.1 2 4 5 7", "7 0.4 1 1 4 4"])
    source = window_layer("batch_size: 8 bg_threshold: 0.3 scale: 2", "crop_size: 4 mean_value: 1")
    data, label = source.forward([])
    image = (samples.noise(12, 15, 3)[..., ::-1].transpose(2, 0, 1) - 1.0) * 2
    assert label.tolist() == [0] * 6 + [5] * 2
    np.testing.assert_array_equal(data, [image[:, 4:8, 2:6]] * 6 + [image[:, :4, :4]] * 2)


@pytest.mark.parametrize(
    ("windows", "message"),
    [
        (["1 0.9 0 0 3 3"], "overlap below bg_threshold"),
        (["0 0.9 0 0 3 3", "0 0 0 0 3 3"], "class below 1"),
        (["1 0.9 0 0 3", "0 0 0 0 3 3"], "2 windows of six numbers"),
        (["1 0.9 5 0 3 3"], "ends before it starts"),
        (["1 0.9 0 0 15 3", "0 0 0 0 3 3"], "0 0 15 3 lies outside"),
    ],
)
def test_bad_windows(windows, message):
    write_images(1)
    write_windows(windows)
    with pytest.raises(Diagnostic, match=message):
        window_layer("batch_size: 4").forward([])


def decoded(content, fields=""):
    Path("image").write_bytes(content)
    Path("list.txt").write_text("image 0")
    return image_layer(fields).forward([])[0][0]


def test_a_jpeg_cut_short_is_read_with_a_warning(caplog):
    whole = decoded(odd_images.jpeg())
    assert not caplog.text.count("cut short")
    cut = decoded(odd_images.cut_jpegs()["cut.jpg"])
    np.testing.assert_array_equal(cut[:, :16], whole[:, :16])
    assert (cut[:, -8:, -8:] == 128).all()
    assert 'the image "image" is cut short' in caplog.text
    samples.write_records([serialize_encoded(odd_images.cut_jpegs()["cut.jpg"], 0)])
    np.testing.assert_array_equal(samples.data_layer("batch_size: 1").forward([])[0][0], cut)


def test_only_images_that_are_cut_short_warn(caplog):
    for name, content in (odd_images.whole_images() | odd_images.cut_jpegs()).items():
        caplog.clear()
        assert decoded(content).size == 3 * odd_images.HEIGHT * odd_images.WIDTH
        assert ("cut short" in caplog.text) == (name in odd_images.cut_jpegs()), name


@pytest.mark.parametrize(
    ("name", "plain", "turns"),
    [
        ("turned6.jpg", "colour.jpg", -1),
        ("turned3.jpg", "colour.jpg", 2),
        ("exif_then_xmp.jpg", "colour.jpg", -1),
        ("xmp.jpg", "colour.jpg", 0),
        ("xmp_then_exif.jpg", "colour.jpg", 0),
        ("cut_exif.jpg", "colour.jpg", 0),
        ("turned.png", "colour.png", 0),
        ("text_checksum.png", "colour.png", 0),
        ("long_text.png", "colour.png", 0),
    ],
)
def test_what_metadata_does(name, plain, turns):
    files = odd_images.whole_images()
    np.testing.assert_array_equal(decoded(files[name]), np.rot90(decoded(files[plain]), turns, (1, 2)))


def test_a_label_map_keeps_its_values():
    assert decoded(b"P5 2 1 20\n\x11\x03", "is_color: false").tolist() == [[[17, 3]]]


def test_a_tiff_is_multiplied_by_its_alpha():
    content = odd_images.saved(Image.new("RGBA", (1, 1), (200, 100, 50, 51)), "TIFF")
    assert decoded(content).ravel().tolist() == [10, 20, 40]


def test_opencv_is_imported_only_for_images():
    samples.write_arrays(samples.noise(2, 1, 3, 3))
    text = samples.layer_text("Data", 'source: "db" batch_size: 2', "crop_size: 2")
    Path("net.prototxt").write_text(f'layer {{ name: "feed" {text} }}')
    script = "import caffe, sys; caffe.Net('net.prototxt', caffe.TEST).forward(); sys.exit('cv2' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_opencv_the_error_names_the_package(monkeypatch, capsys):
    write_images(2)
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert main(["convert_imageset", "./", "list.txt", "db"]) == 1
    assert capsys.readouterr().err.count("pip install opencv-python-headless") == 1
