"""`caffec inspect`."""

from pathlib import Path

import pytest

from caffec.cli.main import main
from tests.export.nets import conv, layer, trained


def inspect(capsys, *words):
    status = main(["inspect", "net.prototxt", *words])
    return status, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_the_table_and_totals(capsys):
    shared = 'param { name: "w" } param { name: "b" }'
    trained(conv("a", "data", more=shared), layer("r", "ReLU", "a", "a"), conv("b", "a", more=shared))
    status, lines = inspect(capsys, "--weights", "net.caffemodel")
    assert status == 0
    # 200 outputs, each of 36 multiply-adds and a bias.
    assert "a Convolution 2x4x5x5 148 14.60 k 800 B" in lines
    assert "r ReLU 2x4x5x5 200" in lines
    assert "b Convolution 2x4x3x3 shared 5.26 k 288 B" in lines
    assert "148 parameters (592 B)" in lines
    assert "a Convolution 1x4x7x7 148 14.31 k 784 B" in inspect(capsys, "--shape", "data=1,4,9,9")[1]


def test_every_problem_shows_in_one_run(capsys):
    trained(conv("a", "data"), conv("wide", "a"), conv("kept", "wide"))
    layers = [
        'input: "data" input_shape { dim: 2 dim: 4 dim: 7 dim: 7 }\n',
        conv("a", "data", "fork_field: 3"),
        layer("act", "Gelu", "a", "a", "gelu_param { beta: 1 }"),
        conv("wide", "a", "group: 2"),
        conv("renamed", "a"),
        layer("odd", "Convolutoin", "wide"),
        conv("kept", "odd"),
        conv("late", "kept"),
        layer("pool", "Pooling", "late", None, "pooling_param { pool: MEDIAN kernel_size: 2 }"),
    ]
    Path("net.prototxt").write_text("".join(layers))
    status, lines = inspect(capsys, "--weights", "net.caffemodel")
    assert status == 1
    start = lines.index("Unsupported layers:")
    assert lines[start + 1].startswith('"act" of type "Gelu" (net.prototxt:3:')
    assert lines[start + 2].endswith('did you mean "Convolution"?')
    start = lines.index("Layers without weights:")
    assert [line.split(" of ")[0] for line in lines[start + 1 : start + 4]] == ['"renamed"', '"late"', ""]
    errors = "\n".join(line for line in lines if line.startswith("error["))
    assert all(word in errors for word in ("fork_field", "gelu_param", "MEDIAN", '"wide" needs blob 0'))
    assert any(line.startswith("renamed Convolution 2x4x3x3") for line in lines)
    assert "late Convolution ? ?" in lines


def test_a_missing_database_can_be_replaced_by_its_shape(capsys):
    data = layer("data", "Data", "", None, 'data_param { source: "absent" batch_size: 2 backend: LMDB }')
    Path("net.prototxt").write_text(data + conv("a", "data"))
    status, lines = inspect(capsys)
    assert status == 1 and any("--shape" in line for line in lines)
    assert inspect(capsys, "--shape", "data=2,4,7,7")[0] == 0


@pytest.mark.parametrize("command", ["inspect", "draw"])
def test_a_solver_is_no_net(command, capsys):
    Path("solver.prototxt").write_text('net: "net.prototxt" base_lr: 0.1')
    assert main([command, "solver.prototxt"]) == 1
    assert "error[solver-as-net]" in capsys.readouterr().err
