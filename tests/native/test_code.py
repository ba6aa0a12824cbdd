"""Generated code: when it is compiled, how it is cached, and its own exp, log and tanh."""

import gc
import os
import subprocess
import sys

import llvmlite.binding
import llvmlite.ir
import numpy as np
import pytest

from caffec.backends import cache
from caffec.backends.cpu.native import loader, scheduler
from caffec.backends.cpu.native.codegen import jit
from caffec.garbage import collection_paused
from caffec.ir.graph import Section
from caffec.ir.kernels import needs_kernel
from caffec.ir.opset import HostCall
from caffec.ir.target import INSTRUCTION_SETS
from caffec.ir.unit import Mode
from tests.native.nets import FILLERS, convolution, make_net, results

RELU = "ReLU", ""
FULLY_CONVOLUTIONAL = [
    convolution("num_output: 32 kernel_size: 3 stride: 2 pad: 1"),
    ("BatchNorm", ""),
    ("Scale", "scale_param { bias_term: true }"),
    RELU,
    ("LRN", ""),
    ("Pooling", "pooling_param { kernel_size: 3 stride: 2 }"),
    convolution("num_output: 128 kernel_size: 3 pad: 1"),
    ("PReLU", ""),
    convolution("num_output: 128 group: 128 kernel_size: 3 pad: 1"),
    convolution("num_output: 104 kernel_size: 3 pad: 1"),
    ("Dropout", ""),
    convolution("num_output: 5 kernel_size: 1"),
    ("Softmax", ""),
]
CLASSIFIER = [
    *FULLY_CONVOLUTIONAL[:-1],
    ("Pooling", "pooling_param { pool: AVE global_pooling: true }"),
    ("InnerProduct", f"inner_product_param {{ num_output: 800 {FILLERS} }}"),
    ("InnerProduct", f"inner_product_param {{ num_output: 680 {FILLERS} }}"),
    ("InnerProduct", f"inner_product_param {{ num_output: 10 {FILLERS} }}"),
    ("Softmax", ""),
]
SHAPES = [(1, 3, 6, 6), (1, 3, 61, 90), (7, 3, 16, 9), (40, 3, 30, 30), (1, 3, 200, 200)]


@pytest.mark.parametrize("layers", [FULLY_CONVOLUTIONAL, CLASSIFIER], ids=["fully convolutional", "classifier"])
@pytest.mark.parametrize(("phase", "shapes"), [("TEST", SHAPES), ("TEST", SHAPES[::-1]), ("TRAIN", SHAPES)])
def test_a_new_size_needs_no_new_kernel(layers, phase, shapes, monkeypatch):
    asked, load = set(), jit.address_of
    monkeypatch.setattr(jit, "address_of", lambda code: asked.add(code) or load(code))
    loader._load_code.cache_clear()
    net, first = make_net(layers, shapes[0], phase), None
    for shape in shapes:
        if phase == "TEST":
            net.forward({"x": np.ones(shape)})
        else:
            results(net, shape)
        first = first or set(asked)
    assert first and asked == first


def test_those_sizes_do_change_the_algorithm():
    def ops_at(shape):
        net = make_net(FULLY_CONVOLUTIONAL, shape, "TEST")
        return {node.op.name for node in net.graphs(Mode.FORWARD)[0].nodes}

    assert "winograd_conv" in ops_at(SHAPES[-1]) - ops_at(SHAPES[0])


def test_a_training_step_has_no_python_between_its_kernels():
    *body, (kind, settings) = CLASSIFIER
    net = make_net([*body, (kind, f"{settings} loss_weight: 1")], SHAPES[2])
    (program,) = net.graphs(Mode.STEP)
    assert {node.role.section for node in program.nodes} == set(Section)
    assert {node.engine for node in program.nodes if needs_kernel(node)} == {"native"}
    assert not any(isinstance(node.op, HostCall) for node in program.nodes)


