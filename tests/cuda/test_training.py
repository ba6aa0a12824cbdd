"""LeNet, trained from a database through the solver, as `caffec train --gpu 0` does."""

import time
from pathlib import Path

import numpy as np
import pytest

from caffec.cli.main import main
from caffec.formats.weights import read_weights
from caffec.runtime.data.loader import Loader
from tests.cuda.host_gpu.machine import machine
from tests.reference.closeness import assert_close, relative_error

EXAMPLE = Path(__file__).parents[2] / "examples" / "fashion_mnist"
ITERATIONS = 8


def layer(name, kind, bottom, settings=""):
    return f'layer {{ name: "{name}" type: "{kind}" bottom: "{bottom}" top: "{name}" {settings} }}'


def learned(block, outputs, settings=""):
    return f'{block} {{ num_output: {outputs} {settings} weight_filler {{ type: "xavier" }} }}'


POOL = "pooling_param { pool: MAX kernel_size: 2 stride: 2 }"
LENET = [
    layer("conv1", "Convolution", "data", learned("convolution_param", 20, "kernel_size: 5")),
    layer("pool1", "Pooling", "conv1", POOL),
    layer("conv2", "Convolution", "pool1", learned("convolution_param", 50, "kernel_size: 5")),
    layer("pool2", "Pooling", "conv2", POOL),
    layer("ip1", "InnerProduct", "pool2", learned("inner_product_param", 100)),
    layer("relu", "ReLU", "ip1"),
    # With a falling rate and Adam's use of the iteration, it shows that a graph freezes none of the three.
    layer("drop", "Dropout", "relu"),
    layer("ip2", "InnerProduct", "drop", learned("inner_product_param", 10)),
    layer("loss", "SoftmaxWithLoss", "ip2", 'bottom: "label"'),
]


def final_weights(prefix):
    layers = read_weights(f"{prefix}_iter_{ITERATIONS}.caffemodel")
    return {f"{each.name}/{n}": blob.array for each in layers for n, blob in enumerate(each.blobs)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lenet")
    files = [str(EXAMPLE / f"test-{name}-ubyte.gz") for name in ("images-idx3", "labels-idx1")]
    assert main(["convert_mnist_data", *files, str(folder / "lmdb")]) == 0
    data = f"""layer {{ name: "data" type: "Data" top: "data" top: "label" transform_param {{ scale: 0.004 }}
                        data_param {{ source: "{folder}/lmdb" backend: LMDB batch_size: 4 }} }}"""
    (folder / "net.prototxt").write_text("\n".join([data, *LENET]))
    return folder


@pytest.fixture
def patient_loader(monkeypatch):
    peek = Loader.peek

    def patient_peek(*arguments):
        while not (batch := peek(*arguments)):
            time.sleep(0.001)
        return batch

    # Whether the next batch is ready in time would otherwise be left to chance.
    monkeypatch.setattr(Loader, "peek", patient_peek)


@pytest.fixture
def train(folder, tmp_path, patient_loader):
    """Trains under a name, and gives the final weights."""

    def run(name, *flags, settings=""):
        solver = tmp_path / f"{name}.prototxt"
        solver.write_text(f"""
            net: "{folder}/net.prototxt" snapshot_prefix: "{tmp_path}/{name}" solver_mode: CPU random_seed: 3
            base_lr: 0.01 lr_policy: "poly" power: 1 momentum: 0.9 max_iter: {ITERATIONS} snapshot: 4 {settings}
        """)
        assert main(["train", "--solver", str(solver), *flags]) == 0
        return final_weights(tmp_path / name)

    return run


@pytest.mark.parametrize("settings", ["test_iter: 2 test_interval: 4", 'type: "Adam" delta: 0.1 iter_size: 2'])
def test_training_matches_the_cpu(any_gpu, train, settings):
    weights = train("gpu", "--gpu", "0", settings=settings)
    assert len(weights) == 8
    assert_close(weights, train("cpu", "-O0", settings=settings), "after training")


def test_a_step_is_one_graph_and_its_batch_is_there_already(host_gpu, train):
    machine.history.clear()
    train("gpu", "--gpu", "0")
    work = [label for label in machine.history if label not in ("event", "wait")]
    graphs = [place for place, label in enumerate(work) if label == "graph"]
    assert len(graphs) == ITERATIONS - 1
    # From one launch to the next: the results are asked for, the next batch goes up meanwhile, and is then used there.
    step = [label.partition("_")[0] for label in work[graphs[0] + 1 : graphs[1]]]
    assert step[:5] == ["download"] * 4 + ["pinned upload"]
    assert sorted(label for label in step[5:] if label != "upload") == ["copy", "transform"]


def test_a_resumed_run_repeats_bit_for_bit(any_gpu, train, tmp_path):
    flags = ("--gpu", "0", "--deterministic")
    whole = train("whole", *flags)
    resumed = train("resumed", *flags, "--snapshot", str(tmp_path / "whole_iter_4.solverstate"))
    for name, array in whole.items():
        np.testing.assert_array_equal(resumed[name], array)


def test_a_compiled_plan_trains(any_gpu, train, folder, tmp_path):
    expected = train("cpu", "-O0")
    solver, plan = tmp_path / "plan.prototxt", str(tmp_path / "net.plan")
    solver.write_text((tmp_path / "cpu.prototxt").read_text().replace(f"{tmp_path}/cpu", f"{tmp_path}/plan"))
    assert main(["compile", str(folder / "net.prototxt"), "--backend", "cuda", "-o", plan]) == 0
    assert main(["run", plan, "train", "--solver", str(solver)]) == 0
    assert_close(final_weights(tmp_path / "plan"), expected, "after training")


def test_a_bf16_plan_trains_as_its_net_does_and_leaves_float32_weights(any_gpu, train, tmp_path):
    flags = ["--precision", "bf16", "--deterministic"]
    expected, exact = train("net", "--gpu", "0", *flags), train("cpu", "-O0")
    solver, plan = tmp_path / "plan.prototxt", str(tmp_path / "net.plan")
    solver.write_text((tmp_path / "net.prototxt").read_text().replace(f"{tmp_path}/net", f"{tmp_path}/plan"))
    assert main(["compile", str(solver), "--backend", "cuda", *flags, "-o", plan]) == main(["run", plan, "train"]) == 0
    for name, array in final_weights(tmp_path / "plan").items():
        np.testing.assert_array_equal(array, expected[name], strict=True)
        # Master weights keep the bits that bfloat16 has no room for.
        assert (array.view(np.uint32) & 0xFFFF).any() and relative_error(array, exact[name]) > 1e-5
