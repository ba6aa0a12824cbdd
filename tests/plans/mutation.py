"""Changes the programs stored in plans at random, and runs them between guards.

`python -m tests.plans.mutation FIRST COUNT` tries so many seeds. It prints each before it starts, so the last line of a
crash names the mutant.
"""

import collections
import contextlib
import copy
import dataclasses
import faulthandler
import json
import logging
import random
import resource
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import numpy as np

import caffe
import caffec
from caffec.api.nets import open_net
from caffec.api.planning import default_solver
from caffec.ir.formula import PRIMITIVES
from caffec.ir.graph import Kind
from caffec.ir.opset import op_types
from caffec.ir.types import ITEMSIZES
from caffec.log import logger
from tests.native.guarded import GuardedDevice
from tests.plans.nets import BYTES, NETS

_SECONDS_TO_A_HANG = 120
# What a net is told that the machine has, and what the process may then really take.
_MACHINE_BYTES, _MAX_PEAK_BYTES = 128 << 20, 1536 << 20
_EDGES = [0, 1, 2, -1, 3, 16, 17, 65, 4097, 2**31 - 1, 2**31, 2**42, 2**61, -(2**31)]
_VOCABULARIES = [
    list(ITEMSIZES),
    ["native", "reference", "mpi", "host", ""],
    [kind.value for kind in Kind],
    ["loss", "rate", "iteration", "key", "committed"],
    [*PRIMITIVES, "operand", "constant"],
    ["add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "min", "ceil", "constant", "input"],
    ["sum", "max"],
]
# Paths into a stored program's record, each as often as it is to be chosen.
_PROGRAM_PARTS = [(2, 0), (2, 1), (3, 0), (3, 0), *[(3, 1)] * 5, (3, 2), (4,), (4,), (5,), (6,), (7,), ()]


def compile_plans(folder):
    """The name, the plan and the phase of each subject."""
    subjects = []
    for name, text, optimize in [*((*each, True) for each in NETS.items()), ("images -O0", NETS["images"], False)]:
        Path(folder, "net.prototxt").write_text(text)
        plan = caffec.compile(Path(folder, "net.prototxt"), optimize=optimize)
        subjects += [(name, plan, phase) for phase in plan.compiled]
    net, weights = Path(folder, "net.prototxt"), Path(folder, "net.caffemodel")
    net.write_text(BYTES)
    caffe.Net(net, caffe.TEST).save(weights)
    samples = {"data": np.random.default_rng(0).standard_normal((2, 3, 41, 37))}
    return [*subjects, ("int8", caffec.compile(net, weights=weights, precision="int8", calibrate=samples), "TEST")]


def _places(holder, key):
    yield holder, key
    value = holder[key]
    for inner in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield from _places(value, inner)


def _changed(value, peers, draw):
    """`peers` are the values of its kind that are found nearby."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        near = [value + 1, value - 1, value * 2, value // 2, value + draw.randrange(-8, 9), draw.choice(peers)]
        return draw.choice([*near, draw.choice(_EDGES), draw.choice(_EDGES), {"term": draw.randrange(40)}])
    if isinstance(value, float):
        return draw.choice([0.0, -value, value + 0.5, 1e300, float("nan"), float("inf")])
    if isinstance(value, str):
        return draw.choice(draw.choice([each for each in [*_VOCABULARIES, list(op_types)] if value in each] or [peers]))
    if isinstance(value, list) and value:
        at = draw.randrange(len(value))
        shorter, longer = value[:at] + value[at + 1 :], [*value[:at], value[at], *value[at:]]
        alike = [each for each in peers if len(each) == len(value)]
        return draw.choice([shorter, longer, draw.sample(value, len(value)), draw.choice(alike), draw.choice(peers)])
    return draw.choice([draw.choice(peers), draw.choice(_EDGES)])


def mutate(data, draw):
    """Change the JSON data of a phase's programs, and say how."""
    program, choice = draw.choice(data["programs"]), draw.random()
    if choice < 0.12:
        # One number changes wherever it is a size, so that the shapes have a chance to go on fitting each other.
        shapes = [argument for function in program[3:5] for argument in function[0]]
        places = [*_places(data, "ops"), *(each for argument in shapes for each in _places(argument, 1))]
        places = [(holder, key) for holder, key in places if type(holder[key]) is int and key != "term"]
        old = draw.choice([holder[key] for holder, key in places if holder[key] > 1] or [1])
        new = _changed(old, _EDGES, draw)
        for holder, key in places:
            holder[key] = new if holder[key] == old else holder[key]
        return f"every {old} to {new}"
    if choice < 0.45:
        # By name first, so that rare ops are chosen as often as maps.
        name = draw.choice(sorted({name for name, _ in data["ops"]}))
        holder, path = data["ops"], (draw.choice([n for n, op in enumerate(data["ops"]) if op[0] == name]),)
    elif choice < 0.6:
        holder, path = data, draw.choice([("layers",), ("net", draw.randrange(len(data["net"])))])
    else:
        holder, path = data["programs"], (data["programs"].index(program), *draw.choice(_PROGRAM_PARTS))
    for key in path[:-1]:
        holder = holder[key]
    places = list(_places(holder, path[-1]))
    holder, key = draw.choice(places)
    old = holder[key]
    peers = [each[at] for each, at in places if type(each[at]) is type(old)]
    candidates = (_changed(old, peers, draw) for _ in range(8))
    holder[key] = copy.deepcopy(next((each for each in candidates if each != old), None))
    return f"in {path}, {str(old)[:60]} to {str(holder[key])[:60]}"


def run(plan, phase, shapes):
    """A pass or two steps, on inputs of these shapes."""
    solver = default_solver().message if phase == "TRAIN" else None
    options = dataclasses.replace(plan.options, threads=2)
    with contextlib.closing(open_net(plan.net, plan.state(phase), options, solver=solver, seed=0, plan=plan)) as net:
        feed = {name: np.random.default_rng(0).uniform(0.1, 1.9, shape) for name, shape in shapes.items()}
        if "regions" in feed:
            feed["regions"][:, 3:] *= 3
        for iteration in range(2):
            if solver is None:
                net.forward(feed)
            elif net.can_fuse:
                net.step(1e-6, iteration, feed)
            else:
                net.accumulate_gradients(feed)
                net.update(1e-6, iteration)
        # As a snapshot does.
        for param in net.info.params if solver else ():
            net.weights.data(param).copy(), net.weights.history(param, 0).copy()


def input_shapes(plan, growth):
    inputs = [layer for layer in plan.net.message.layer if layer.type == "Input"]
    return {
        layer.name: [size + growth * (axis != 1) for axis, size in enumerate(layer.input_param.shape[0].dim)]
        for layer in inputs
    }


def try_seed(seed, subjects):
    draw = random.Random(seed)
    name, plan, phase = draw.choice(subjects)
    compiled, growth = plan.compiled[phase], draw.choice([0, 0, 1, 3])
    data = json.loads(json.dumps(compiled.content.data))
    changes = [mutate(data, draw)]
    # The first change may have taken away what a second would look for.
    with contextlib.suppress(LookupError, TypeError, ValueError):
        changes += [mutate(data, draw) for _ in range(draw.random() < 0.2)]
    print(f"seed {seed}: {name} {phase}, inputs {growth} larger: {'; '.join(changes)}", flush=True)
    mutant = compiled._replace(content=compiled.content._replace(data=data))
    faulthandler.dump_traceback_later(_SECONDS_TO_A_HANG, exit=True)
    try:
        run(dataclasses.replace(plan, compiled={phase: mutant}), phase, input_shapes(plan, growth))
    except caffec.Diagnostic:
        return "refused"
    except Exception:
        print(f"FAILED seed {seed}\n{traceback.format_exc(-4)}", flush=True)
        return "failed"
    return "ran"


def main(first, count):
    faulthandler.enable()
    logger.setLevel(logging.ERROR)
    resource.setrlimit(resource.RLIMIT_AS, (4 * _MAX_PEAK_BYTES, 4 * _MAX_PEAK_BYTES))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("caffec.backends.cpu.device.CpuDevice", GuardedDevice),
        mock.patch("caffec.runtime.footprint.usable_memory", lambda: _MACHINE_BYTES),
        np.errstate(all="ignore"),
    ):
        subjects, outcomes = compile_plans(folder), collections.Counter()
        for _, plan, phase in subjects:
            run(plan, phase, input_shapes(plan, 0))
        for seed in range(first, first + count):
            outcomes[try_seed(seed, subjects)] += 1
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            assert peak < _MAX_PEAK_BYTES, f"seed {seed} took {peak >> 20} MiB"
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
