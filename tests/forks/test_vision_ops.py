"""Resizing, regions, NMS and the batched product: on every engine, between guards, and through ONNX."""

import dataclasses
import json
import random

import numpy as np
import pytest

from caffec.backends.cpu.native.host import supported
from caffec.diagnostics import Diagnostic, InternalError
from caffec.export.onnx import export_onnx
from caffec.export.onnx.check import Session
from caffec.ir import ops, vision
from caffec.layers import Expansion, layer
from tests.compiler import nets
from tests.conformance import fork_formulas as formulas
from tests.cuda.conftest import host_gpu, kernels_compile  # noqa: F401 (fixtures)
from tests.export.engines import OpenCVSession, beyond_tensorrt
from tests.native import guarded  # noqa: F401 (registers the backend)
from tests.reference.closeness import assert_close

REFERENCE = {"optimize": False}
ENGINES = {
    "reference": REFERENCE,
    **{name: {"backend": "guarded", "instruction_set": name, "threads": 3} for name in supported()},
    "float64": {"backend": "guarded", "dtype": "float64"},
    "cuda": {"backend": "cuda"},
}


@pytest.fixture(params=ENGINES)
def engine(request):
    if request.param == "cuda":
        request.getfixturevalue("host_gpu")
    return ENGINES[request.param]


def settings_of(site):
    return json.loads(site.message.python_param.param_str)


def require_one_batch(site, a, b):
    if a.shape[0] != b.shape[0]:
        raise site.error("shape-mismatch", "needs bottoms of one batch size")


@layer("AlignsRegions", bottoms=2, blocks=("python_param",), any_size=True)
def aligns_regions(site, x, regions):
    *size, samples = settings_of(site)
    y = ops.region_align(x, regions, tuple(size), samples)
    return Expansion(y, lambda dy: ops.region_align_grad(dy, regions, x.shape, samples))


@layer("SuppressesBoxes", bottoms=2, blocks=("python_param",), any_size=True)
def suppresses_boxes(site, boxes, scores):
    require_one_batch(site, boxes, scores)
    return Expansion(ops.cast(ops.nms(boxes, scores, **settings_of(site)), boxes.dtype))


@layer("MultipliesStacks", bottoms=2, any_size=True)
def multiplies_stacks(site, a, b):
    require_one_batch(site, a, b)
    a_transposed, b_transposed = (ops.transpose(each, (0, 2, 1)) for each in (a, b))
    y = ops.batched_matmul(a, b) + 1
    return Expansion(y, lambda dy: [ops.batched_matmul(dy, b_transposed), ops.batched_matmul(a_transposed, dy)])


@layer("PoolsOneBin", bottoms=2)
def pools_one_bin(site, x, rows):
    image, *bounds = ops.split(rows, 1, [1] * 5)
    bins = ops.Bins(ops.reshape(image, rows.shape[:1]), *bounds)
    return Expansion(ops.concat([ops.region_max_pool(x, bins)[0], ops.position_sensitive_pool(x, bins)], 1))


@dataclasses.dataclass
class Sample:
    kind: str
    fields: str
    bottoms: list
    oracle: object

    def net(self, **options):
        inputs = "".join(nets.given(name, *array.shape) for name, array in self.feed.items())
        body = nets.layer("y", self.kind, " ".join(self.feed), fields=self.fields)
        return nets.build(f"force_backward: true {inputs} {body}", **options)

    @property
    def feed(self):
        return {f"x{n}": array for n, array in enumerate(self.bottoms)}

    def run(self, net):
        """The top, and the bottoms' gradients for a seeded gradient of the top."""
        y = net.forward(self.feed, record=True).blobs["y"]
        return {"y": y, **net.backward({"y": nets.normal(*y.shape)}, observe=list(self.feed))}

    def expected(self):
        return self.oracle(*(array.astype(np.float64) for array in self.bottoms))


def plugin_fields(settings):
    return f"python_param {{ param_str: '{json.dumps(settings)}' }}"


def images(draw, channels=None):
    shape = draw.randint(1, 3), channels or draw.choice([3, 70]), draw.randint(1, 20), draw.randint(1, 40)
    return nets.normal(*shape, seed=draw.randrange(99))


def regions(draw, x, scale=1):
    """Some are inverted, and some lie partly or wholly outside. Quarters keep float32's arithmetic exact."""
    sizes = [round(size / scale) for size in x.shape[:1:-1] * 2]
    rows = [[draw.randrange(len(x)), *(draw.randint(-16, 4 * size + 16) / 4 for size in sizes)] for _ in range(6)]
    return np.float32([*rows, [len(x) - 1, 0, 0, *sizes[2:]], [0, 1, 1, 1, 1]])


