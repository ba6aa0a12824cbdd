"""The nets of the GPU benchmark, with the weights, inputs and solver that the CPU's benchmark would give them."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import cpu_nets
from caffec import proto
from caffec.api import nets
from caffec.cli.main import main
from caffec.grammar import parse_text
from caffec.ir.net import TRAIN, NetState
from caffec.ir.options import Options
from caffec.ir.types import Array
from caffec.runtime.loading import load_weights
from caffec.runtime.net import Net
from caffec.runtime.opening import read_net

# Within the corpus folder.
NETS = {"LeNet": "BVLC__caffe/mnist/lenet.prototxt"} | {
    name: cpu_nets.NETS[name] for name in ("AlexNet", "GoogLeNet", "ResNet-50")
}
SOLVER = parse_text(cpu_nets.SOLVER, "SolverParameter").message
# What both sides do to the pixels of JPEGs.
MEAN, SCALE = 128, 1 / 64
_JPEGS = 512


def open_net(
    path: Path, phase: str, batch: int, options: Options, database: Path | None = None
) -> tuple[Net, dict[str, Array]]:
    """A net that has one input and ends in a Softmax, and a batch to feed it.

    With a `database`, which this writes, the net reads its batches from there.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = cpu_nets.write_case(path, Path(scratch, "case"), phase == TRAIN, batch, backend=options.backend).folder
        with np.load(folder / "inputs.npz") as inputs:
            feed = dict(inputs)
        document = read_net(folder / "net.prototxt")
        if database:
            source = document.message.layer[0]
            _, channels, side, _ = feed[source.top[0]].shape
            _write_jpegs(database, folder, channels, side * 8 // 7)
            source.ClearField("input_param")
            source.type = "Data"
            source.data_param.MergeFrom(
                proto.new("DataParameter", source=str(database), batch_size=batch, backend="LMDB")
            )
            transform = {"crop_size": side, "mirror": True, "mean_value": [MEAN], "scale": SCALE}
            source.transform_param.MergeFrom(proto.new("TransformationParameter", **transform))
        net = nets.open_net(document, NetState(phase), options, solver=SOLVER, seed=0)
        load_weights(net, folder / "weights.caffemodel", complete=True)
        return net, feed


def _write_jpegs(database: Path, scratch: Path, channels: int, side: int) -> None:
    """Enlarged noise, which compresses about as photographs do."""
    from PIL import Image

    random = np.random.default_rng(0)
    for number in range(_JPEGS):
        noise = Image.fromarray(random.integers(256, size=(side // 4, side // 4, 3), dtype=np.uint8))
        image = noise.convert("RGB" if channels == 3 else "L").resize((side, side), Image.Resampling.BICUBIC)
        image.save(scratch / f"{number}.jpg", quality=90)
    (scratch / "list").write_text("".join(f"{number}.jpg {number % 10}\n" for number in range(_JPEGS)))
    flags = ["--encoded", *(["--gray"] if channels == 1 else [])]
    if main(["convert_imageset", *flags, f"{scratch}/", str(scratch / "list"), str(database)]):
        raise RuntimeError("the database of JPEGs was not written")
