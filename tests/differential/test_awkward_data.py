"""Exact zeros, constant images, huge values, NaN and infinity reach the outputs that they reach in real Caffe.

Where Caffe's result is an accident, a comment says why the case is left out, and docs/migration.md has a row.
"""

import zlib
from dataclasses import dataclass, field

import numpy as np
import pytest

import caffe
from tests.reference.closeness import TOLERANCE
from tests.reference.experiments import Experiment, run_in_caffe

# Ordinary results are far below this, and what a huge value touches is far above.
SPOILT = 1e10
ODD_VALUES = {"huge": 1e30, "no data": -3.4e38, "nan": np.nan, "inf": np.inf, "-inf": -np.inf}
KINDS = ["zeros", "constant", *ODD_VALUES]


def layer(kind, settings="", bottoms="x", top="y"):
    ends = " ".join(f'bottom: "{name}"' for name in bottoms.split())
    return f'layer {{ name: "{top}" type: "{kind}" {ends} top: "{top}" {settings} }}\n'


def conv(settings, kind="Convolution", **ends):
    return layer(kind, f"convolution_param {{ {settings} }}", **ends)


def pool(settings, **ends):
    return layer("Pooling", f"pooling_param {{ {settings} }}", **ends)


def dense(outputs, **ends):
    return layer("InnerProduct", f"inner_product_param {{ num_output: {outputs} }}", **ends)


@dataclass
class Subject:
    """Layers from the inputs "x" and perhaps "z" or "label", to "y"."""

    layers: str
    shape: tuple = (4, 6, 7)
    phase: str = "TRAIN"
    kinds: list = field(default_factory=lambda: KINDS)
    backward: bool = True

    def text(self, batch):
        shapes = {"x": (batch, *self.shape), "z": (batch, *self.shape), "label": (batch, *self.shape[1:])}
        inputs = [
            f'input: "{name}" input_shape {{ dim: {list(shape)} }}\n'
            for name, shape in shapes.items()
            if f'bottom: "{name}"' in self.layers
        ]
        return "force_backward: true\n" + "".join(inputs) + self.layers


def without(*kinds):
    return [kind for kind in KINDS if kind not in kinds]


NORMALISED = layer("BatchNorm", bottoms="a", top="b") + layer("Scale", "scale_param { bias_term: true }", "b")
SUBJECTS = {
    "convolution": Subject(conv("num_output: 16 kernel_size: 3 pad: 1"), (16, 12, 12)),
    "strided convolution": Subject(conv("num_output: 6 kernel_size: 3 stride: 2 group: 2")),
    "dilated convolution": Subject(conv("num_output: 5 kernel_size: 3 dilation: 2 pad: 1")),
    "depthwise convolution": Subject(conv("num_output: 4 group: 4 kernel_size: 3 pad: 1")),
    "deconvolution": Subject(conv("num_output: 5 kernel_size: 4 stride: 2 pad: 1", "Deconvolution"), phase="TEST"),
    "depthwise deconvolution": Subject(conv("num_output: 4 group: 4 kernel_size: 3 pad: 1", "Deconvolution")),
    "inner product": Subject(dense(5)),
    "large inner product": Subject(dense(512), (1024,), "TEST", ["nan", "inf"], backward=False),
    "folded after convolution": Subject(conv("num_output: 5 kernel_size: 1", top="a") + NORMALISED, phase="TEST"),
    "folded on the input": Subject(layer("Bias", top="a") + NORMALISED, phase="TEST"),
    "batch norm": Subject(layer("BatchNorm")),
    "mvn": Subject(layer("MVN")),
    # Caffe's running sum carries a NaN on to every later channel. With two channels, each is in the other's window.
    "lrn": Subject(layer("LRN", "lrn_param { local_size: 3 }"), (2, 6, 7)),
    # Going back, Caffe doubles x before it multiplies by 0, and that overflows.
    "lrn within a channel": Subject(
        layer("LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"), kinds=without("no data")
    ),
    "max pooling": Subject(pool("kernel_size: 3 stride: 2")),
    "global max pooling": Subject(pool("global_pooling: true")),
    "average pooling": Subject(pool("pool: AVE kernel_size: 3 stride: 2 pad: 1")),
    "global average pooling": Subject(pool("pool: AVE global_pooling: true")),
    # Caffe multiplies -inf by its slope of 0.
    "relu": Subject(layer("ReLU"), kinds=without("-inf")),
    "leaky relu": Subject(layer("ReLU", "relu_param { negative_slope: 0.1 }")),
    **{
        kind.lower(): Subject(layer(kind))
        for kind in ["PReLU", "ELU", "Sigmoid", "TanH", "BNLL", "AbsVal", "Exp", "Log", "Softmax"]
    },
    "power": Subject(layer("Power", "power_param { power: 2 scale: 0.5 shift: 1 }")),
    **{
        f"eltwise {each.lower()}": Subject(layer("Eltwise", f"eltwise_param {{ operation: {each} }}", "x z"))
        for each in ["SUM", "PROD", "MAX"]
    },
    "softmax loss": Subject(layer("SoftmaxWithLoss", "propagate_down: true propagate_down: false", "x label")),
    "euclidean loss": Subject(layer("EuclideanLoss", bottoms="x z")),
    "hinge loss": Subject(layer("HingeLoss", "propagate_down: true propagate_down: false", "x label"), (4,)),
    "cross entropy loss": Subject(
        layer("SigmoidCrossEntropyLoss", "propagate_down: true propagate_down: false", "x z")
    ),
}

