"""The engines that people take ONNX files to, beside ONNX Runtime."""

import numpy as np

# The operators that onnx-tensorrt's docs/operators.md lists as supported in TensorRT 10, of those that an export
# might use. Look a new one up there before adding it.
_ON_FLOATS = (
    "AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Cos CumSum Elu Erf Exp Floor Gemm GlobalAveragePool "
    "GlobalMaxPool LeakyRelu Log LRN LSTM MatMul MaxPool NonMaxSuppression NonZero PRelu Reciprocal Resize RNN "
    "RoiAlign Round Sigmoid Sin Softmax Softplus Sqrt Tanh"
)
_ON_NUMBERS = (
    "Abs Add ArgMax Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Pad Pow Range ReduceMax "
    "ReduceMean ReduceMin ReduceSum Relu ScatterElements Sign Sub TopK"
)
_ON_ANY = (
    "Cast Concat ConstantOfShape Expand Flatten Gather GatherElements Identity Reshape Shape Size Slice Split Squeeze "
    "Tile Transpose Unsqueeze Where"
)
_FLOAT, _INT64, _BOOL = 1, 7, 9
# The types that each takes as its first input.
_TENSORRT_TYPES = (
    dict.fromkeys(_ON_FLOATS.split(), (_FLOAT,))
    | dict.fromkeys(_ON_NUMBERS.split(), (_FLOAT, _INT64))
    | dict.fromkeys(_ON_ANY.split(), (_FLOAT, _INT64, _BOOL))
    | dict.fromkeys(["And", "Not", "Or"], (_BOOL,))
)


def beyond_tensorrt(model):
    """How the model breaks the limits in TensorRT's list of operators."""
    import onnx

    graph = onnx.shape_inference.infer_shapes(model).graph
    constants = {each.name: each for each in graph.initializer}
    types = {each.name: each.type.tensor_type.elem_type for each in (*graph.input, *graph.value_info, *graph.output)}
    types |= {name: each.data_type for name, each in constants.items()}
    broken = [] if 9 <= model.opset_import[0].version <= 24 else ["the opset is not from 9 to 24"]
    for node in graph.node:
        kind, attributes = node.op_type, {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        limits = {"is supported for this type": types[node.input[0]] in _TENSORRT_TYPES.get(kind, ())}
        if kind in ("MaxPool", "AveragePool"):
            limits["is 2-D or 3-D"] = len(attributes["kernel_shape"]) in (2, 3)
            limits["gives no indices"] = len(node.output) == 1
            limits["is not dilated"] = set(attributes.get("dilations", [1])) == {1}
        if kind in ("ReduceSum", "CumSum", "Squeeze", "Unsqueeze"):
            limits["has constant axes"] = set(node.input[1:]) <= constants.keys()
        if kind == "TopK":
            k = constants.get(node.input[1])
            limits["has a k below 3840"] = k is not None and onnx.numpy_helper.to_array(k).item() < 3840
            limits["is sorted"] = attributes.get("sorted", 1) == 1
        broken += [f"{node.name}: not true that it {limit}" for limit, kept in limits.items() if not kept]
    return broken


class OpenCVSession:
    """OpenCV 4 on one model, which it reads at the first run. Like `check.Session`."""

    def __init__(self, cv2, model):
        self._cv2, self._model, self._net = cv2, model, None

    def run(self, feed):
        cv2, outputs = self._cv2, self._model.graph.output
        if self._net is None:
            self._net = cv2.dnn.readNetFromONNX(np.frombuffer(self._model.SerializeToString(), np.uint8))
        for name, array in feed.items():
            # A plain array of three axes would be taken for an image with channels.
            self._net.setInput(cv2.Mat(np.ascontiguousarray(array), wrap_channels=False), name)
        results = {}
        for output, array in zip(outputs, self._net.forward([each.name for each in outputs]), strict=True):
            # It has no arrays of fewer than two axes.
            rank = len(output.type.tensor_type.shape.dim)
            results[output.name] = np.array(array if rank > 1 else array.reshape([-1] * rank))
        return results
