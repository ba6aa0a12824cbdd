"""The fields of NVCaffe, Intel Caffe and TSN."""

import numpy as np
import pytest

import caffe
import caffec
from caffec import proto
from caffec.grammar import parse_text
from caffec.runtime.data.datums import serialize_array
from caffec.runtime.training.settings import Settings
from tests.data.samples import data_layer, write_mean, write_records
from tests.forks.nets import input_layer, layer, open_net

cv2 = pytest.importorskip("cv2")


def test_fields_that_tune_speed_change_nothing(caplog):
    def result(header, own, convolution, pooling):
        filters = f'num_output: 2 kernel_size: 3 weight_filler {{ type: "bilinear" }} {convolution}'
        text = header + input_layer("x", 1, 1, 6, 6)
        text += layer("y", "Convolution", "x", f"{own} convolution_param {{ {filters} }}")
        net = open_net(text + layer("z", "Pooling", "y", f"pooling_param {{ kernel_size: 2 {pooling} }}"))
        return net.forward(x=np.arange(36.0).reshape(1, 1, 6, 6) / 7)["z"]

    header = 'engine: "MKLDNN" default_forward_type: FLOAT16 global_grad_scale: 1000 mem_param { optimize_test: true }'
    tuned = result(header, "forward_math: FLOAT", 'engine: MKL2017 conv_algorithm: "winograd"', "engine: MKLDNN")
    assert caplog.text.count("warning[ignored-field]") == 1 and "FLOAT16" in caplog.text
    assert np.array_equal(tuned, result("", "", "", ""))


@pytest.mark.parametrize("field", ["default_forward_type: DOUBLE", "bn_stats_batch_size: 32"])
def test_field_that_changes_results_is_refused_by_name(field):
    with pytest.raises(caffec.Diagnostic, match=field.partition(":")[0]):
        open_net(field + " " + input_layer("x", 1))


def test_filler_of_a_batch_norm_fills_its_scale():
    start = input_layer("x", 2, 3) + layer("y", "BatchNorm", "x", "batch_norm_param { filler { value: 0.5 } }")
    net = open_net(start + layer("z", "Scale", "y"), caffe.TRAIN)
    assert net.params["z"][0].data.tolist() == [0.5] * 3
    with pytest.raises(caffec.Diagnostic, match="no Scale layer follows"):
        open_net(start)


def settings(text):
    return Settings(parse_text(f"net_param {{ {input_layer('x', 1)} }} {text}", "SolverParameter"), "solver.prototxt")


@pytest.mark.parametrize(
    ("text", "rates"),
    [
        ('lr_policy: "multifixed" stagelr: [1, 4, 2] stageiter: [1, 2, 3]', [1, 1, 4, 2, 2]),
        ('lr_policy: "fixed" base_lr: 8 warmup_iter: 3 warmup_start_lr: 2', [2, 4, 6, 8, 8]),
        ('lr_policy: "fixed" base_lr: 10 rampup_interval: 3 rampup_lr: 1', [1, 2, 5, 10, 10]),
        ('lr_policy: "exp" base_lr: 8 gamma: 0.5 min_lr: 2', [8, 4, 2, 2, 2]),
        ('lr_policy: "poly" base_lr: 9 power: 1 max_iter: 4 min_lr: 1', [9, 7, 5, 3, 1]),
    ],
)
def test_rates(text, rates, caplog):
    assert list(map(settings(text).rate, range(5))) == pytest.approx(rates)
    assert "warning" not in caplog.text


def test_each_stage_needs_a_rate():
    with pytest.raises(caffec.Diagnostic, match="stagelr"):
        settings('lr_policy: "multifixed" stagelr: 1 stageiter: [1, 2]')


@pytest.mark.parametrize(
    ("text", "ids"), [("device_id: [2, 3]", [2, 3]), ("device_id: 1 device_id: 0", [1, 0]), ("device_id: [4]", [4])]
)
def test_list_of_devices_is_written_as_it_was_read(text, ids):
    solver = parse_text(text, "SolverParameter").message
    assert proto.values_of(solver, "device_id") == ids
    assert proto.to_text(solver) == "".join(f"device_id: {each}\n" for each in ids)


