"""Small ONNX models, and their imports held to ONNX Runtime and to real Caffe."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from caffec.compiler.rewrites.spelling import Vocabulary
from caffec.export.caffe_files import CaffeFiles
from caffec.importers.onnx import convert, read_model
from caffec.ir.options import Options
from tests.reference.closeness import assert_close
from tests.reference.experiments import Experiment, run_in_caffe


def weights(*shape):
    return np.random.default_rng(shape).normal(0, 0.4, shape).astype(np.float32)


def model(nodes, shape=(2, 4, 7, 8), opset=19, outputs="y", **constants):
    """From nodes in ONNX's own text, which read `x`. A list is of integers, and a number a float."""
    result = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> net () => () {{ {nodes} }}')
    result.graph.input.append(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
    result.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs.split()))
    for name, value in constants.items():
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64 if type(value) is list else "f4")
        result.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return result


def run_onnx(source, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(source.SerializeToString(), options)
    return dict(zip([each.name for each in source.graph.output], session.run(None, feed), strict=True))


def imported(source, layers="bvlc"):
    onnx.save(source, "model.onnx")
    return CaffeFiles("net", convert(read_model("model.onnx", {}), Vocabulary.of(layers.split(","))))


def layer_types(files):
    return " ".join(layer.message.type for layer in files.layers if layer.message.type != "Input")


def run_files(files, feed):
    with files.opened(Options(optimize=False)) as net:
        return net.forward({name: np.float32(x) for name, x in feed.items()}).blobs


def sample(source):
    shape = [dim.dim_value for dim in source.graph.input[0].type.tensor_type.shape.dim]
    return {"x": np.random.default_rng(0).normal(0, 4, shape).astype(np.float32)}


def assert_same(results, expected, context):
    assert results.keys() == expected.keys(), context
    assert_close(results, {name: np.float64(x) for name, x in expected.items()}, context)


class Trial(NamedTuple):
    files: CaffeFiles
    feed: dict
    expected: dict


def assert_right_in_caffe(real_caffe, trials):
    """`trials` is by name."""

    def experiment(trial):
        layers = trial.files.layers
        params = {f"{each.message.name}/{n}": x for each in layers for n, x in enumerate(each.arrays)}
        return Experiment(trial.files.prototxt(), "TEST", trial.feed, params, backward=False)

    outcomes = run_in_caffe(real_caffe, [*map(experiment, trials.values())], may_abort=False)
    for (name, trial), outcome in zip(trials.items(), outcomes, strict=True):
        assert_same(outcome.blobs, trial.expected, name)


def written():
    return sorted(path.name for path in Path().glob("net.*"))