def test_every_generator_compiles_for_neon(monkeypatch):
    neon, objects = INSTRUCTION_SETS["neon"], {}

    def compile_only(code):
        objects.setdefault(code.generator, jit.Code(code.generator, code.parameters, neon, code.dtype, code.arity))
        return load(code)

    load = jit.address_of
    monkeypatch.setattr(jit, "address_of", compile_only)
    # The generic target has NEON's vector width, so its kernels take the same parameters.
    results(make_net(CLASSIFIER, SHAPES[3], instruction_set="generic"), SHAPES[3])
    codes = [*objects.values(), *(jit.Code(each, (), neon, "float32") for each in (scheduler.lead, scheduler.serve))]
    assert len(codes) > 12
    aarch64 = 183
    assert {jit.compile_object(code)[18] for code in codes} == {aarch64}


@pytest.mark.parametrize(
    ("layer", "function", "points"),
    [
        ("Exp", np.exp, np.linspace(-87, 88.7, 20001)),
        ("Log", np.log, np.concatenate([np.logspace(-37.9, 38.5, 10000), np.linspace(0.5, 2, 10000)])),
        ("TanH", np.tanh, np.concatenate([np.linspace(-12, 12, 10000), np.logspace(-30, 0, 10000)])),
    ],
)
def test_elementary_functions(layer, function, points):
    special = [0, -1, np.inf, -np.inf, np.nan, 200, -200]
    x = np.concatenate([points, special]).astype(np.float32)
    y = make_net([(layer, "")], x.shape).forward({"x": x}).blobs["y"]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, function(x.astype(np.float64)).astype(np.float32), rtol=5e-7)


def test_compiling_leaves_no_garbage_while_the_collector_is_paused():
    with collection_paused():
        gc.collect()
        jit.compile_object(jit.Code(scheduler.lead, (), INSTRUCTION_SETS["neon"], "float32"))
        assert not any(isinstance(each, llvmlite.ir.Instruction) for each in gc.get_objects(0))


SCRIPT = """
import numpy as np
from tests.native.nets import make_net
print(make_net([("ReLU", "")], (3,)).forward({"x": [-1, 2, 3]}).blobs["y"].sum())
"""


def start(cache_home):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_home)}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE, text=True)


def assert_runs(*processes):
    assert [process.communicate()[0] for process in processes] == ["5.0\n"] * len(processes)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the cache through XDG_CACHE_HOME")
def test_cache_survives_concurrent_writers_and_damage(tmp_path):
    assert_runs(*[start(tmp_path) for _ in range(3)])
    entries = {path: path.read_bytes() for path in (tmp_path / "caffec").iterdir()}
    assert entries
    for index, (path, data) in enumerate(entries.items()):
        path.write_bytes(data[:100] if index % 2 else data[:200] + bytes(64) + data[264:])
    assert_runs(start(tmp_path))
    assert {path: path.read_bytes() for path in (tmp_path / "caffec").iterdir()} == entries


def test_cache_may_be_unwritable(tmp_path):
    # Unlike a permission, a file in the way also stops root.
    (tmp_path / "home").write_text("")
    assert_runs(start(tmp_path / "home/.cache"))


def test_an_entry_under_another_name_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    cache.cached("a", lambda: b"first")
    (first,) = tmp_path.iterdir()
    cache.cached("b", lambda: b"second")
    first.replace(*(set(tmp_path.iterdir()) - {first}))
    assert cache.cached("b", lambda: b"made again") == b"made again"


def test_each_pass_manager_is_freed_exactly_once(monkeypatch):
    """llvmlite leaks them, and the remedy calls a private method. A new release could undo it, or free them twice."""
    freed, base = [], llvmlite.binding.newpassmanagers.NewPassManager
    dispose = base._dispose
    monkeypatch.setattr(base, "_dispose", lambda manager: freed.append(manager._ptr) or dispose(manager))
    jit.compile_object(jit.Code(scheduler.lead, (), INSTRUCTION_SETS["avx2"], "float32"))
    gc.collect()
    assert len(freed) == 1
