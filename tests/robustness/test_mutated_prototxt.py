"""A changed net or solver gives a result or a diagnostic: never a traceback, a crash or a hang."""

import contextlib
import math
import random
from pathlib import Path

import pytest

from caffec.api.nets import open_solver
from caffec.diagnostics import Diagnostic
from caffec.ir.options import Options
from caffec.ir.unit import Mode
from caffec.ir.window import Window
from caffec.runtime.training import read_settings
from tests.compiler.nets import build, conv, dense, layer
from tests.conformance import Case
from tests.conformance.table import entries
from tests.conformance.trial import net_text
from tests.robustness.mutation import mutate

# What a Python layer's own code raises is passed on as it is.
NETS = [text for text in map(net_text, entries(Case)) if "python_param" not in text]
SMALL = 20_000
DATA = 'data_param { source: "db" batch_size: 2 backend: LMDB } transform_param { crop_size: 4 scale: 0.01 }'
NET = (
    layer("data", "Data", tops="data label", fields=DATA)
    + conv("conv", "data")
    + dense("scores", "conv", 10)
    + layer("loss", "SoftmaxWithLoss", "scores label")
)
COMMON = 'base_lr: 0.01 weight_decay: 0.1 max_iter: 2 display: 1 snapshot_prefix: "run" test_iter: 1 test_interval: 2'
SOLVERS = [
    f'net: "net.prototxt" {COMMON} lr_policy: "step" gamma: 0.5 stepsize: 1 momentum: 0.9 clip_gradients: 1.5',
    f'net: "net.prototxt" {COMMON} lr_policy: "inv" gamma: 0.5 power: 0.75 type: "Adam" momentum: 0.9 delta: 1e-8',
    f'net: "net.prototxt" {COMMON} lr_policy: "multistep" gamma: 0.5 stepvalue: 1 type: "RMSProp" iter_size: 2',
    f'net: "net.prototxt" {COMMON} lr_policy: "poly" power: 0.5 type: "AdaDelta" snapshot_format: HDF5',
    f'{COMMON} lr_policy: "sigmoid" gamma: -0.5 stepsize: 1 net_param {{ {NET} }}',
    f'{COMMON} lr_policy: "exp" gamma: 0.5 net_param {{ {NET} }}',
]


def is_small(graph):
    """Whether it would run in a moment."""
    nodes = graph.nodes
    windows = [node.op.window for node in nodes if isinstance(getattr(node.op, "window", None), Window)]
    sizes = [value.size for node in nodes for value in node.inputs + node.outputs]
    sizes += [value.size for value in graph.inputs.values()]
    sizes += [100 * math.prod(map(sum, zip(window.extent, window.pad, strict=True))) for window in windows]
    return max(sizes, default=0) < SMALL


def try_net(seed):
    """Whether it ran. Optimised programs are compiled, but seldom run: generating their code takes longer."""
    draws = random.Random(seed)
    text = mutate("force_backward: true " + draws.choice(NETS), "NetParameter", draws)
    Path("net.prototxt").write_text(text)
    optimize = seed % 2 == 0
    with (
        contextlib.suppress(Diagnostic),
        contextlib.closing(build(text, draws.choice(["TRAIN", "TEST"]), optimize=optimize)) as net,
    ):
        modes = [Mode.RECORD, Mode.STEP] if net.can_fuse else [Mode.RECORD]
        programs = [graph for mode in modes for graph in net.graphs(mode)]
        small = all(math.prod(shape) < SMALL for shape in net.info.blob_shapes.values())
        if small and all(map(is_small, programs)) and (not optimize or seed % 50 == 0):
            net.forward(record=True)
            net.backward()
            return True
    return False


def try_solver(seed):
    draws = random.Random(seed)
    Path("net.prototxt").write_text(NET)
    Path("solver.prototxt").write_text(mutate(draws.choice(SOLVERS), "SolverParameter", draws))
    with (
        contextlib.suppress(Diagnostic),
        contextlib.closing(open_solver(read_settings("solver.prototxt"), Options(optimize=False))) as solver,
    ):
        programs = solver.net.graphs(Mode.FORWARD)
        if all(map(is_small, programs)) and max([solver.message.iter_size, *solver.message.test_iter]) < 10:
            solver.solve(until=2)
            return True
    return False


@pytest.mark.parametrize("block", range(3))
def test_mutated_nets(block):
    assert sum(map(try_net, range(200 * block, 200 * (block + 1)))) > 10


def test_mutated_solvers(small_data):
    assert sum(map(try_solver, range(100))) > 10
