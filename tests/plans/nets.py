"""Small nets whose programs, between them, hold every native op."""

from caffec.ir import ops
from caffec.layers import Expansion
from caffec.layers import layer as layer_type
from tests.compiler.nets import GAUSSIAN, dense, given, layer

LOSS = "loss_weight: 1"


@layer_type("OpsOfNoStockLayer", bottoms=2, any_size=True)
def ops_of_no_stock_layer(site, x, regions):
    aligned = ops.region_align(x, regions, (2, 2), 2)
    rows = ops.reshape(aligned, (aligned.shape[0], aligned.shape[1], 4))
    kept = ops.nms(rows, ops.batched_matmul(rows, ops.transpose(rows, (0, 2, 1))), 3, 0.5)
    return Expansion(
        aligned + ops.sum(ops.cast(kept, x.dtype)),
        backward=lambda dy: (ops.region_align_grad(dy, regions, x.shape, 2), None),
    )


def convolution(name, bottom, settings, kind="Convolution"):
    return layer(name, kind, bottom, fields=f"convolution_param {{ {settings} {GAUSSIAN} }}")


def pooling(name, bottom, method):
    return layer(name, "Pooling", bottom, fields=f"pooling_param {{ pool: {method} kernel_size: 3 stride: 2 }}")


def python(name, kind, bottoms, fields=""):
    param = f'python_param {{ module: "tests.compiler.user_layers" layer: "{kind}" param_str: "2" }}'
    return layer(name, "Python", bottoms, fields=f"{param} {fields}")


CONVOLUTIONS = (
    given("data", 2, 3, 20, 20)
    + convolution("a", "data", "num_output: 32 kernel_size: 3 pad: 1")
    + layer("relu", "ReLU", "a", "a")
    + convolution("b", "a", "num_output: 32 kernel_size: 3 pad: 1")
    + convolution("c", "b", "num_output: 32 kernel_size: 2 stride: 2 group: 32")
    + convolution("d", "c", "num_output: 6 kernel_size: 3 stride: 2 group: 2")
    + layer("loss", "Reduction", "d", fields=LOSS)
    + convolution("wide", "b", "num_output: 32 kernel_size: 3 group: 16")
    + convolution("point", "wide", "num_output: 16 kernel_size: 1")
    + layer("mixed", "ShuffleChannel", "point", fields="shuffle_channel_param { group: 2 }")
    + convolution("few", "mixed", "num_output: 2 kernel_size: 3")
    + layer("shares", "Softmax", "few", fields=LOSS)
)
IMAGES = (
    given("data", 2, 4, 9, 9)
    + layer("norm", "BatchNorm", "data")
    + layer("scale", "Scale", "norm")
    + layer("lrn", "LRN", "scale")
    + layer("zoom", "Interp", "lrn", fields="interp_param { zoom_factor: 2 }")
    + pooling("max", "zoom", "MAX")
    + pooling("mean", "zoom", "AVE")
    + layer("both", "Concat", "max mean")
    + layer("drop", "Dropout", "both", fields=LOSS)
    + layer("best", "ArgMax", "both", fields="argmax_param { axis: 1 }")
    + layer("leaders", "ArgMax", "both", fields="argmax_param { top_k: 3 }")
)
_SENSITIVE = "psroi_pooling_param { spatial_scale: 1 output_dim: 2 group_size: 2 }"
REGIONS = (
    given("data", 2, 8, 6, 6)
    + given("regions", 3, 5)
    + layer("x", "Scale", "data")
    + layer("max", "ROIPooling", "x regions", fields=f"roi_pooling_param {{ pooled_h: 2 pooled_w: 2 }} {LOSS}")
    + layer("mean", "PSROIPooling", "x regions", fields=f"{_SENSITIVE} {LOSS}")
    + layer("aligned", "OpsOfNoStockLayer", "x regions", fields=LOSS)
)
SEQUENCES = (
    given("data", 3, 2)
    + given("cont", 3, 2)
    + given("label", 3, 2)
    + layer("words", "Embed", "data", fields=f"embed_param {{ input_dim: 90 num_output: 4 {GAUSSIAN} }}")
    + layer("lstm", "LSTM", "words cont", fields=f"recurrent_param {{ num_output: 5 {GAUSSIAN} }}")
    + layer("loss", "SoftmaxWithLoss", "lstm label", fields="softmax_param { axis: 2 }")
)
PRODUCTS = given("data", 1, 512) + dense("wide", "data", 1024) + dense("narrow", "wide", 3, LOSS)
# The Filter ends a program, so the one after it reads a tape.
HOSTS = (
    given("data", 4, 5)
    + given("keep", 4, 1)
    + dense("a", "data", 5)
    + python("gain", "Gain", "a")
    + layer("tanh", "TanH", "gain")
    + layer("some", "Filter", "tanh keep")
    + dense("b", "some", 3)
    + python("more", "Gain", "b")
    + layer("loss", "Reduction", "more", fields=LOSS)
)
# For int8.
BYTES = (
    given("data", 2, 3, 41, 37)
    + convolution("stem", "data", "num_output: 20 kernel_size: 3 pad: 1")
    + layer("stem/relu", "ReLU", "stem", "stem")
    + layer("pool", "Pooling", "stem", fields="pooling_param { kernel_size: 3 stride: 2 }")
    + convolution("a", "pool", "num_output: 7 kernel_size: 1")
    + convolution("b", "pool", "num_output: 13 kernel_size: 3 pad: 1")
    + layer("both", "Concat", "a b")
    + convolution("c", "both", "num_output: 20 kernel_size: 3 pad: 1")
    + layer("sum", "Eltwise", "c pool")
    + layer("sum/relu", "ReLU", "sum", "sum")
    + convolution("depthwise", "sum", "num_output: 20 group: 20 kernel_size: 3 pad: 1")
    + layer("depthwise/relu", "ReLU", "depthwise", "depthwise")
    + convolution("out", "depthwise", "num_output: 9 kernel_size: 1")
)
NETS = {
    "convolutions": CONVOLUTIONS,
    "images": IMAGES,
    "regions": REGIONS,
    "sequences": SEQUENCES,
    "products": PRODUCTS,
    "hosts": HOSTS,
}
