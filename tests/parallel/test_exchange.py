"""Exchange in the compiled step, and the sharing out of a machine. No other process is needed."""

import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from caffec.api.nets import open_net, open_solver
from caffec.backends.cpu.exchange import Courier
from caffec.ir import buckets
from caffec.ir.graph import Section
from caffec.ir.opset import AwaitSum, HostCall, StartSum, View
from caffec.ir.options import Options
from caffec.ir.specialise import specialise
from caffec.ir.unit import Mode, Unit
from caffec.runtime.ranks import placement
from caffec.runtime.ranks.group import Group
from caffec.runtime.training import read_settings
from tests.parallel.launching import SEEDED, classifier, python_layer
from tests.training import samples


def compiled(mode, **options):
    settings = read_settings(samples.write_solver(SEEDED, classifier(8, width=600)))
    document, state = settings.train_net.document, settings.train_net.state
    net = open_net(document, state, Options(verify_passes=True, **options), solver=settings.message, ranks=2)
    (unit,) = [Unit(mode)] if mode is Mode.UPDATE else net.declared_units(mode)
    net.close()
    return specialise(net.programs.compiler.compile(unit), unit.sizes).graph


def steps_of(graph, op_type):
    return [step for step, node in enumerate(graph.nodes) if isinstance(node.op, op_type)]


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"backend": "cuda"}], ids=["native", "plain", "cuda"])
def test_buckets_travel_during_backward_and_nothing_overwrites_them(options):
    graph = compiled(Mode.STEP, **options)
    starts, awaits = steps_of(graph, StartSum), steps_of(graph, AwaitSum)
    assert len(starts) == len(awaits) == 2
    beside = [node.role for node in graph.nodes[starts[0] : awaits[0]]]
    assert any(role.layer and (role.layer.name, role.section) == ("conv", Section.BACKWARD) for role in beside)
    for start, end in zip(starts, awaits, strict=True):
        sent, total = graph.nodes[start].inputs[0].storage, graph.nodes[start].outputs[0].storage
        assert graph.nodes[end].outputs[0].storage is total
        between = [node for node in graph.nodes[start + 1 : end] if not isinstance(node.op, View)]
        for written in [value.storage for node in between for value in node.outputs if not value.storage.variable]:
            for held in (sent, total):
                assert written.offset + written.size <= held.offset or held.offset + held.size <= written.offset


@pytest.mark.parametrize("optimize", [True, False])
def test_a_rank_and_its_twin_train_as_one_with_a_bucket_for_each_param(monkeypatch, optimize):
    """Among the gradients are a constant, a shared one, and two that are the same value."""
    monkeypatch.setattr(buckets, "_MIN_BUCKET_ELEMENTS", 1)
    monkeypatch.setattr(buckets, "_MAX_BUCKETS", 10**6)
    tied = 'param { name: "tied" }'
    text = (
        samples.rows()
        + "".join(samples.dense(name, "x", 3, tied) for name in ("left", "right"))
        + samples.dense("idle", "x", 2)
        + 'layer { name: "sum" type: "Eltwise" bottom: "left" bottom: "right" top: "sum" }'
        + samples.squared_error("sum")
    )
    settings, weights = read_settings(samples.write_solver(SEEDED, text)), []
    feed = {"x": samples.ROWS, "y": samples.TARGETS}
    for count in (1, 2):
        document, state = settings.train_net.document, settings.train_net.state
        net = open_net(document, state, Options(optimize=optimize), solver=settings.message, seed=0, ranks=count)
        net.device.connect(SimpleNamespace(add_up=lambda numbers, total: np.add(numbers, numbers, out=total)))
        net.step(0.1, 0, feed)
        net.accumulate_gradients(feed)
        net.update(0.1, 1)
        net.step(0.1, 2, feed)
        weights.append(samples.live_weights(net))
        net.close()
    samples.assert_close(*weights, 1e-6)


