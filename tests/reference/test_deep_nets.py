"""ResNet-50 and GoogLeNet, whole and layer by layer, against real Caffe. `pytest -s` shows the worst errors.

Whole-net float32 gradients of nets this deep differ by 1e-2 between two runs of Caffe with different BLAS settings,
so those are checked in float64, against a finite difference.
"""

import math

import numpy as np
import pytest

from caffec import proto
from caffec.api.nets import open_net
from caffec.grammar import parse_file
from caffec.ir.net import NetState
from caffec.ir.options import Options
from caffec.proto import Document, to_text
from tests.reference.closeness import TOLERANCE, relative_error
from tests.reference.experiments import Experiment, run_in_caffe

FILES = {
    "resnet50": "KaimingHe__deep-residual-networks/ResNet-50-deploy.prototxt",
    "googlenet": "BVLC__caffe/bvlc_googlenet/train_val.prototxt",
}
SCORES = {"resnet50": "fc1000", "googlenet": "loss3/classifier"}
# GoogLeNet has no statistics, so with dropout off its phases differ only by the Accuracy layers.
SETUPS = [("resnet50", "TEST"), ("resnet50", "TRAIN"), ("googlenet", "TRAIN")]


def prepared(corpus, name, batch):
    """The published net with Input data, a loss, no dropout, and statistics that follow the phase."""
    published = parse_file(corpus / FILES[name], "NetParameter").message
    net = proto.new("NetParameter")
    shapes = [{"dim": [batch, 3, 224, 224]}, {"dim": [batch]}]
    net.layer.add(name="input", type="Input", top=["data", "label"], input_param={"shape": shapes})
    net.layer.extend(layer for layer in published.layer if layer.type != "Data")
    for layer in net.layer:
        if layer.type == "Dropout":
            layer.dropout_param.dropout_ratio = 0
        if layer.type == "BatchNorm":
            layer.batch_norm_param.ClearField("use_global_stats")
    if not any(layer.type == "SoftmaxWithLoss" for layer in net.layer):
        net.layer.add(name="loss", type="SoftmaxWithLoss", bottom=[SCORES[name], "label"], top=["loss"])
    return net


def name_every_top(net):
    """With nothing in place, what each layer saw and gave is still there after the run."""
    latest = {}
    for layer in net.layer:
        written = list(layer.bottom)
        layer.bottom[:] = [latest.get(name, name) for name in written]
        if layer.top[0] in written:
            latest[layer.top[0]] = f"after_{layer.name}"
            layer.top[0] = latest[layer.top[0]]


def draw(param, random):
    """Numbers that keep activations near 1 all the way down."""
    if len(param.shape) > 1:
        return random.standard_normal(param.shape, np.float32) * math.sqrt(1.5 / math.prod(param.shape[1:]))
    role = (param.owner.type, param.key[-1])
    if role in [("Scale", "0"), ("BatchNorm", "1"), ("BatchNorm", "2")]:
        return random.uniform(0.6, 1, param.shape).astype(np.float32)
    return random.normal(0, 0.1, param.shape).astype(np.float32)


def start(message, phase, dtype="float32"):
    """The net, its params and its inputs."""
    net, random = open_net(Document(message), NetState(phase), Options(dtype=dtype), seed=1), np.random.default_rng(0)
    params = {param.key: draw(param, random) for param in net.info.params}
    for param in net.info.params:
        net.weights.assign(param, params[param.key])
    shapes = net.info.blob_shapes
    data, label = random.standard_normal(shapes["data"], np.float32), random.integers(0, 1000, shapes["label"])
    return net, params, {"data": data, "label": label}


def in_caffe(real_caffe, experiment):
    [outcome] = run_in_caffe(real_caffe, [experiment])
    assert outcome.failure is None, outcome.failure
    return outcome


def require_small(errors, title):
    worst = sorted(errors.items(), key=lambda item: -item[1])[:3]
    print(f"\n{title}, worst of {len(errors)}:", ", ".join(f"{name} {error:.1e}" for name, error in worst))
    assert {name: error for name, error in errors.items() if error > TOLERANCE} == {}