def interp(draw):
    x, height, width = images(draw), draw.randint(1, 30), draw.randint(1, 30)
    fields = f"interp_param {{ height: {height} width: {width} }}"
    return Sample("Interp", fields, [x], lambda x: formulas.interp(x, height, width))


def roi_pooling(draw):
    # Rounded, for ties.
    x, height, width = images(draw).round(), draw.choice([1, 2, 4]), draw.choice([1, 2, 4])
    fields = f"roi_pooling_param {{ pooled_h: {height} pooled_w: {width} spatial_scale: 0.5 }}"
    return Sample(
        "ROIPooling", fields, [x, regions(draw, x, 0.5)], lambda *x: formulas.roi_pool(*x, height, width, 0.5)
    )


def psroi_pooling(draw):
    depth, side = draw.choice([1, 8, 11]), draw.choice([1, 2, 4])
    x = images(draw, depth * side**2)
    fields = f"psroi_pooling_param {{ output_dim: {depth} group_size: {side} spatial_scale: 0.5 }}"
    return Sample(
        "PSROIPooling", fields, [x, regions(draw, x, 0.5)], lambda *x: formulas.psroi_pool(*x, depth, side, 0.5)
    )


def align(draw):
    x, settings = images(draw), [draw.choice([1, 2, 4]), draw.choice([2, 4]), draw.choice([0, 0, 1, 2])]
    # No sample lies just where it would stop counting.
    rois = regions(draw, x) + np.float32([0, 1, 1, 1, 1]) / 512
    return Sample("AlignsRegions", plugin_fields(settings), [x, rois], lambda *x: formulas.roi_align(*x, *settings))


def product(draw):
    batch, rows, depth, columns = draw.randint(1, 5), *(draw.choice([1, 7, 33, 150]) for _ in range(3))
    stacks = [nets.normal(batch, rows, depth), nets.normal(batch, depth, columns, seed=1)]
    return Sample("MultipliesStacks", "", stacks, lambda a, b: a @ b + 1)


def suppression(draw, **settings):
    generator, count = np.random.default_rng(draw.randrange(99)), draw.choice([5, 100])
    # Few distinct numbers give ties in scores and at the thresholds. Some boxes are empty or inside out.
    low, scores = generator.integers(0, 8, (2, count, 2)), generator.integers(0, 16, (2, 3, count)) / 16
    boxes = np.concatenate([low, low + generator.integers(-1, 9, low.shape)], 2)
    scores[0, 0, 1], scores[1, 1] = np.nan, 0

    def oracle(boxes, scores):
        return np.array(
            [[formulas.nms(own, line, **settings) for line in lines] for own, lines in zip(boxes, scores, strict=True)]
        )

    return Sample("SuppressesBoxes", plugin_fields(settings), [np.float32(boxes), np.float32(scores)], oracle)


REGIONS = [roi_pooling, psroi_pooling, align]
DIFFERENTIABLE = [interp, *REGIONS, product]
SUPPRESSIONS = [
    {"capacity": 120, "overlap_threshold": 0.5},
    {"capacity": 4, "overlap_threshold": 0.25, "score_threshold": 0.25},
    {"capacity": 30, "overlap_threshold": 0, "top_k": 20, "score_threshold": 0},
    {"capacity": 3, "overlap_threshold": 0.5, "top_k": 0},
]
ADAPTIVE = {"capacity": 100, "overlap_threshold": 0.875, "eta": 0.75}


def samples(family, count, *seed, **settings):
    draw = random.Random(f"{family.__name__}{seed}")
    return [family(draw, **settings) for _ in range(count)]


@pytest.mark.parametrize("family", DIFFERENTIABLE)
def test_random_shapes(family, engine):
    for sample in samples(family, 3, engine):
        expected = sample.run(sample.net(dtype="float64", **REFERENCE)) | {"y": sample.expected()}
        assert_close(sample.run(sample.net(**engine)), expected, sample.fields)


@pytest.mark.parametrize("family", [interp, psroi_pooling, align, product])
def test_gradients_against_differences(family):
    """Each is linear in its first bottom, so a difference of any size is exact."""
    for sample in samples(family, 4):
        net, (x, *rest) = sample.net(dtype="float64", **REFERENCE), sample.bottoms
        results, move = sample.run(net), np.random.default_rng(5).standard_normal(x.shape)
        moved = dataclasses.replace(sample, bottoms=[x + move, *rest]).run(net)["y"]
        change = ((moved - results["y"]) * nets.normal(*moved.shape)).sum()
        assert (results["x0"] * move).sum() == pytest.approx(change, rel=1e-9)


