"""What SSD's data layer and loss add to a training step of MobileNet-SSD: `python -m benchmarks.ssd --corpus FOLDER`.

The published net reads JPEG files of VOC's size from an LMDB, with all its augmentation. It takes turns with the same
net whose batch is ready in memory, and whose loss is the sum of its predictions' squares.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import machine
from caffec import proto
from caffec.api.nets import open_solver
from caffec.grammar import parse_text
from caffec.ir.options import Options
from caffec.proto import Document
from caffec.runtime.data.images import encode_image, resize
from caffec.runtime.data.memory_data import MemoryData
from caffec.runtime.data.writer import create_database
from caffec.runtime.opening import read_net
from caffec.runtime.training import Settings, Solver

_NET = "chuanqi305__MobileNet-SSD/train.prototxt"
_SOLVER = 'type: "RMSProp" base_lr: 0.0005 lr_policy: "fixed" weight_decay: 0.00005'
_BATCH, _SIDE = 16, 300


def write_database(path: Path) -> None:
    """Detail at every scale makes the files as large as VOC's photographs, about 100 KB."""
    random = np.random.default_rng(0)
    with create_database(path) as database:
        for number in range(64):
            layers = [resize(random.integers(0, 64, (side, side, 3), np.uint8), 375, 500) for side in (4, 16, 64, 400)]
            datum = {"channels": 3, "height": 375, "width": 500, "encoded": True}
            record = proto.new(
                "AnnotatedDatum", type="BBOX", datum=datum | {"data": encode_image(np.sum(layers, 0, np.uint8), "jpg")}
            )
            for label in random.integers(1, 21, random.integers(1, 6)).tolist():
                (left, top), (width, height) = random.uniform(0, 0.5, 2), random.uniform(0.1, 0.5, 2)
                box = {"xmin": left, "ymin": top, "xmax": left + width, "ymax": top + height}
                record.annotation_group.add(group_label=label).annotation.add(bbox=box)
            database.put(f"{number:08}", record.SerializeToString())


def without_data_and_loss(net: Document) -> Document:
    data, *body, loss = net.message.layer
    sizes = {"batch_size": _BATCH, "channels": 3, "height": _SIDE, "width": _SIDE}
    layers = [proto.new("LayerParameter", name="data", type="MemoryData", top=data.top, memory_data_param=sizes), *body]
    for name in loss.bottom[:2]:
        ends = {"name": f"{name}_loss", "bottom": [name], "top": [f"{name}_loss"], "loss_weight": [1e-5]}
        layers.append(proto.new("LayerParameter", type="Reduction", reduction_param={"operation": "SUMSQ"}, **ends))
    layers.append(proto.new("LayerParameter", name="unread", type="Silence", bottom=loss.bottom[2:]))
    return Document(proto.new("NetParameter", layer=layers))


def seconds_per_step(solver: Solver, steps: int) -> float:
    """The first step is not timed: the other net's loader may still be at work, and this one's is not."""
    solver.step()
    start = time.perf_counter()
    solver.step(steps)
    return (time.perf_counter() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, required=True, help="the folder of published models")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        net = read_net(args.corpus / _NET)
        source = net.message.layer[0].data_param
        source.source, source.batch_size = str(Path(folder, "lmdb")), _BATCH
        write_database(Path(source.source))
        solvers = [
            open_solver(Settings(parse_text(_SOLVER, "SolverParameter"), "solver", each), Options(), seed=0)
            for each in (net, without_data_and_loss(net))
        ]
        for solver in solvers:
            stack.callback(solver.close)
        for host in solvers[1].net.hosts.layers.values():
            if isinstance(host, MemoryData):
                batch = np.random.default_rng(0).uniform(-1, 1, (_BATCH, 3, _SIDE, _SIDE)).astype(np.float32)
                host.set_arrays(batch, np.zeros(_BATCH))
        rounds = [[seconds_per_step(solver, args.steps) for solver in solvers] for _ in range(args.rounds)]
    whole, bare = map(statistics.median, zip(*rounds, strict=True))
    print(f"{machine.cpu_name()}, batch {_BATCH}, medians of {args.rounds} rounds of {args.steps} steps.\n")
    print("| Step | ms |\n|---|---|")
    print(f"| From an LMDB, with augmentation and MultiBoxLoss | {whole * 1e3:.0f} |")
    print(f"| Data ready, trivial loss | {bare * 1e3:.0f} |")
    print(f"\nRatio: {whole / bare:.2f}")


if __name__ == "__main__":
    main()
