"""BVLC's own solvers and training nets each take a step, in a copy of Caffe's folders with small data sets."""

import importlib.util
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from caffec import proto
from caffec.api.nets import open_solver
from caffec.api.planning import default_solver
from caffec.ir.options import Options
from caffec.runtime.data.writer import create_database
from caffec.runtime.opening import read_net, read_solver
from caffec.runtime.training import Settings
from tests.corpus.manifest import for_each_row, is_deploy_net
from tests.formats.samples import blob_bytes

RANDOM = np.random.default_rng(0)
RECORDS = 4
# The nets that no solver in the corpus names.
WITHOUT_SOLVER = ("hdf5_classification", "feature_extraction")
# By default these take a step only as CaffeNet does, whose 60 million weights they share.
LIKE_CAFFENET = ("bvlc_alexnet", "finetune_flickr_style", "finetune_pascal_detection", "feature_extraction")


def pixels(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def write_database(path, channels, side, backend="lmdb"):
    with create_database(path, backend) as database:
        for index in range(RECORDS):
            image = pixels(channels, side, side).tobytes()
            datum = proto.new("Datum", channels=channels, height=side, width=side, data=image, label=index % 2)
            database.put(f"{index:08}", datum.SerializeToString())


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture(scope="module")
def caffe_root(corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("caffe")
    examples = root / "examples"
    for path in (corpus / "BVLC__caffe").glob("*/*.prototxt"):
        for folder in ("examples", "models"):
            write(root / folder / path.parent.name / path.name, path.read_bytes())
    # One of Caffe's notebooks writes these two, from LeNet.
    for phase in ("train", "test"):
        write(root / f"mnist/lenet_auto_{phase}.prototxt", (examples / "mnist/lenet_train_test.prototxt").read_bytes())

    photo, table = root / "photo.png", root / "table.h5"
    Image.fromarray(pixels(260, 300, 3)).save(photo)
    with h5py.File(table, "w") as file:
        file["data"], file["label"] = RANDOM.normal(size=(RECORDS, 4)), np.arange(RECORDS) % 2.0
    for part, other_name in (("train", "trainval"), ("test", "test")):
        write_database(examples / f"mnist/mnist_{part}_lmdb", 1, 28)
        write_database(examples / f"cifar10/cifar10_{part}_lmdb", 3, 32)
        write_database(examples / f"imagenet/ilsvrc12_{part.replace('test', 'val')}_lmdb", 3, 256)
        if importlib.util.find_spec("plyvel"):
            write_database(examples / f"siamese/mnist_siamese_{part}_leveldb", 2, 28, "leveldb")
        write(root / f"data/flickr_style/{part}.txt", f"{photo} 1\n{photo} 0\n")
        write(examples / f"hdf5_classification/data/{part}.txt", f"{table}\n")
        windows = f"# 0\n{photo}\n3\n260\n300\n2\n1 0.9 10 20 150 200\n0 0.1 100 5 280 90\n"
        write(examples / f"finetune_pascal_detection/window_file_2007_{other_name}.txt", windows)
    write(examples / "_temp/file_list.txt", f"{photo} 1\n{photo} 0\n")
    for path, side in (
        (examples / "cifar10/mean.binaryproto", 32),
        (root / "data/ilsvrc12/imagenet_mean.binaryproto", 256),
    ):
        write(path, blob_bytes(np.full((3, side, side), 128), legacy=True))
    return root


@pytest.fixture
def path(row, corpus, caffe_root, monkeypatch, request):
    folder = Path(row["file"]).parent.name
    if folder == "siamese":
        pytest.importorskip("plyvel")
    if folder in LIKE_CAFFENET and not request.config.getoption("--full-corpus"):
        pytest.skip("give --full-corpus")
    monkeypatch.chdir(caffe_root)
    return corpus / row["file"]


def take_a_step(settings):
    """With batches of 2, and one batch to each test."""
    settings.message.test_iter[:] = [1] * len(settings.message.test_iter)
    for choice in (settings.train_net, *settings.test_nets):
        for layer in choice.document.message.layer:
            for field, block in layer.ListFields():
                if field.name.endswith("data_param") and hasattr(block, "batch_size"):
                    block.batch_size = 2
    solver = open_solver(settings, Options(), seed=1)

    def last_weights_and_bias():
        learned = [param for param in solver.net.info.params if param.lr_mult]
        return np.concatenate([solver.net.weights.data(param).read().ravel() for param in learned[-2:]])

    before = last_weights_and_bias()
    solver.step()
    after = last_weights_and_bias()
    assert solver.iter == 1 and 0 < solver.smoothed_loss < np.inf
    assert np.isfinite(after).all() and (after != before).any()
    for net in (solver.net, *solver.test_nets):
        net.close()


def is_bvlc(row, kind):
    return row["file"].startswith("BVLC__caffe/") and row["kind"] == kind


@for_each_row(lambda row: is_bvlc(row, "solver"))
def test_solver_takes_a_step(row, path):
    take_a_step(Settings(read_solver(path), path))


@for_each_row(
    lambda row: is_bvlc(row, "net") and not is_deploy_net(row) and row["file"].split("/")[1] in WITHOUT_SOLVER
)
def test_net_without_a_solver_takes_a_step(row, path):
    take_a_step(Settings(default_solver(), path.name, read_net(path)))
