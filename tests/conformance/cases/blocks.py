"""The small nets that real ones are built of, where folding, fusion and layouts meet."""

from tests.conformance import Case, SameAs, labels, normal
from tests.conformance.cases import wiring


def layer(kind, bottoms, top, settings="", name=None):
    return wiring.layer(kind, bottoms, top, settings, name or f"{kind}_{top}")


def conv(bottom, top, outputs, kernel, settings=""):
    block = f"convolution_param {{ num_output: {outputs} kernel_size: {kernel} pad: {kernel // 2} {settings} }}"
    return layer("Convolution", bottom, top, block)


def conv_norm(bottom, top, outputs, kernel):
    # Batch statistics cancel a convolution's bias, whose gradient would be only rounding.
    return (
        conv(bottom, top, outputs, kernel, "bias_term: false")
        + layer("BatchNorm", top, top)
        + layer("Scale", top, top, "scale_param { bias_term: true }")
    )


def chain(*kinds, in_place):
    tops = ["y"] * len(kinds) if in_place else [f"y{index}" for index in range(len(kinds))]
    links = zip(kinds, ["x", *tops], tops, strict=False)
    return "".join(layer(kind, bottom, top, name=kind) for kind, bottom, top in links)


RESIDUAL = (
    conv_norm("x", "a", 5, 1)
    + layer("ReLU", "a", "a")
    + conv_norm("a", "b", 17, 3)
    + layer("Eltwise", "x b", "y")
    + layer("ReLU", "y", "y")
)

INCEPTION = (
    conv("x", "a", 17, 1)
    + layer("ReLU", "a", "a")
    + conv("x", "b", 3, 3)
    + layer("Pooling", "x", "c", "pooling_param { kernel_size: 3 pad: 1 }")
    + layer("Concat", "a b c", "joined")
    + layer("LRN", "joined", "y")
)

CLASSIFIER = (
    conv("x", "a", 6, 3)
    + layer("Pooling", "a", "b", "pooling_param { kernel_size: 2 stride: 2 }")
    + layer("InnerProduct", "b", "c", "inner_product_param { num_output: 4 }")
    + layer("SoftmaxWithLoss", "c label", "loss")
)

SQUEEZE_AND_EXCITE = (
    conv("x", "a", 18, 1)
    + layer("Pooling", "a", "b", "pooling_param { pool: AVE global_pooling: true }")
    + layer("InnerProduct", "b", "c", "inner_product_param { num_output: 18 }")
    + layer("Scale", "a c", "y", "scale_param { axis: 0 }")
)

CASES = {
    "block": [
        Case("residual", RESIDUAL, {"x": normal(2, 17, 4, 5)}, passes=2),
        Case("residual_folded", RESIDUAL, {"x": normal(2, 17, 4, 5)}, phase="TEST"),
        Case("inception", INCEPTION, {"x": normal(2, 4, 5, 4)}),
        Case("squeeze_and_excite", SQUEEZE_AND_EXCITE, {"x": normal(2, 3, 3, 5)}),
        Case(
            "classifier",
            CLASSIFIER,
            {"x": normal(3, 1, 5, 6, scale=0.1), "label": labels(3, classes=4)},
            params=[normal(), normal(), normal(scale=0.1)],
            force_backward=False,
        ),
    ],
    "in_place": [
        Case(
            "_then_".join(kinds).lower(),
            chain(*kinds, in_place=True),
            {"x": normal(2, 6, 3, 3)},
            expected=SameAs("Caffe takes the gradient from overwritten data", chain(*kinds, in_place=False)),
        )
        for kinds in [("ReLU", "BatchNorm"), ("ReLU", "Scale"), ("LRN", "Scale"), ("Softmax", "Bias")]
    ],
}
