"""How much of the ideal speed MPI ranks reach on one machine: `python -m benchmarks.ranks`.

Every process has the same batch and threads. Efficiency is the ranks' iterations a second over one process's.
Processes that run side by side without exchanging show how much of the loss is the machine's own.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import machine

_WINDOWS = 4


def net_text(batch: int) -> str:
    """Three stages of convolution and two inner products, on constant 32 x 32 images: 1.4 million weights."""
    layers = [
        f"""name: "data" type: "DummyData" top: "data" top: "label" dummy_data_param {{
            shape {{ dim: [{batch}, 3, 32, 32] }} shape {{ dim: {batch} }} data_filler {{ value: 1 }} }}"""
    ]
    filler, last = 'weight_filler { type: "xavier" }', "data"
    for stage, channels in enumerate((64, 128, 256)):
        conv, pool = f"conv{stage}", f"pool{stage}"
        layers += [
            f"""name: "{conv}" type: "Convolution" bottom: "{last}" top: "{conv}"
                convolution_param {{ num_output: {channels} kernel_size: 3 pad: 1 {filler} }}""",
            f'name: "relu{stage}" type: "ReLU" bottom: "{conv}" top: "{conv}"',
            f"""name: "{pool}" type: "Pooling" bottom: "{conv}" top: "{pool}"
                pooling_param {{ kernel_size: 2 stride: 2 }}""",
        ]
        last = pool
    for name, outputs in (("hidden", 256), ("score", 10)):
        layers.append(
            f"""name: "{name}" type: "InnerProduct" bottom: "{last}" top: "{name}"
                inner_product_param {{ num_output: {outputs} {filler} }}"""
        )
        last = name
    layers.append('name: "loss" type: "SoftmaxWithLoss" bottom: "score" bottom: "label" top: "loss"')
    return "\n".join(f"layer {{ {layer} }}" for layer in layers)


def rate(commands: list[list[str]]) -> float:
    """Iterations a second of the slowest of the commands, run together. The window that compiles is left out."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GLOG_")}
    processes = [subprocess.Popen(each, env=environment, stderr=subprocess.PIPE, text=True) for each in commands]
    logs = [process.communicate()[1] for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit("\n".join(logs))
    return min(statistics.median(map(float, re.findall(r"\((\S+) iter/s", log)[1:])) for log in logs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="for each process")
    parser.add_argument("--batch", type=int, default=64, help="for each process")
    parser.add_argument("--iterations", type=int, default=25, help=f"in each of {_WINDOWS} timed windows")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mpiexec", default=str(Path(sys.executable).with_name("mpiexec")))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        solver = Path(folder, "solver.prototxt")
        solver.write_text(
            f"""base_lr: 1e-6 lr_policy: "fixed" momentum: 0.9 snapshot_after_train: false
            display: {args.iterations} max_iter: {_WINDOWS * args.iterations + 1}
            net_param {{ {net_text(args.batch)} }}"""
        )
        train = [sys.executable, "-m", "caffec", "train", f"--solver={solver}", f"--threads={args.threads}"]
        cases = {
            "1 process": (1, [train]),
            f"{args.ranks} processes, apart": (args.ranks, [train] * args.ranks),
            f"{args.ranks} ranks": (args.ranks, [[args.mpiexec, "-n", str(args.ranks), *train]]),
        }
        rounds = [[rate(commands) for _, commands in cases.values()] for _ in range(args.rounds)]
    rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"{machine.cpu_name()}, batch {args.batch} and --threads {args.threads} each, medians of {args.rounds}.\n")
    print("| Run | Iterations/s | Images/s | Efficiency |\n|---|---|---|---|")
    for (name, (processes, _)), speed in zip(cases.items(), rates, strict=True):
        print(f"| {name} | {speed:.2f} | {speed * args.batch * processes:.0f} | {speed / rates[0]:.0%} |")


if __name__ == "__main__":
    main()