@pytest.mark.parametrize(("name", "phase"), [*SETUPS, ("googlenet", "TEST")])
def test_outputs_and_loss(real_caffe, corpus, name, phase):
    message = prepared(corpus, name, batch=2)
    net, params, inputs = start(message, phase)
    observed = [*net.graph.outputs, SCORES[name]]
    caffe = in_caffe(real_caffe, Experiment(to_text(message), phase, inputs, params, observe=observed, backward=False))
    assert 0.1 < caffe.blobs[SCORES[name]].std() < 10, "the scores are too flat or too sharp to tell anything"

    blobs, loss, *_ = net.forward(inputs, observe=observed)
    errors = {blob: relative_error(blobs[blob], caffe.blobs[blob]) for blob in observed}
    for param in net.info.params:
        if not param.learnable:
            errors[param.key] = relative_error(net.weights.data(param).read(), caffe.params[param.key])
    require_small(errors | {"total loss": relative_error(loss, caffe.loss)}, f"{name} {phase} outputs")


@pytest.mark.parametrize(("name", "phase"), SETUPS)
def test_each_layer_on_caffes_numbers(real_caffe, corpus, name, phase):
    message = prepared(corpus, name, batch=1)
    message.force_backward = True
    name_every_top(message)
    net, params, inputs = start(message, phase)
    caffe = in_caffe(
        real_caffe, Experiment(to_text(message), phase, inputs, params, observe=list(net.info.blob_shapes))
    )

    errors = {}
    for index, layer in enumerate(net.graph.layers):
        # Only BatchNorm does anything else in TEST than it does in TRAIN.
        if layer.bottoms and (phase == "TRAIN" or layer.type == "BatchNorm"):
            errors |= layer_errors(net, index, caffe)
    require_small(errors, f"{name} {phase} layers")


def layer_errors(net, index, caffe):
    layer, alone = net.graph.layers[index], range(index, index + 1)
    tops = net.forward({name: caffe.blobs[name] for name in layer.bottoms}, alone, layer.tops, record=True).blobs
    seeds = {top: caffe.diffs[top] for top, weight in zip(layer.tops, layer.loss_weights, strict=True) if not weight}
    wanted = [name for name in layer.bottoms if not name.startswith("label")]
    diffs = net.backward(seeds, alone, wanted)

    errors = {f"top {name}": relative_error(tops[name], caffe.blobs[name]) for name in layer.tops}
    errors |= {f"diff {name}": relative_error(diffs[name], caffe.diffs[name]) for name in wanted}
    for param in (use.param for use in net.info.uses[index] if use.param.learnable):
        ours, theirs = net.weights.gradient(param).read(), caffe.gradients[param.key]
        errors[f"gradient {param.key}"] = relative_error(ours, theirs)
        if len(param.shape) == 1 and layer.type == "Convolution" and net.graph.layers[index + 1].type == "BatchNorm":
            # Batch statistics cancel this bias: its gradient is a sum that is 0 but for rounding, in Caffe too.
            largest_term = np.abs(seeds[layer.tops[0]]).max()
            errors[f"gradient {param.key}"] = np.abs(ours - theirs).max() / largest_term
    return errors


@pytest.mark.parametrize("name", FILES)
def test_whole_gradient_against_a_finite_difference(corpus, name):
    net, params, inputs = start(prepared(corpus, name, batch=1), "TRAIN", "float64")
    learnable = [param for param in net.info.params if param.learnable]
    random = np.random.default_rng(1)
    direction = {param: draw(param, random) for param in learnable}
    net.accumulate_gradients(inputs)
    slope = sum(np.sum(net.weights.gradient(param).read() * direction[param]) for param in learnable)

    def loss_at(step):
        for param in learnable:
            net.weights.assign(param, params[param.key] + step * np.float64(direction[param]))
        return net.forward(inputs).loss

    # So short a step that, of millions of ReLUs, hardly one crosses its kink.
    step = 1e-9
    require_small({"slope": relative_error(slope, (loss_at(step) - loss_at(-step)) / (2 * step))}, f"{name} float64")
