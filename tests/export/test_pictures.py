"""`caffec draw` and `caffec plot`."""

import csv
import itertools
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from caffec.cli.main import main
from caffec.export.drawing import dot_source, draw_net
from caffec.export.drawing.diagram import diagram_of
from caffec.export.drawing.scene import DIRECTIONS, compose
from caffec.export.logs import LEARNING_RATE, TRAINING_LOSS, Series, read_runs
from caffec.grammar import parse_text
from tests.export.nets import conv, layer

NET = "\n".join(
    [
        layer("train", "Data", "", "data", "include { phase: TRAIN }"),
        layer("test", "Data", "", "data", "exclude { phase: TRAIN }"),
        conv("a", "data", "stride: 2"),
        layer("relu", "ReLU", "a", "a"),
        conv("b", "a"),
        conv("c", "b"),
        conv("d", "a"),
        layer("all", "Concat", "c data d a"),
    ]
)
ACCURACY = Series("test", "accuracy", False)
AWKWARD = '_<b>&amp; $x^$ \\N "];'


def message():
    return parse_text(NET, "NetParameter").message


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_boxes_and_arrows():
    diagram = diagram_of(message(), None)
    assert [row.lines for row in diagram.boxes[2]] == [("a", "Convolution, 3x3/2, 4 out"), ("relu: ReLU",)]
    assert sorted(diagram.arrows) == [(0, 2), (0, 6), (1, 2), (1, 6), (2, 3), (2, 5), (2, 6), (3, 4), (4, 6), (5, 6)]
    assert [diagram_of(message(), phase).boxes[0][0].lines[0] for phase in (0, "TEST")] == ["train", "test"]


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_nothing_overlaps(direction):
    scene = compose(diagram_of(message(), None), direction)

    def inside(x, y, box):
        return box.x + 0.1 < x < box.x + box.width - 0.1 and box.y + 0.1 < y < box.y + box.height - 0.1

    corners = [
        (box.x + across * box.width, box.y + down * box.height)
        for box in scene.rectangles
        for across in (0, 1)
        for down in (0, 1)
    ]
    for x, y in itertools.chain(corners, *scene.lines):
        assert 0 < x < scene.width and 0 < y < scene.height
        assert not any(inside(x, y, box) for box in scene.rectangles)


def test_names_stay_text():
    net = message()
    net.name = net.layer[2].name = AWKWARD + "\0\n"
    assert AWKWARD + "\\x00\\n" in texts(draw_net(net, "LR", "svg"))
    assert r'label="_<b>&amp;amp; $x^$ \\N \"];\\x00\\n\n' in dot_source(net)


def test_draw_gets_past_a_fork_s_fields():
    Path("net.prototxt").write_text(NET + layer("odd", "Odd", "all", None, "odd_param { x: 1 }"))
    assert main(["draw", "net.prototxt"]) == main(["draw", "net.prototxt", "net.png", "--rankdir", "LR"]) == 0
    assert "Odd" in texts(Path("net.svg").read_bytes())
    with Image.open("net.png") as image:
        assert image.format == "PNG" and image.width > image.height


def log(iterations, loss, first="", name="accuracy"):
    lines = [first]
    for iteration in iterations:
        lines += [
            f"Snapshotting solver state to binary proto file out/{loss}_iter_{iteration}.solverstate",
            f"Iteration {iteration}, Testing net (#0)",
            f"    Test net output #0: {name} = {iteration / 100}",
            "    Test net output #1: loss = 2 (* 1 = 2 loss)",
            "    Test net output #2: each = 0.1",
            "    Test net output #3: each = 0.2",
            f"Iteration {iteration} (-nan iter/s, 0.1s/10 iters), loss = {loss}",
            "    Train net output #0: loss = 9 (* 1 = 9 loss)",
            f"Iteration {iteration}, lr = 0.01",
        ]
    return "".join(f"I0101 10:00:00.000000 7 solver.cpp:1] {line}\r\n" for line in lines)


def test_a_resumed_run_joins_the_one_that_wrote_its_snapshot():
    first, sequel = log([0, 10, 20, 30], 1), log([10, 20], 3, "Resuming from ../out/1_iter_10.solverstate")
    for name, text in {"a": first, "b": log([0, 10], 2), "c": sequel, "appended": first + sequel}.items():
        Path(name).write_text(text)
    for names in (["a", "b", "c"], ["c", "a", "b"], ["appended", "b"]):
        joined, other = read_runs(names)
        assert joined.curves[TRAINING_LOSS] == {0: 1, 10: 3, 20: 3}
        assert other.curves == {
            TRAINING_LOSS: {0: 2, 10: 2},
            ACCURACY: {0: 0, 10: 0.1},
            LEARNING_RATE: {0: 0.01, 10: 0.01},
            Series("test", "loss", True): {0: 2, 10: 2},
        }


def test_old_logs_and_divergence():
    Path("log").write_text(
        "Iteration 5, loss = 1e-05\nIteration 5, Testing net\nTest score #0: 0.5\nIteration 9, loss = -nan"
    )
    (run,) = read_runs(["log"])
    assert run.curves[TRAINING_LOSS][5] == 1e-5 and math.isnan(run.curves[TRAINING_LOSS][9])
    assert run.curves[Series("test", "score #0", False)] == {5: 0.5}


def test_the_learning_rate_is_plotted_and_all_curves_go_to_csv():
    Path("=a.log").write_text(log([0, 10], 1))
    assert main(["plot", "=a.log", "-o", "a.csv"]) == 0
    rows = list(csv.DictReader(Path("a.csv").read_text().splitlines()))
    found = [(row["log"], row["iteration"], row["learning rate"], row["test accuracy"]) for row in rows]
    assert found == [("./=a.log", "0", "0.01", "0.0"), ("./=a.log", "10", "0.01", "0.1")]
    pytest.importorskip("matplotlib")
    assert main(["plot", "=a.log", "-o", "a.svg"]) == 0
    assert "learning rate" in texts(Path("a.svg").read_bytes())


def test_plot(capsys):
    pytest.importorskip("matplotlib")
    Path("_a.log").write_text(log([0, 10], 1, name=AWKWARD))
    Path("b.log").write_text(log([0, 10], 100))
    assert main(["plot", "_a.log", "b.log", "-o", "both.svg"]) == main(["plot", "b.log"]) == 0
    assert {f"_a.log: test {AWKWARD}", "b.log: train loss"} <= set(texts(Path("both.svg").read_bytes()))
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")
    assert main(["plot", "b.png", "-o", "c.png"]) == 1
    assert "error[no-curves]" in capsys.readouterr().err
