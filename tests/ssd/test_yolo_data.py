"""MobileNet-YOLO's fields of AnnotatedData, and NVCaffe's."""

import numpy as np
import pytest

from caffec import proto
from caffec.diagnostics import Diagnostic
from tests.data.samples import noise, write_records
from tests.ssd.experiments import open_net
from tests.ssd.samples import RESIZE, annotated_data, data_text, record, write_patches

SIZES = " ".join(
    f"resize_param {{ prob: {prob} height: {side} width: {side} }}" for prob, side in [(0.5, 4), (0, 5), (0.5, 6)]
)


def test_rows_are_centres_and_sides_and_leave_out_difficult_objects():
    message = proto.message_class("AnnotatedDatum").FromString(record(noise(8, 8, 3), [(3, 0.25, 0, 0.75, 0.5)] * 2))
    message.annotation_group[0].annotation[0].bbox.difficult = True
    write_records([message.SerializeToString()])
    source = annotated_data(RESIZE, "yolo_data_type: 1 yolo_data_jitter: 0 train_diffcult: false", 2)
    rows = source.forward([])[1]
    assert source.shapes[1] == rows.shape == (2, 1, 300, 5)
    assert rows[:, 0, 0].tolist() == [[2, 0.5, 0.25, 0.5, 0.5]] * 2 and not rows[:, 0, 1:].any()


def test_jitter_crops_up_to_its_share():
    write_records([record(noise(100, 100, 3), [(1, 0.45, 0.45, 0.55, 0.55)])])
    sides = 0.1 / annotated_data(RESIZE, "yolo_data_type: 1 yolo_data_jitter: 0.4", 100).forward([])[1][:, 0, 0, 3:]
    assert 0.59 < sides.min() < 0.63 and 10 < np.isclose(sides, 1).all(1).sum() < 30


def test_all_ranks_change_size_together_every_ten_batches():
    write_patches(2)
    sources = [annotated_data(SIZES, "", 1, rank=rank, ranks=2) for rank in range(2)]
    sides = np.array([[source.forward([])[0].shape[3] for source in sources] for _ in range(60)]).reshape(6, 20)
    assert (sides == sides[:, :1]).all() and set(sides[:, 0]) == {4, 6}


def test_a_label_past_num_class_names_its_record():
    write_patches(2)
    net = open_net(f"""layer {{ name: "data" {data_text(SIZES, "yolo_data_type: 1")} }}
        layer {{ name: "head" type: "Concat" bottom: ["data", "data"] top: "head" }}
        layer {{ name: "loss" type: "RegionLoss" bottom: ["head", "label"] top: "loss"
                 region_loss_param {{ num: 1 num_class: 1 biases: [1, 1] }} }}""")
    with pytest.raises(Diagnostic, match='record "key001" of "db" has an object with the label 2'):
        net.forward()


def test_shuffle_gives_each_epoch_every_record():
    write_records([record(noise(4, 4, 3), [(label, 0, 0, 1, 1)]) for label in range(1, 9)])
    source = annotated_data(RESIZE, "", 8, "shuffle: true")
    first, second = (source.forward([])[1][0, 0, :, 1].tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(1, 9))
