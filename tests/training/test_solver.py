"""Solver files, the nets they name, and the loop."""

from pathlib import Path

import numpy as np
import pytest

from caffec.api.nets import open_solver
from caffec.ir.options import Options
from caffec.runtime.loading import save_weights
from caffec.runtime.training import read_settings
from tests.training import samples
from tests.training.samples import FIXED, LINEAR, assert_close, assert_equal, live_weights, make_solver, refusal


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (f'{FIXED} type: "Adan"', 'did you mean "Adam"'),
        ('base_lr: 1 lr_policy: "multi_step"', 'did you mean "multistep"'),
        ('base_lr: 1 lr_policy: "step" gamma: 0.1', "`stepsize` above 0"),
        ('base_lr: 1 lr_policy: "poly" power: 1', "`max_iter` above 0"),
        ('base_lr: 1 lr_policy: "exp" gamma: -1', "`gamma`"),
        ('base_lr: nan lr_policy: "fixed"', "`base_lr`"),
        (f"{FIXED} iter_size: 0", "`iter_size`"),
        (f"{FIXED} average_loss: 0", "`average_loss`"),
        (f'{FIXED} type: "AdaGrad" momentum: 0.9', "0 for AdaGrad"),
        (f'{FIXED} type: "RMSProp" rms_decay: 1', "`rms_decay`"),
        (f'{FIXED} regularization_type: "l2"', 'did you mean "L2"'),
        (f'{FIXED} train_net: "net.prototxt"', "twice"),
        (f'{FIXED} test_net: "gone.prototxt" test_iter: 1', "does not exist"),
        (f"{FIXED} test_iter: 1 test_state {{ }} test_state {{ }}", "`test_state`"),
    ],
)
def test_a_bad_solver_is_refused_at_its_line(fields, words):
    problem = refusal(make_solver, fields)
    assert words in problem.render()
    assert (problem.span.source.name, problem.span.line) == ("solver.prototxt", 3)


@pytest.mark.parametrize(
    ("fields", "net", "words"),
    [
        ('lr_policy: "fixed" max_iter: 1', LINEAR, "no `base_lr`"),
        ('base_lr: 1 lr_policy: "step" stepsize: 2 max_iter: 1', LINEAR, "no `gamma`"),
        (FIXED, LINEAR, "trains nothing"),
        (f"{FIXED} max_iter: 1 test_interval: 1", LINEAR, "tests nothing"),
        (f"{FIXED} max_iter: 1", samples.rows() + samples.dense("fit", "x", 3), "no loss"),
        (
            f"{FIXED} max_iter: 1 test_iter: 1 test_interval: 1",
            LINEAR + samples.dense("extra", "x", 1, "include { phase: TEST }"),
            'layer "extra" has weights but is not in the train net',
        ),
    ],
)
def test_a_solver_that_would_do_nothing_useful_warns(fields, net, words, caplog):
    make_solver(fields, net).solve()
    [warning] = [record for record in caplog.records if record.levelname == "WARNING"]
    assert words in warning.getMessage()


def test_test_nets_come_in_caffes_order_with_their_states():
    Path("other.prototxt").write_text('name: "file" ' + LINEAR)
    fields = f"""{FIXED} test_interval: 1 test_iter: [1, 1, 1] test_net: "other.prototxt"
        test_net_param {{ name: "inline" {LINEAR} }} train_state {{ level: 2 stage: "b" }}
        test_state {{ }} test_state {{ level: 5 }} test_state {{ stage: "c" }}"""
    solver = make_solver(fields, 'name: "main" state { level: 1 stage: "a" } ' + LINEAR)
    found = [(net.graph.name, *list(vars(net.graph.state).values())[:3]) for net in (solver.net, *solver.test_nets)]
    assert found == [
        ("main", "TRAIN", 2, ("a", "b")),
        ("inline", "TEST", 0, ()),
        ("file", "TEST", 5, ()),
        ("main", "TEST", 1, ("a", "c")),
    ]
    flagged = read_settings("solver.prototxt", level=0, stages=["d"])
    assert (flagged.train_net.state.level, flagged.train_net.state.stages) == (0, ("a", "b", "d"))
    assert flagged.test_nets[2].state == solver.test_nets[2].graph.state


def test_old_layers_inline_are_upgraded():
    Path("old.prototxt").write_text(f"""{FIXED} net_param {{
        layers {{ name: "rows" type: HDF5_DATA top: "x" top: "y"
            hdf5_data_param {{ source: "rows.txt" batch_size: 4 }} }}
        layers {{ name: "fit" type: INNER_PRODUCT bottom: "x" top: "fit" inner_product_param {{ num_output: 3 }} }}
        layers {{ name: "loss" type: EUCLIDEAN_LOSS bottom: "fit" bottom: "y" }} }}""")
    solver = open_solver(read_settings("old.prototxt"), samples.PLAIN)
    solver.step()
    assert_close(live_weights(solver.net)[1:], [0.05 * samples.TARGETS[:4].mean(0)])


