"""How many launches, waits and allocations a step takes, and that taking fewer changes no result."""

import numpy as np
import pytest

import caffe
from benchmarks.gpu_nets import NETS
from caffec import proto
from caffec.backends.cuda import batching, binding
from caffec.backends.cuda.executable import CudaExecutable
from caffec.backends.cuda.gpu import Gpu
from caffec.backends.cuda.kernels.formulas import copy
from caffec.backends.cuda.kernels.trials import Trial
from caffec.backends.cuda.libraries.cudnn import Convolution
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import opset
from caffec.ir.graph import Kind
from caffec.ir.kernels import needs_kernel
from caffec.ir.layout import channels_last
from caffec.ir.unit import Mode
from caffec.runtime.linking import Main
from caffec.runtime.opening import read_net
from tests.cuda.harness import convolution_text, make_net, normal, work_of
from tests.cuda.host_gpu.machine import machine
from tests.reference.closeness import assert_close

# Of a training step of ResNet-50 at batch 64 in the first release: its kernels, and its calls to cuDNN and cuBLAS.
RELEASE_LAUNCHES = 980


def resnet(corpus, batch, trains):
    net = read_net(corpus / NETS["ResNet-50"]).message
    source = net.layer[0]
    source.input_param.shape[0].dim[0] = batch
    if trains:
        for layer in net.layer:
            layer.ClearField("batch_norm_param")
        source.top.append("label")
        source.input_param.shape.add(dim=[batch])
        net.layer[-1].type = "SoftmaxWithLoss"
        net.layer[-1].bottom.append("label")
    return proto.to_text(net)


@pytest.fixture
def programs(unopened_gpu, host_gpu):
    """Nothing is compiled or computed, which at these sizes would take hours. It gets each run's calls."""
    runs = []
    host_gpu.setattr(machine, "capacity", 1 << 40)
    host_gpu.setattr(Trial, "tensors", property(lambda self: self._like))
    host_gpu.setattr(Convolution, "rank_algorithms", lambda self, *_: [self.repeatable])
    host_gpu.setattr(Trial, "error", lambda *_: 0.0)
    host_gpu.setattr(CudaExecutable, "run", lambda self: runs.append(self.calls))
    run = Main.run

    def succeed(*arguments):
        return {port: np.float32(-np.inf if port.kind is Kind.CHECK else 1) for port in run(*arguments)}

    host_gpu.setattr(Main, "run", succeed)
    for name in ("load_kernels", "zero", "upload", "copy"):
        host_gpu.setattr(Gpu, name, lambda *_: None)
    return runs


@pytest.mark.parametrize("precision", ["exact", "bf16"])
def test_resnet_inference(corpus, precision):
    (graph,) = make_net(resnet(corpus, 64, False), "TEST", precision=precision).graphs(Mode.FORWARD)
    assert sum(map(needs_kernel, graph.nodes)) <= 70
    convolutions = [node for node in graph.nodes if isinstance(node.op, opset.Conv)]
    images = [x for node in convolutions for x in (*node.inputs, *node.outputs) if x.rank == 4]
    expected = ("bfloat16", channels_last(4)) if precision == "bf16" else ("float32", (0, 1, 2, 3))
    assert len(convolutions) == 53 and {(x.dtype, x.layout.order) for x in images} == {expected}


@pytest.mark.parametrize("precision", ["exact", "bf16"])
def test_resnet_training(corpus, programs, precision):
    net = make_net(resnet(corpus, 64, True), precision=precision, deterministic=True)
    net.step(0.1, 0, {name: np.zeros(net.info.blob_shapes[name], np.float32) for name in ("data", "label")})
    assert 400 < len(programs[-1]) <= 0.6 * RELEASE_LAUNCHES