# No max pooling: for a window that is all NaN, Caffe's backward pass writes before the start of the plane.
LINKS = [
    lambda **ends: conv("num_output: 4 kernel_size: 3 pad: 1", **ends),
    lambda **ends: conv("num_output: 4 kernel_size: 1", **ends),
    lambda **ends: conv("num_output: 4 group: 4 kernel_size: 3 pad: 1", **ends),
    lambda **ends: conv("num_output: 4 kernel_size: 2", "Deconvolution", **ends),
    lambda **ends: pool("pool: AVE kernel_size: 2", **ends),
    lambda **ends: layer("Scale", "scale_param { bias_term: true }", **ends),
    lambda **ends: layer("ReLU", **ends),
    lambda **ends: layer("PReLU", **ends),
    lambda **ends: layer("TanH", **ends),
]


def random_chain(seed):
    random, names = np.random.default_rng(seed), ["x", "a", "b", "c", "y"]
    links = [LINKS[index] for index in random.integers(len(LINKS), size=4)]
    layers = "".join(link(bottoms=bottom, top=top) for link, bottom, top in zip(links, names, names[1:], strict=False))
    return Subject(layers, phase=["TRAIN", "TEST"][seed % 2], kinds=["zeros", "nan"])


SUBJECTS |= {f"random net {seed}": random_chain(seed) for seed in range(4)}
KINDS_BY_BATCH = {1: ["nan", "inf", "constant", "no data"], 3: ["nan", "-inf", "zeros", "huge"]}


def spoilt(array, kind, random):
    array = array.copy()
    if kind == "zeros":
        array[random.random(array.shape) < 0.7] = 0
    elif kind == "constant":
        array[...] = 2.5
    else:
        array.flat[random.integers(array.size)] = ODD_VALUES[kind]
    return array


def params_of(net):
    return {f"{name}/{index}": blob for name, blobs in net.params.items() for index, blob in enumerate(blobs)}


