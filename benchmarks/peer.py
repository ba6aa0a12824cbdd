"""Runs one program on the case in the working directory: `peer.py PROGRAM TASK THREADS SECONDS`.

It saves the output in output.npy, and prints the median and mean times and the peak memory as JSON. TASK is `infer`,
`train`, or `loss` for the loss of the training net without dropout. Real Caffe's Python 3.8 runs this file too.
"""

from __future__ import annotations

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

NET, WEIGHTS, ONNX, SOLVER = "net.prototxt", "weights.caffemodel", "net.onnx", "solver.prototxt"


def _training_net(task: str) -> str:
    return NET if task == "train" else "check.prototxt"


def _caffec_net(task: str, **options: Any) -> Any:
    from caffec.api.nets import open_net
    from caffec.ir.net import TRAIN, NetState
    from caffec.ir.options import Options
    from caffec.runtime.loading import load_weights
    from caffec.runtime.opening import read_net, read_solver

    net = open_net(
        read_net(_training_net(task)), NetState(TRAIN), Options(**options), solver=read_solver(SOLVER).message
    )
    load_weights(net, WEIGHTS)
    return net


def caffec(task: str, inputs: dict[str, Any], threads: int) -> Callable[[], Any]:
    if task == "infer":
        from caffec import load

        model = load(NET, weights=WEIGHTS, threads=threads)
        return lambda: model.run(inputs)[model.outputs[0]]
    net = _caffec_net(task, threads=threads)
    return lambda: net.step(net.programs.compiler.solver.base_lr, 0, inputs).loss


def plan(task: str, inputs: dict[str, Any], threads: int) -> Callable[[], Any]:
    from caffec import load

    model = load("net.plan", threads=threads)
    return lambda: model.run(inputs)[model.outputs[0]]


def real_caffe(task: str, inputs: dict[str, Any], threads: int) -> Callable[[], Any]:
    import caffe

    if task == "train":
        solver = caffe.SGDSolver(SOLVER)
        net = solver.net
        net.copy_from(WEIGHTS)
    else:
        net = caffe.Net(NET if task == "infer" else _training_net(task), int(task == "infer"), weights=WEIGHTS)

    def run() -> Any:
        for name, array in inputs.items():
            net.blobs[name].data[...] = array
        solver.step(1) if task == "train" else net.forward()
        return net.blobs[net.outputs[0]].data

    return run


def opencv(task: str, inputs: dict[str, Any], threads: int) -> Callable[[], Any]:
    import cv2

    cv2.setNumThreads(threads)
    net = cv2.dnn.readNetFromCaffe(NET, WEIGHTS)

    def run() -> Any:
        net.setInput(*inputs.values())
        return net.forward()

    return run


def onnx_runtime(task: str, inputs: dict[str, Any], threads: int) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # With the batch fixed, it can plan as much ahead as the others do.
    options.add_free_dimension_override_by_name("batch", len(next(iter(inputs.values()))))
    session = onnxruntime.InferenceSession(ONNX, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)[0]


def openvino(task: str, inputs: dict[str, Any], threads: int) -> Callable[[], Any]:
    from openvino import Core

    core = Core()
    model = core.read_model(ONNX)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs)[0]


def pytorch(task: str, inputs: dict[str, Any], threads: int, channels_last: bool) -> Callable[[], Any]:
    import torch

    from benchmarks.torch_net import TorchNet

    torch.set_num_threads(threads)
    net = _caffec_net(task, optimize=False)
    solver, layout = net.programs.compiler.solver, torch.channels_last if channels_last else torch.contiguous_format
    module = TorchNet(net).to(memory_format=layout)
    optimiser = torch.optim.SGD(module.parameters(), solver.base_lr, solver.momentum, 0, solver.weight_decay)
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    tensors = {name: x.to(memory_format=layout) if x.ndim == 4 else x for name, x in tensors.items()}
    del net
    _forget_peak_memory()

    def run() -> Any:
        optimiser.zero_grad()
        loss = module.loss(module(tensors))
        loss.backward()
        optimiser.step()
        return loss.item()

    return run


PROGRAMS: dict[str, Callable[[str, dict[str, Any], int], Callable[[], Any]]] = {
    "caffec": caffec,
    "plan": plan,
    "Caffe": real_caffe,
    "OpenCV": opencv,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
    "PyTorch": functools.partial(pytorch, channels_last=False),
    "PyTorch channels-last": functools.partial(pytorch, channels_last=True),
}


def _forget_peak_memory() -> None:
    """So that PyTorch is not charged for the caffec net that its module was built from."""
    import gc

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")


def _peak_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])


def main(program: str, task: str, threads: str, seconds: str) -> None:
    run = PROGRAMS[program](task, dict(np.load("inputs.npz")), int(threads))
    np.save("output.npy", run())
    times: list[float] = []
    while float(seconds) and (len(times) < 3 or sum(times) < float(seconds)):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    median, mean = statistics.median(times or [0]), statistics.mean(times or [0])
    print(json.dumps({"seconds": median, "mean_seconds": mean, "peak_bytes": _peak_bytes()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
