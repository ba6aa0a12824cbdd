"""A plan with a changed size, setting, type or op is refused, or stays inside its buffers."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

from caffec.api.nets import open_net
from caffec.api.planning import default_solver
from caffec.backends.cpu.native import native
from tests.plans import mutation
from tests.training.samples import refusal

MUTANTS = 300


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    return {(name, phase): plan for name, plan, phase in mutation.compile_plans(tmp_path_factory.mktemp("plans"))}


def test_the_plans_that_are_mutated_hold_every_native_op(subjects):
    held = set()
    for (_, phase), plan in subjects.items():
        solver = default_solver().message if phase == "TRAIN" else None
        for _, program in open_net(plan.net, plan.state(phase), plan.options, solver=solver, plan=plan).programs:
            instructions = (*program.main.instructions, *program.prepare.instructions)
            held |= {each.op.name for each in instructions if each.engine == native.name}
    assert held == {pattern.split("+")[0] for pattern in native.kernels.loaded()}


def test_each_mutant_runs_or_is_refused():
    command = [sys.executable, "-m", mutation.__name__, "0", str(MUTANTS)]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stdout[-300:] + child.stderr[-3000:]
    assert "FAILED" not in child.stdout, child.stdout[child.stdout.find("FAILED") - 300 :][:3000]
    outcomes = json.loads(child.stdout.splitlines()[-1])
    assert min(outcomes["ran"], outcomes["refused"]) > MUTANTS // 5


def _write_a_param_while_preparing(data):
    for program in data["programs"]:
        arguments, _, results = program[4]
        results[0][0] = next(port for port, *_ in arguments if port[0] == "param")


def _make_sizes_fractions(data):
    for program in data["programs"]:
        for term in program[2][0]:
            term[0] = "truediv" if term[0] == "floordiv" else term[0]


def _call_a_compiled_layer(data):
    for name, fields in data["ops"]:
        fields[:1] = [2] if name == "host_call" else fields[:1]


def _give_lrn_one_operand(data):
    for program in data["programs"]:
        for instruction in program[3][1]:
            if data["ops"][instruction[0]][0] == "lrn_grad":
                del instruction[2][0]


def _widen_the_windows(data):
    for name, fields in data["ops"]:
        if name == "max_pool":
            fields[0][0] = [2**31 - 1, 2**31 - 1]


def _grow_a_param(data):
    data["net"][3][0][1][0] += 1


@pytest.mark.parametrize(
    ("name", "phase", "damage"),
    [
        ("products", "TEST", _write_a_param_while_preparing),
        ("convolutions", "TEST", _make_sizes_fractions),
        ("hosts", "TRAIN", _call_a_compiled_layer),
        ("images", "TRAIN", _give_lrn_one_operand),
        ("images -O0", "TEST", _widen_the_windows),
        ("products", "TRAIN", _grow_a_param),
    ],
)
def test_damage_that_chance_seldom_finds_is_refused(name, phase, damage, subjects):
    plan = subjects[name, phase]
    compiled = plan.compiled[phase]
    data = json.loads(json.dumps(compiled.content.data))
    damage(data)
    mutant = dataclasses.replace(
        plan, compiled={phase: compiled._replace(content=compiled.content._replace(data=data))}
    )
    assert refusal(mutation.run, mutant, phase, mutation.input_shapes(plan, 0)).code == "damaged-plan"
