"""Nets with Filter or a Python layer in the middle."""

import numpy as np
import pytest

from caffec.diagnostics import Diagnostic
from caffec.layers.blob import Blob
from tests.compiler.nets import assert_close, build, conv, dense, given, gradients, layer, normal, train

INPUTS = given("data", 4, 5) + given("target", 4, 3)
FEED = {"data": normal(4, 5), "target": normal(4, 3, seed=1)}


def python(name, cls, bottoms="", tops=None, fields="", module="tests.compiler.user_layers"):
    param = f'python_param {{ module: "{module}" layer: "{cls}" param_str: "1" }}'
    return layer(name, "Python", bottoms, tops, f"{param} {fields}")


def around(middle, loss):
    return INPUTS + dense("first", "data", 6) + middle + dense("last", "first") + loss


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_python_layers_train_like_the_built_in_ones(dtype):
    weight = "loss_weight: 0.5"
    ours = around(
        python("gain", "Gain", "first", "first"), python("loss", "SquaredError", "last target", fields=weight)
    )
    built_in = around(
        layer("gain", "Scale", "first", "first"), layer("loss", "EuclideanLoss", "last target", None, weight)
    )
    nets = [build(text, "TRAIN", dtype=dtype) for text in (ours, built_in)]
    losses, expected = (train(net, FEED, 10) for net in nets)
    assert losses == pytest.approx(expected, rel=1e-4)
    assert losses[-1] < losses[0] * 0.7
    assert_close(*map(gradients, nets))


def test_a_python_layer_sees_pycaffes_attributes():
    net = build(INPUTS + python("loss", "SquaredError", "target target"), "TRAIN")
    instance = net.hosts.layers[len(net.graph.layers) - 1].instance
    assert (instance.name, instance.param_str, instance.param_str_) == ("loss", "1", "1")
    assert (instance.phase, str(instance.phase)) == (0, "TRAIN")


def test_a_python_layer_may_resize_its_tops_and_edit_its_blobs_in_forward():
    net = build(python("rows", "Growing") + layer("total", "Reduction", "rows"))
    assert [float(net.forward().blobs["total"]) for _ in range(3)] == [2, 4, 6]
    assert net.weights.data(net.info.params[0]).read() == 3


def test_a_users_exception_comes_through_with_the_layers_name():
    with pytest.raises(KeyError, match="the user's own") as caught:
        build(python("rows", "Failing")).forward()
    assert caught.value.__notes__ == ['raised in forward of the Python layer "rows"']


@pytest.mark.parametrize(
    ("text", "code", "advice"),
    [
        (python("p", "Gain", module="no_such_package.layers"), "missing-module", "PYTHONPATH"),
        (python("p", "Gain", module=""), "missing-field", "module"),
        (python("p", "Gian"), "missing-class", 'did you mean "Gain"'),
        (python("p", "Unfinished"), "missing-method", "no method setup"),
    ],
)
def test_a_python_layer_that_cannot_be_made(text, code, advice):
    with pytest.raises(Diagnostic, match=advice) as caught:
        build(text)
    assert caught.value.code == code


def test_a_failing_import_inside_the_users_module_is_not_blamed_on_the_net(tmp_path, monkeypatch):
    (tmp_path / "needy_layer.py").write_text("import absent_dependency\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        build(python("p", "Layer", module="needy_layer"))


def test_blobs_behave_as_in_pycaffe():
    blob = Blob()
    blob.reshape(2, np.int64(3))
    view = blob.data
    assert (blob.num, blob.channels, blob.height, blob.width, blob.count) == (2, 3, 1, 1, 6)
    blob.reshape(4)
    blob.data[...] = 7
    assert view.tolist() == [[7, 7, 7], [7, 0, 0]]
    assert blob.diff.tolist() == [0] * 4
    with pytest.raises(AttributeError):
        blob.data = view
    with pytest.raises(Diagnostic, match="cannot have the shape"):
        blob.reshape(-1)


def filtered_net(optimize=True):
    text = (
        given("data", 4, 2, 4, 4)
        + given("label", 4)
        + given("keep", 4, 1)
        + conv("first", "data")
        + layer("filter", "Filter", "first label keep", "kept kept_label")
        + conv("second", "kept")
        + layer("norm", "BatchNorm", "second", "second")
        + layer("relu", "ReLU", "second", "second")
        + layer("pool", "Pooling", "second", fields="pooling_param { kernel_size: 2 stride: 2 }")
        + layer("rows", "Reshape", "pool", fields="reshape_param { shape { dim: [0, -1] } }")
        + layer("drop", "Dropout", "rows", "rows", "dropout_param { dropout_ratio: 0 }")
        + dense("scores", "rows")
        + layer("loss", "SoftmaxWithLoss", "scores kept_label")
        + layer("hinge", "HingeLoss", "scores kept_label")
        + layer("accuracy", "Accuracy", "scores kept_label")
    )
    return build(text, "TRAIN", optimize=optimize)


BATCH = {"data": normal(4, 2, 4, 4), "label": np.array([0, 2, 1, 1])}


def test_a_filtered_batch_trains_like_the_items_that_it_keeps():
    net, plain = filtered_net(), filtered_net(optimize=False)
    losses = train(net, BATCH | {"keep": [[1], [0], [-2], [0]]}, 5, 0.02)
    kept = {name: array[::2] for name, array in BATCH.items()} | {"keep": [[1], [1]]}
    assert losses == pytest.approx(train(plain, kept, 5, 0.02), rel=1e-4)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("optimize", [False, True])
def test_an_empty_batch_has_no_loss_and_no_gradient_and_training_goes_on(optimize):
    net, undisturbed = filtered_net(optimize), filtered_net(optimize)
    everything = BATCH | {"keep": np.ones((4, 1))}
    assert train(net, everything, 1) == train(undisturbed, everything, 1)
    assert train(net, BATCH | {"keep": np.zeros((4, 1))}, 1) == [0]
    assert not any(gradient.any() for gradient in gradients(net).values())
    assert train(net, everything, 2) == train(undisturbed, everything, 2)
    assert all(np.isfinite(net.weights.data(param).read()).all() for param in net.info.params)