@pytest.mark.parametrize("settings", [*SUPPRESSIONS, ADAPTIVE], ids=str)
def test_suppression(settings, engine):
    for sample in samples(suppression, 3, **settings):
        sample.bottoms[0][0, 2, 0] = sample.bottoms[0][1, 3, 3] = np.nan
        np.testing.assert_array_equal(sample.net(**engine).forward(sample.feed).blobs["y"], sample.expected())


@pytest.mark.parametrize("family", REGIONS)
def test_wild_regions_spoil_no_other(family, engine):
    (sample,) = samples(family, 1)
    x, rois = sample.bottoms
    wild = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -1e6]
    rows = [np.where(np.arange(5) == corner, number, [0, 0, 0, 3, 3]) for number in wild for corner in (1, 4)]
    spoiled = dataclasses.replace(sample, bottoms=[x, np.float32([*rois, *rows, [0, -1e9, -1e9, 1e9, 1e9]])])
    results = spoiled.run(spoiled.net(**engine))
    assert_close(results, spoiled.run(spoiled.net(**REFERENCE, dtype=engine.get("dtype", "float32"))), "wild")
    assert_close({"y": results["y"][: len(rois)]}, {"y": sample.expected()}, "the others")
    assert np.isfinite(results["x0"]).all() and not results["y"][len(rois) : len(rois) + 6].any()


@pytest.mark.parametrize("family", [roi_pooling, psroi_pooling])
@pytest.mark.parametrize("image", [-1, 3, 1e30, np.nan])
def test_a_wild_image_number_is_reported_and_never_followed(family, image):
    (sample,) = samples(family, 1)
    sample.bottoms[1][-2, 0] = image
    with pytest.raises(Diagnostic, match="index-out-of-range"):
        sample.net(backend="guarded").forward(sample.feed)


def test_bins_are_clamped_and_are_empty_if_inside_out_or_nan(engine):
    rows = [[9, -np.inf, np.inf, 0.5, 2.5], [0, 2, 1, 2, 1], [0, np.nan, 2, 0, 2], [0, 0, 2, 1, np.nan]]
    sample = Sample("PoolsOneBin", "", [np.arange(9.0).reshape(1, 1, 3, 3), np.array(rows)], None)
    y = sample.net(**engine).forward(sample.feed).blobs["y"]
    assert y.reshape(4, 2).tolist() == [[7, 3.5], [0, 0], [0, 0], [0, 0]]


def test_the_mean_of_a_large_flat_bin_does_not_drift():
    bottoms = [np.full((1, 1, 1500, 1500), 123.4), np.array([[0, 0, 1500, 0, 1500]])]
    sample = Sample("PoolsOneBin", "", bottoms, None)
    np.testing.assert_allclose(sample.net().forward(sample.feed).blobs["y"], 123.4, rtol=1e-4)