def test_tests_see_the_current_weights_and_read_on():
    solver = make_solver(f"{FIXED} test_iter: 1 test_interval: 100 test_initialization: false", options=Options())
    solver.test_nets[0].forward()
    for start in (4, 8):
        weights, bias = live_weights(solver.net)
        error = samples.ROWS[start : start + 4] @ weights.T + bias - samples.TARGETS[start : start + 4]
        assert solver.test(0).loss == pytest.approx((error**2).sum() / 8, 1e-5)
        solver.step(2)


def test_a_seed_repeats_a_run():
    def trained(seed):
        solver = make_solver(f"{FIXED} {seed}", samples.RESTLESS)
        solver.step(2)
        return live_weights(solver.net)

    assert_equal(trained("random_seed: 5"), trained("random_seed: 5"))
    assert not np.array_equal(trained("")[0], trained("")[0])


def test_the_weights_field_fine_tunes():
    start = make_solver().net
    save_weights(start, "start.caffemodel")
    assert_equal(live_weights(make_solver(f'{FIXED} weights: "start.caffemodel"').net), live_weights(start))


def test_callbacks_and_the_update_left_in_the_gradients():
    solver, events = make_solver(f"{FIXED} momentum: 0.9"), []
    solver.on_start.append(lambda: events.append("start"))
    solver.on_gradients_ready.append(lambda: events.append("gradients"))
    solver.step()
    before = live_weights(solver.net)
    solver.step()
    assert events == ["start", "gradients"] * 2
    updates = [solver.net.weights.gradient(param).read() for param in solver.net.info.params]
    assert_close(updates, [old - new for old, new in zip(before, live_weights(solver.net), strict=True)])


def test_debug_info_changes_no_number():
    def trained(more):
        solver = make_solver(f"{FIXED} random_seed: 1 display: 1 {more}", samples.RESTLESS)
        solver.step(3)
        return live_weights(solver.net)

    assert_close(trained("debug_info: true"), trained(""))


@pytest.mark.parametrize("options", [samples.PLAIN, Options()], ids=["O0", "optimised"])
@pytest.mark.parametrize("iter_size", [1, 2])
def test_a_loss_that_is_not_finite_names_its_layer_and_spoils_nothing(iter_size, options):
    x = np.abs(samples.ROWS)
    x[9, 2] = -1
    samples.write_rows(x)
    log = 'layer { name: "logarithm" type: "Log" bottom: "x" top: "log" }'
    net = samples.rows() + log + samples.dense("fit", "log", 3) + samples.squared_error("fit")
    solver = make_solver(f"{FIXED} iter_size: {iter_size}", net, options=options)
    solver.step(2 // iter_size)
    before = live_weights(solver.net)
    problem = refusal(solver.step)
    assert f'nan at iteration {2 // iter_size}: it began in layer "logarithm"' in problem.message
    assert_equal(live_weights(solver.net), before)


def test_a_diverging_run_fails_and_keeps_only_good_snapshots(capsys):
    solver = samples.write_solver('base_lr: 1e6 lr_policy: "fixed" max_iter: 50 snapshot: 1')
    assert samples.caffec(f"train -O0 -solver {solver}") == 1
    assert "error[non-finite-loss]" in capsys.readouterr().err
    kept = [array for path in Path().glob("*.caffemodel") for array in samples.stored_weights(path)]
    assert kept
    assert all(np.isfinite(array).all() for array in kept)


def test_weights_that_are_not_finite_are_never_saved():
    solver = make_solver()
    solver.net.weights.data(solver.net.info.params[0]).write(np.inf)
    assert 'layer "fit"' in refusal(solver.snapshot).message
    assert 'weights of layer "fit"' in refusal(solver.step).message
    assert not list(Path().glob("run_*"))


def test_a_net_cut_by_a_host_layer_compiles_and_trains_as_an_uncut_one():
    keep_all = """layer { name: "all" type: "DummyData" top: "all"
            dummy_data_param { shape { dim: 4 } data_filler { value: 1 } } }
        layer { name: "filter" type: "Filter" bottom: "fit" bottom: "all" top: "kept" }"""
    fields = f"{FIXED} momentum: 0.9 random_seed: 1 max_iter: 3"
    uncut = make_solver(fields, samples.rows() + samples.dense("fit", "x", 3) + samples.squared_error("fit"))
    uncut.step(3)
    samples.write_solver(
        fields, samples.rows() + samples.dense("fit", "x", 3) + keep_all + samples.squared_error("kept")
    )
    assert samples.caffec("compile solver.prototxt") == samples.caffec("run solver.plan train") == 0
    assert_close(samples.stored_weights("run_iter_3.caffemodel"), live_weights(uncut.net))