def draw_experiments(subject, batch, net):
    """By what is awkward in each: an input, a param or the top's gradient."""
    text = subject.text(batch)
    random = np.random.default_rng(zlib.crc32(text.encode()))

    def normal(blob):
        return random.standard_normal(blob.data.shape).astype(np.float32)

    given = {
        "inputs": {key: normal(net.blobs[key]) for key in net.inputs},
        "params": {key: normal(blob) / np.float32(np.sqrt(blob.data[0].size)) for key, blob in params_of(net).items()},
        "diffs": {"y": normal(net.blobs["y"])} if net.blobs["y"].data.ndim and subject.backward else {},
    }
    fixed = {"label"}
    if "label" in given["inputs"]:
        given["inputs"]["label"] = np.floor(abs(given["inputs"]["label"])) % 4
    for layer_name, each in zip(net._layer_names, net.layers, strict=True):
        if each.type == "BatchNorm":
            given["params"][f"{layer_name}/1"] = abs(given["params"][f"{layer_name}/1"]) + 1
            given["params"][f"{layer_name}/2"] = np.ones(1, np.float32)
            fixed |= {f"{layer_name}/1", f"{layer_name}/2"}
    # At batch 1 an awkward weight multiplies only zeros, and must show all the same.
    blank = given | {"inputs": {key: array * (batch > 1) for key, array in given["inputs"].items()}}
    experiments = {}
    for group, arrays in given.items():
        for key in [key for key in arrays if key not in fixed]:
            for kind in [kind for kind in subject.kinds if kind in KINDS_BY_BATCH[batch]]:
                awkward = (blank if group == "params" else given) | {
                    group: arrays | {key: spoilt(arrays[key], kind, random)}
                }
                experiments[f"{kind} in {group} {key}"] = Experiment(
                    text, subject.phase, **awkward, backward=subject.backward
                )
    return experiments


def run_here(net, experiment):
    for key, blob in params_of(net).items():
        blob.data[...], blob.diff[...] = experiment.params[key], 0
    results = {"blobs y": net.forward(**experiment.inputs)["y"].copy()}
    if experiment.backward:
        net.backward(**experiment.diffs)
        results |= {f"diffs {key}": net.blobs[key].diff for key in net.inputs if key != "label"}
        results |= {f"gradients {key}": blob.diff for key, blob in params_of(net).items()}
    return results


def difference(actual, expected):
    """What is wrong with `actual`, or None."""
    ordinary = abs(expected) < SPOILT
    if (wrong := ordinary != (abs(actual) < SPOILT)).any():
        return f"{wrong.sum()} are {actual[wrong][:3]} for {expected[wrong][:3]}"
    scale = max(1, abs(expected[ordinary]).max(initial=0))
    if (wrong := abs(np.where(ordinary, actual, 0) - np.where(ordinary, expected, 0)) > TOLERANCE * scale).any():
        return f"{wrong.sum()} are {actual[wrong][:3]} for {expected[wrong][:3]}"
    return None


@pytest.fixture(scope="module")
def trials(real_caffe, tmp_path_factory):
    """For each subject and batch size: our net, and its experiments with what Caffe made of them."""
    path, nets, experiments = tmp_path_factory.mktemp("awkward") / "net.prototxt", {}, {}
    for name, subject in SUBJECTS.items():
        for batch in KINDS_BY_BATCH:
            path.write_text(subject.text(batch))
            net = nets[name, batch] = caffe.Net(str(path), getattr(caffe, subject.phase))
            experiments[name, batch] = draw_experiments(subject, batch, net)
    outcomes = iter(
        run_in_caffe(real_caffe, [each for group in experiments.values() for each in group.values()], may_abort=False)
    )
    return {key: (nets[key], [(*item, next(outcomes)) for item in group.items()]) for key, group in experiments.items()}


@pytest.mark.parametrize("name", SUBJECTS)
def test_real_caffe_agrees(name, trials):
    problems = []
    for batch in KINDS_BY_BATCH:
        net, runs = trials[name, batch]
        for what, experiment, outcome in runs:
            assert outcome.failure is None, outcome.failure
            for result, actual in run_here(net, experiment).items():
                group, key = result.split()
                if problem := difference(actual, getattr(outcome, group)[key]):
                    problems.append(f"{what}, batch {batch}: in {result}, {problem}")
    assert not problems, "\n".join(problems)
