"""Whether memory stays flat and compile time grows with depth alone: `python -m benchmarks.scaling --corpus DIR`."""

import argparse
import gc
import resource
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.cpu_nets import NETS
from caffec import grammar, proto
from caffec.api.nets import open_net, open_solver
from caffec.ir.net import TEST, TRAIN, NetState
from caffec.ir.options import Options
from caffec.ir.unit import Mode
from caffec.proto import to_text
from caffec.runtime.training import Settings

_READINGS = 5
_CONVOLUTION = 'convolution_param { num_output: 8 kernel_size: 3 pad: 1 weight_filler { type: "xavier" } }'
_SMALL = f"""
    layer {{ name: "data" type: "DummyData" top: "data" top: "label" dummy_data_param {{
        shape {{ dim: [4, 3, 8, 8] }} shape {{ dim: 4 }} data_filler {{ type: "gaussian" }} data_filler {{ }} }} }}
    layer {{ name: "conv" type: "Convolution" bottom: "data" top: "conv" {_CONVOLUTION} }}
    layer {{ name: "norm" type: "BatchNorm" bottom: "conv" top: "conv" }}
    layer {{ name: "relu" type: "ReLU" bottom: "conv" top: "conv" }}
    layer {{ name: "drop" type: "Dropout" bottom: "conv" top: "conv" }}
    layer {{ name: "score" type: "Convolution" bottom: "conv" top: "score" {_CONVOLUTION} }}
    layer {{ name: "pool" type: "Pooling" bottom: "score" top: "pool"
        pooling_param {{ pool: AVE global_pooling: true }} }}
    layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "pool" bottom: "label" top: "loss" }}"""
_RULE = 'base_lr: 0.001 lr_policy: "fixed" momentum: 0.9'


def report_memory(title: str, steps: int, step: Callable[[int], object]) -> None:
    """The first reading comes after a share of the steps, when code is loaded and caches are full."""
    readings = []
    for number in range(1, steps + 1):
        step(number)
        if number % (steps // _READINGS) == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            readings.append(f"{pages * resource.getpagesize() / 2**20:.1f}")
    print(f"resident MiB after each {steps // _READINGS:,} {title}: {', '.join(readings)}", flush=True)


def memory_over_iterations(iterations: int) -> None:
    text = f"{_RULE} test_iter: 2 test_interval: 100 net_param {{ {_SMALL} }}"
    solver = open_solver(Settings(grammar.parse_text(text, "SolverParameter"), "solver"), Options(threads=1))
    report_memory("training iterations", iterations, lambda _: solver.step())


def memory_over_shapes(shapes: int) -> None:
    net = open_net(grammar.parse_text(_SMALL, "NetParameter"), NetState(TEST), Options(threads=1))
    sizes = np.random.default_rng(0).permutation(shapes)

    def forward(number: int) -> None:
        height, width = divmod(int(sizes[number - 1]), 32)
        net.forward({"data": np.ones((1, 3, 8 + height, 8 + width)), "label": np.zeros(1)})

    report_memory("input shapes", shapes, forward)


def deepened(resnet: str, times: int) -> str:
    """The net with more copies of one residual block, so that it has `times` as many layers, and with a loss."""
    net = grammar.parse_text(resnet, "NetParameter").message
    layers = list(net.layer)
    names = [layer.name for layer in layers]
    start, stop = names.index("res3b1_branch2a"), names.index("res3b1_relu") + 1
    block, copies = layers[start:stop], []
    entry = last = block[0].bottom[0]
    for number in range((times - 1) * len(layers) // len(block)):
        for layer in block:
            copies.append(proto.new("LayerParameter"))
            copies[-1].CopyFrom(layer)
            copies[-1].name += f"/{number}"
            copies[-1].bottom[:] = [last if name == entry else f"{name}/{number}" for name in layer.bottom]
            copies[-1].top[:] = [f"{name}/{number}" for name in layer.top]
        last = copies[-1].top[0]
    for layer in block:
        layer.bottom[:] = [last if name == entry else name for name in layer.bottom]
    layers[-1].loss_weight.append(1)
    deep = proto.new("NetParameter", input=net.input, input_dim=net.input_dim)
    deep.layer.extend([*layers[:start], *copies, *layers[start:]])
    return to_text(deep)


def compile_seconds(text: str, training: bool) -> tuple[int, float]:
    """The number of layers, and the time from text to a program that is bound to memory."""
    gc.collect()
    start = time.perf_counter()
    solver = grammar.parse_text(_RULE, "SolverParameter").message if training else None
    state = NetState(TRAIN if training else TEST)
    net = open_net(grammar.parse_text(text, "NetParameter"), state, Options(), solver=solver)
    for unit in net.declared_units(Mode.STEP if training else Mode.FORWARD):
        net.executor.link(unit)
    return len(net.graph.layers), time.perf_counter() - start


def compile_times(corpus: Path, times: int) -> None:
    resnet = (corpus / NETS["ResNet-152"]).read_text()
    texts = [deepened(resnet, 1), deepened(resnet, times)]
    for title, training in (("inference", False), ("training", True)):
        # Fills the code cache.
        compile_seconds(texts[0], training)
        (few, short), (many, long) = (compile_seconds(text, training) for text in texts)
        ratios = f"{many / few:.1f} times the layers in {long / short:.1f} times the time"
        print(f"compiling for {title}: {few} layers {short:.2f} s, {many} layers {long:.2f} s; {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, help="the folder of published models; without it, only memory")
    parser.add_argument("--iterations", type=int, default=20_000)
    parser.add_argument("--shapes", type=int, default=1000)
    parser.add_argument("--depth", type=int, default=10, help="how many times as deep as ResNet-152")
    args = parser.parse_args()
    memory_over_iterations(args.iterations)
    memory_over_shapes(args.shapes)
    if args.corpus:
        compile_times(args.corpus, args.depth)


if __name__ == "__main__":
    main()