def normalised(blocks, shape=(6, 8, 9, 9)):
    text, bottom = convolution_text(shape, "bias_term: false").replace("num_output: 4", "num_output: 8"), "y"
    for top in (f"y{number}" for number in range(blocks)):
        text += f"""
            layer {{ name: "{top}/norm" type: "BatchNorm" bottom: "{bottom}" top: "{top}/norm" }}
            layer {{ name: "{top}/scale" type: "Scale" bottom: "{top}/norm" top: "{top}/norm"
                     scale_param {{ bias_term: true }} }}
            layer {{ name: "{top}/tanh" type: "TanH" bottom: "{top}/norm" top: "{top}/norm" }}
            layer {{ name: "{top}" type: "Convolution" bottom: "{top}/norm" top: "{top}" convolution_param {{
                     num_output: 8 kernel_size: 1 bias_term: false weight_filler {{ type: "xavier" }} }} }}"""
        bottom = top
    return (
        text
        + f"""layer {{ name: "loss" type: "Reduction" bottom: "{bottom}" top: "loss" loss_weight: 0.001
                       reduction_param {{ operation: SUMSQ }} }}"""
    )


def after_steps(net, feed):
    for iteration in range(3):
        net.step(0.1, iteration, feed)
    return {param.key: net.weights.data(param).copy() for param in net.info.params}


def test_merged_launches_give_the_same_bits(any_gpu, monkeypatch):
    text, feed = normalised(4), {"x": normal(6, 8, 9, 9)}
    merged = after_steps(make_net(text, deterministic=True), feed)
    assert_close(merged, after_steps(make_net(text, backend="cpu", optimize=False), feed), "after three steps")
    monkeypatch.setattr(batching, "_MAX_BLOCKS", 0)
    monkeypatch.setattr(binding, "_epilogue", lambda *_: None)
    for key, array in after_steps(make_net(text, deterministic=True), feed).items():
        np.testing.assert_array_equal(merged[key], array)


def test_updates_share_launches_and_results_share_a_wait(host_gpu):
    net, feed = make_net(normalised(4), deterministic=True), {"x": normal(6, 8, 9, 9)}
    kinds = {label.rpartition("_")[0] for label in work_of(lambda: net.step(0.1, 0, feed))}
    assert {"many_map", "many_reduce"} <= kinds
    waits = machine.waits
    assert work_of(lambda: net.step(0.1, 1, feed)).count("download") == 3 and machine.waits == waits + 1


def test_launches_that_share_memory_keep_their_order():
    a, b, c, d, e = (Tensor.packed(256 * number, (64,), "float32") for number in range(1, 6))
    # The second reads what the first writes, the third overwrites what the second reads, and the last is free.
    launches = [copy(a, b), copy(b, c), copy(a.narrowed(0, 4), b.narrowed(60, 4)), copy(d, e)]
    assert list(batching._batches(launches)) == [[launches[0], launches[3]], [launches[1]], [launches[2]]]


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (9, 2, 64, 64), (5000, 8)])
def test_statistics_take_one_pass_and_survive_a_large_mean(any_gpu, shape):
    dims = " ".join(f"dim: {size}" for size in shape)
    text = f"""layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ {dims} }} }} }}
               layer {{ name: "norm" type: "BatchNorm" bottom: "x" top: "y" }}"""
    net, x = make_net(text), normal(*shape) + 1000
    loops = [type(node.op) for node in net.graphs(Mode.FORWARD)[0].nodes if needs_kernel(node)]
    assert loops.count(opset.Moments) == 1 and opset.Reduce not in loops
    net.forward({"x": x})
    axes = (0, *range(2, x.ndim))
    expected = [x.mean(axes, np.float64), x.var(axes, np.float64, ddof=1)]
    assert_close({n: net.weights.data(net.info.params[n]).copy() for n in (0, 1)}, expected, "statistics")


@pytest.mark.parametrize("model", ["small", "ResNet-50"])
def test_pycaffe_steps_allocate_nothing_after_the_first(host_gpu, tmp_path, request, model):
    text = normalised(4)
    if model == "ResNet-50":
        text = resnet(request.getfixturevalue("corpus"), 1, True)
        request.getfixturevalue("programs")
    (tmp_path / "net.prototxt").write_text(text)
    (tmp_path / "solver.prototxt").write_text(f'net: "{tmp_path}/net.prototxt" base_lr: 0.1 lr_policy: "fixed"')
    caffe.set_mode_gpu()
    request.addfinalizer(caffe.set_mode_cpu)
    solver = caffe.get_solver(str(tmp_path / "solver.prototxt"))
    counts = []
    for _ in range(4):
        solver.step(1)
        counts.append(machine.allocations)
    assert len(set(counts)) == 1