def training(fields, transform="", **context):
    return data_layer(fields, transform, phase="TRAIN", **context)


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_shuffle_gives_each_epoch_its_own_order_across_ranks_and_resumes(backend):
    pytest.importorskip({"lmdb": "lmdb", "leveldb": "plyvel"}[backend])
    write_records([serialize_array(np.full((1, 1, 1), n, np.uint8), label=n) for n in range(12)], backend=backend)
    alone = training("batch_size: 12 shuffle: true cache: true threads: 2")
    (pixels, first), position, (_, second) = alone.forward([]), alone.position(), alone.forward([])
    assert np.array_equal(pixels.ravel(), first)
    assert sorted(first) == sorted(second) == list(range(12)) != first.tolist() != second.tolist()
    ranks = [training("batch_size: 6 shuffle: true", rank=rank, ranks=2) for rank in range(2)]
    for each in ranks:
        each.seek(position)
    assert np.array_equal(np.column_stack([each.forward([])[1] for each in ranks]).ravel(), second)


def test_record_may_have_a_label_for_each_character():
    def record(*labels):
        more = (proto.new("Datum", label=label).SerializeToString() for label in labels)
        return serialize_array(np.zeros((1, 1, 1), np.uint8)) + b"".join(more)

    write_records([record(3, 300, 0), record(-1, 2, 2), record(5, 5)])
    source = training("batch_size: 2")
    assert source.forward([])[1].tolist() == [[3, 300, 0], [-1, 2, 2]]
    with pytest.raises(caffec.Diagnostic, match="has 2 labels, but the first record has 3"):
        source.forward([])


IMAGE = np.random.default_rng(0).integers(0, 256, (3, 20, 30), np.uint8)


def test_random_resize_with_one_choice_is_a_resize_and_a_crop():
    write_records([serialize_array(IMAGE)])
    mean = np.random.default_rng(1).normal(size=(1, 3, 12, 12))
    write_mean(mean[0], "mean")
    resizing = "img_rand_resize_lower: 10 img_rand_resize_upper: 10 interpolation_algo_down: INTER_AREA"
    stretch = "vertical_stretch_lower: 1.2 vertical_stretch_upper: 1.2"
    resized = cv2.resize(IMAGE.transpose(1, 2, 0), (15, 12), interpolation=cv2.INTER_AREA).transpose(2, 0, 1)
    found = data_layer("batch_size: 1", f'{resizing} {stretch} crop_size: 8 mean_file: "mean"').forward([])[0]
    assert found == pytest.approx(resized[:, 2:10, 3:11] - mean[..., 2:10, 2:10], abs=1e-4)


def test_random_resize_covers_its_range_and_repeats():
    write_records([serialize_array(np.tile(np.arange(0, 240, 4, dtype=np.uint8), (1, 60, 1)))])
    transform = "img_rand_resize_lower: 15 img_rand_resize_upper: 30 crop_size: 12"
    batch, again = (training("batch_size: 200", transform).forward([])[0] for _ in range(2))
    assert np.array_equal(batch, again)
    # The ramp's slope tells each image's size, and its first value where it was cut.
    sides = 240 * 11 / (batch[:, 0, 0, -1] - batch[:, 0, 0, 0])
    assert (sides.min(), sides.max()) == pytest.approx((15, 30), abs=1)
    assert batch.min() == 0 and batch.max() > 225


@pytest.mark.parametrize(
    ("transform", "code"),
    [
        ("img_rand_resize_lower: 9 img_rand_resize_upper: 9", "missing-field"),
        ("img_rand_resize_lower: 9 crop_size: 4", "bad-resize"),
        ("img_rand_resize_lower: 40 img_rand_resize_upper: 40 crop_size: 32", "crop-too-large"),
    ],
)
def test_bad_random_resize(transform, code):
    write_records([serialize_array(IMAGE)])
    with pytest.raises(caffec.Diagnostic) as caught:
        training("batch_size: 1", transform)
    assert caught.value.code == code