PYTHON_LOSS = python_layer("SquaredError", "score", "loss", more="loss_weight: 1")
WITH_PYTHON = {
    "mid_net": classifier(8, 600, python_layer("Halve", "second", "middle")),
    "loss": classifier(8, 600).split('layer { name: "accuracy"')[0] + PYTHON_LOSS,
    "changing_shape": classifier(8, 600, python_layer("Halve", "second", "middle", "reshape 0 1")),
}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("text", WITH_PYTHON.values(), ids=WITH_PYTHON)
def test_buckets_travel_during_backward_with_a_python_layer(text, optimize):
    settings = read_settings(samples.write_solver(SEEDED, text))
    document, state = settings.train_net.document, settings.train_net.state
    net = open_net(document, state, Options(optimize=optimize), solver=settings.message, ranks=2)
    net.device.connect(SimpleNamespace(add_up=lambda numbers, total: np.add(numbers, numbers, out=total)))
    assert net.can_fuse
    for iteration in range(3):
        ran = net.executor.timings = {}
        assert net.step(0.01, iteration).committed
        assert net.device.sums_started == 2 * (iteration + 1)
        graph = SimpleNamespace(nodes=list(ran))
        starts, awaits = steps_of(graph, StartSum), steps_of(graph, AwaitSum)
        beside = [node.role for node in graph.nodes[starts[0] : awaits[0]]]
        assert any(role.layer and (role.layer.name, role.section) == ("conv", Section.BACKWARD) for role in beside)
        # The last bucket says whether the step has gone well, which is not known while Python may still fail.
        assert steps_of(graph, HostCall)[-1] < starts[-1]
    net.close()


def test_with_iter_size_only_the_update_exchanges():
    assert not steps_of(compiled(Mode.GRADIENTS), StartSum)
    assert len(steps_of(compiled(Mode.UPDATE), StartSum)) == 2


def test_a_sum_advances_while_nobody_waits_and_its_failure_reaches_the_waiter():
    begun = threading.Event()

    def add_up(numbers, total):
        begun.set()
        raise OSError("the link is down")

    courier = Courier(SimpleNamespace(add_up=add_up))
    courier.start(0, None, None)
    assert begun.wait(30)
    with pytest.raises(OSError, match="the link is down"):
        courier.wait(0)


def test_a_plain_run_exchanges_nothing():
    solver = open_solver(read_settings(samples.write_solver(SEEDED)), samples.PLAIN)
    assert not steps_of(solver.net.graphs(Mode.STEP)[0], StartSum)
    solver.close()


class Neighbours(Group):
    """The last rank. Each of the others says what its function makes of this one's words."""

    def __init__(self, *others):
        self._others = others
        self.rank, self.size = len(others), len(others) + 1

    def gather(self, thing):
        return [*(other(thing) if isinstance(thing, tuple) else thing for other in self._others), thing]


def here(view):
    return view


def far(view):
    return ("another machine", *view[1:])


def test_ranks_share_the_cores_that_they_have_in_common(monkeypatch):
    monkeypatch.setattr("caffec.backends.cpu.cores.usable_cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert placement.threads_for(Neighbours(here, far, far)) == 4
    assert placement.threads_for(Neighbours(lambda view: (view[0], {8, 9}))) == 8
    assert placement.threads_for(Neighbours(*[here] * 9)) == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert placement.threads_for(Neighbours(here, far, far)) == 3


def test_each_rank_on_a_machine_takes_the_next_gpu():
    assert placement.gpu_for(Neighbours(far, here, far), [3, 5]) == 5
    assert placement.gpu_for(Neighbours(lambda view: (view[0], "its own", view[2])), [0]) == 0
    assert samples.refusal(placement.gpu_for, Neighbours(far, far), [0]).code == "too-few-gpus"


def test_a_gpu_named_twice_is_refused(capsys):
    assert samples.caffec(f"train -solver {samples.write_solver(SEEDED)} -gpu 1,1") == 1
    assert "names a GPU twice" in capsys.readouterr().err
