"""The folder of prepared files: each net's case, and the models that the peers read. What is there is used again."""

import argparse
import contextlib
import subprocess
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from benchmarks import machine, peer
from benchmarks.cpu_nets import IMAGE_SIZES, NETS, Case, read_case, write_case
from caffec.cli.main import main
from caffec.ir.types import Array

_CALIBRATION_SAMPLES, _HELD_OUT_SAMPLES = 16, 8
# The `mnnconvert` command around this function reports usage over the network.
_MNN_CONVERTER = "import sys, _tools; _tools.mnnconvert(sys.argv)"


def absolute(path: str) -> Path:
    return Path(path).resolve()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--corpus", type=Path, required=True, help="the folder of published models")
    parser.add_argument("--files", type=absolute, help="a folder that keeps the prepared files between runs")
    parser.add_argument("--nets", nargs="+", choices=NETS, metavar="NET", help=f"of {', '.join(NETS)}")


def prepare(
    corpus: Path, files: Path, name: str, mode: str = "infer", programs: Collection[str] = (), batch: int = 1
) -> Case:
    """The case for a task of peer.py. That of `infer` is also linked as NAME.prototxt and NAME.caffemodel."""
    folder, training = files / mode / (name if batch == 1 else f"{name} x{batch}"), mode == "train"
    if not (folder / "case.json").exists():
        # A Softmax would hide the errors of all but the highest scores.
        write_case(
            corpus / NETS[name], folder, training, batch, image_size=IMAGE_SIZES.get(name), softmax=mode != "int8"
        )
    if mode == "infer":
        for target in (folder / peer.NET, folder / peer.WEIGHTS):
            with contextlib.suppress(FileExistsError):
                (files / (name + target.suffix)).symlink_to(target.relative_to(files))
    if mode == "int8" and not (folder / peer.HELD_OUT).exists():
        _write_samples(folder)
    if {"OpenVINO", "ONNX Runtime", "MNN"}.intersection(programs) and not (folder / peer.ONNX).exists():
        with writing(folder / peer.ONNX) as partial:
            _export(folder, partial)
            if mode == "int8":
                _quantise(partial, dict(np.load(folder / peer.SAMPLES)))
    if "MNN" in programs and not (folder / peer.MNN_MODEL).exists():
        with writing(folder / peer.MNN_MODEL) as partial:
            _convert_to_mnn(folder / peer.ONNX, partial)
    return read_case(folder)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Gives another name to write to, so that an interrupted run leaves nothing that passes for the file."""
    partial = path.with_stem(f"partial_{path.stem}")
    yield partial
    partial.replace(path)


def _write_samples(folder: Path) -> None:
    ((name, image),) = np.load(folder / "inputs.npz").items()
    random = np.random.default_rng(1)
    for file, count in (peer.SAMPLES, _CALIBRATION_SAMPLES), (peer.HELD_OUT, _HELD_OUT_SAMPLES):
        with writing(folder / file) as partial:
            np.savez(partial, **{name: random.standard_normal((count, *image.shape[1:]), np.float32)})


def _export(folder: Path, path: Path) -> None:
    import onnx
    from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

    net, weights = str(folder / peer.NET), str(folder / peer.WEIGHTS)
    if main(["export", net, "--weights", weights, "-o", str(path), "--nofree-size", "--minloglevel=2"]):
        raise SystemExit(f"could not export {net}")
    # With all sizes fixed, the peers can plan as much ahead as caffec does.
    model = onnx.load(path)
    make_dim_param_fixed(model.graph, "batch", 1)
    onnx.save(model, path)


def _quantise(path: Path, samples: dict[str, Array]) -> None:
    """In place, with weights scaled by channel and unsigned activations."""
    from onnxruntime import quantization

    ((name, images),) = samples.items()
    feeds = ({name: image[None]} for image in images)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Array] | None:
            return next(feeds, None)

    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    quantization.quantize_static(
        path,
        path,
        Reader(),
        per_channel=True,
        reduce_range=machine.int8_sums_saturate(),
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


def _convert_to_mnn(source: Path, path: Path) -> None:
    flags = ["-f", "ONNX", "--modelFile", str(source), "--MNNModel", str(path)]
    done = subprocess.run([sys.executable, "-c", _MNN_CONVERTER, *flags], capture_output=True, text=True)
    # It may fail with a status of 0.
    if done.returncode or not path.exists():
        raise SystemExit(f"MNN could not convert {source}:\n{done.stdout}{done.stderr}")