def with_special_numbers(sample):
    x = sample.bottoms[0]
    places = np.random.default_rng(0).integers(0, x.size, 3 + x.size // 200)
    x.flat[places] = np.resize([np.nan, np.inf, -np.inf], len(places))
    return sample


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("family", [roi_pooling, psroi_pooling])
def test_nan_and_infinity_reach_only_their_own_bins(family, engine):
    (sample,) = map(with_special_numbers, samples(family, 1))
    expected = sample.expected()
    assert 0 < np.isnan(expected).mean() < 0.5
    assert_close(sample.net(**engine).forward(sample.feed).blobs, {"y": expected}, sample.fields)


@pytest.mark.parametrize(
    ("size", "rows", "columns"),
    [((9, 9), slice(2, 6), slice(2, 6)), ((5, 9), slice(1, 3), slice(2, 6)), ((5, 5), 2, 2)],
)
def test_nan_in_interp_reaches_the_pixels_that_the_fork_blends_it_into(size, rows, columns, engine):
    """Those with a weight of 0 too, unless the size stays, when the fork copies."""
    x, expected = np.zeros((1, 1, 5, 5)), np.zeros((1, 1, *size))
    x[..., 2, 2] = expected[..., rows, columns] = np.nan
    sample = Sample("Interp", f"interp_param {{ height: {size[0]} width: {size[1]} }}", [x], None)
    np.testing.assert_array_equal(sample.net(**engine).forward(sample.feed).blobs["y"], expected)


@pytest.mark.parametrize("family", DIFFERENTIABLE)
def test_bits_do_not_depend_on_threads(family):
    for sample in samples(family, 3):
        np.testing.assert_equal(sample.run(sample.net(threads=1)), sample.run(sample.net(threads=3)))


@pytest.mark.parametrize("family", REGIONS)
def test_no_regions(family):
    (sample,) = samples(family, 1)
    net = sample.net()
    results = dataclasses.replace(sample, bottoms=[sample.bottoms[0], np.zeros((0, 5))]).run(net)
    assert results["y"].shape == (0, *sample.expected().shape[1:]) and not results["x0"].any()


@pytest.mark.parametrize("family", [interp, *REGIONS])
def test_one_program_serves_any_image_and_number_of_regions(family, monkeypatch):
    (sample,) = samples(family, 1)
    net, draw, compiled = sample.net(), random.Random(0), []
    compile_unit = type(net.programs.compiler).compile
    monkeypatch.setattr(
        type(net.programs.compiler), "compile", lambda *args: compiled.append(args) or compile_unit(*args)
    )
    for n in range(6):
        x = nets.normal(1, sample.bottoms[0].shape[1], 31 + 9 * n, 90 - 7 * n)
        resized = dataclasses.replace(sample, bottoms=[x, regions(draw, x)[: 3 + n]][: len(sample.bottoms)])
        results = resized.run(net)
        if n == 1:
            compiled.clear()
    assert not compiled
    np.testing.assert_equal(results, resized.run(resized.net()))


X, BINS = (1, 8, 5, 5), [(3,), (3, 2), (3, 2), (3, 2), (3, 2)]


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (vision.Resize((4,)), [X]),
        (vision.RegionMaxPool(), [X, (4,), *BINS[1:]]),
        (vision.RegionMaxPool(), [X, *BINS[:4], (3, 1)]),
        (vision.RegionMaxPoolGrad((1, 7, 5, 5)), [(3, 8, 2, 2)] * 2),
        (vision.PositionSensitivePool(), [(1, 7, 5, 5), *BINS]),
        (vision.PositionSensitivePoolGrad((1, 4, 5, 5)), [(3, 2, 2, 2), *BINS]),
        (vision.RegionAlign((2, 2), 2), [X, (3, 4)]),
        (vision.RegionAlign((2, 2), 10**9), [X, (3, 5)]),
        (vision.RegionAlignGrad(X, 2), [(4, 8, 2, 2), (3, 5)]),
        (vision.NMS(0.5, 0, 1, 9, 3), [(1, 8, 4), (1, 2, 8)]),
        (vision.NMS(0.5, 0, 1, 8, 3), [(1, 7, 4), (1, 2, 8)]),
        (vision.BatchedMatmul(), [(2, 3, 4), (1, 4, 3)]),
    ],
)
def test_operands_that_do_not_fit_are_refused(op, shapes):
    with pytest.raises(InternalError, match="does not fit"):
        op.infer(shapes)


def exported(sample):
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    model = export_onnx(sample.net(**REFERENCE)).model()
    onnx.checker.check_model(model, full_check=True)
    assert not beyond_tensorrt(model)
    return model


@pytest.mark.parametrize("family", DIFFERENTIABLE)
def test_onnx_runtime(family):
    for sample in samples(family, 4):
        assert_close(Session(exported(sample)).run(sample.feed), {"y": sample.expected()}, sample.fields)


@pytest.mark.parametrize("family", [interp, roi_pooling, psroi_pooling, product])
def test_onnx_in_opencv(family, cv2):
    for sample in samples(family, 12):
        assert_close(OpenCVSession(cv2, exported(sample)).run(sample.feed), {"y": sample.expected()}, sample.fields)


def test_opencv_refuses_what_it_has_no_operator_for(cv2):
    for sample in (*samples(align, 1), *samples(suppression, 1, **SUPPRESSIONS[0])):
        with pytest.raises(cv2.error):
            OpenCVSession(cv2, exported(sample)).run(sample.feed)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_and_infinity_stay_in_their_bins_in_onnx(cv2):
    (sample,) = map(with_special_numbers, samples(psroi_pooling, 1))
    model = exported(sample)
    for session in (Session(model), OpenCVSession(cv2, model)):
        assert_close(session.run(sample.feed), {"y": sample.expected()}, type(session).__name__)


@pytest.mark.parametrize("settings", SUPPRESSIONS, ids=str)
def test_suppression_in_onnx_runtime(settings):
    for sample in samples(suppression, 3, **settings):
        np.testing.assert_array_equal(Session(exported(sample)).run(sample.feed)["y"], sample.expected())


def test_an_adaptive_threshold_is_not_exported():
    with pytest.raises(Diagnostic, match="eta"):
        exported(*samples(suppression, 1, **ADAPTIVE))
