"""Runs one program on the case in the working directory: `peer.py PROGRAM TASK THREADS SCRATCH`.

It saves the outputs in SCRATCH/outputs.npz. Then for each number that it reads it runs for so many seconds, and prints
the median and mean times and the peak memory as JSON. TASK is `infer`, `int8`, `train`, or `loss` for the loss of the
training net without dropout. Real Caffe's Python 3.8 runs this file too.
"""

from __future__ import annotations

import functools
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence  # noqa: UP035 (Python 3.8 can subscript only these)

import numpy as np

NET, WEIGHTS, SOLVER = "net.prototxt", "weights.caffemodel", "solver.prototxt"
ONNX, MNN_MODEL, SAMPLES, HELD_OUT = "net.onnx", "net.mnn", "samples.npz", "held_out.npz"
Runner = Callable[[], Sequence[Any]]


class Job(NamedTuple):
    task: str
    # A run reads what these arrays hold at the time.
    inputs: dict[str, Any]
    outputs: list[str]
    threads: int
    scratch: Path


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


def caffec(job: Job) -> Runner:
    from caffec import load

    if job.task in ("infer", "int8"):
        return _model_runner(load(NET, weights=WEIGHTS, threads=job.threads), job)
    # Training has no public API, so a baseline's net is opened by that checkout's own copy of this file.
    from benchmarks import peer
    from caffec.runtime.opening import read_solver

    net, rate = peer._caffec_net(job.task, threads=job.threads), read_solver(SOLVER).message.base_lr
    return lambda: [net.step(rate, 0, job.inputs).loss]


def plan(job: Job) -> Runner:
    """Runs what `compile_plan` left."""
    from caffec import load

    return _model_runner(load(job.scratch / "net.plan", threads=job.threads), job)


def compile_plan(job: Job) -> Runner:
    from caffec import compile

    options = {"precision": "int8", "calibrate": dict(np.load(SAMPLES))} if job.task == "int8" else {}
    compile(NET, weights=WEIGHTS, phase="TEST", **options).save(job.scratch / "net.plan")
    return plan(job)


def reference(job: Job) -> Runner:
    """The net as it is written, on the reference engine, in float64."""
    options = {"optimize": False, "dtype": "float64"}
    if job.task == "loss":
        net = _caffec_net(job.task, **options)
        return lambda: [net.forward(job.inputs).loss]
    from caffec import compile, load

    return _model_runner(load(compile(NET, weights=WEIGHTS, phase="TEST", **options)), job)


def _model_runner(model: Any, job: Job) -> Runner:
    def run() -> list[Any]:
        blobs = model.run(job.inputs)
        return [blobs[name] for name in job.outputs]

    return run


def real_caffe(job: Job) -> Runner:
    import caffe

    task = job.task
    if task == "train":
        solver = caffe.SGDSolver(SOLVER)
        net = solver.net
        net.copy_from(WEIGHTS)
    else:
        net = caffe.Net(NET if task == "infer" else _training_net(task), int(task == "infer"), weights=WEIGHTS)

    def run() -> list[Any]:
        for name, array in job.inputs.items():
            net.blobs[name].data[...] = array
        solver.step(1) if task == "train" else net.forward()
        return [net.blobs[name].data for name in job.outputs]

    return run


def opencv(job: Job) -> Runner:
    import cv2

    cv2.setNumThreads(job.threads)
    net = cv2.dnn.readNetFromCaffe(NET, WEIGHTS)
    # It names a result by its layer, whose name need not be the blob's.
    names = job.outputs if len(job.outputs) > 1 else net.getUnconnectedOutLayersNames()

    def run() -> Any:
        net.setInput(*job.inputs.values())
        return net.forward(names)

    return run


def onnx_runtime(job: Job) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = onnxruntime.InferenceSession(ONNX, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(job.outputs, job.inputs)


def openvino(job: Job) -> Runner:
    from openvino import Core

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": job.threads, "PERFORMANCE_HINT": "LATENCY"}
    model = Core().compile_model(ONNX, "CPU", settings)
    request, ports = model.create_infer_request(), [model.output(name) for name in job.outputs]

    def run() -> list[Any]:
        results = request.infer(job.inputs)
        return [results[port] for port in ports]

    return run


def mnn(job: Job) -> Runner:
    from MNN import expr, nn

    manager = nn.create_runtime_manager(({"backend": 0, "numThread": job.threads, "precision": "high"},))
    module = nn.load_module_from_file(
        MNN_MODEL, list(job.inputs), job.outputs, runtime_manager=manager, shape_mutable=False
    )

    def run() -> list[Any]:
        results = module.forward([expr.const(array, array.shape, expr.NCHW) for array in job.inputs.values()])
        # What `read` gives lives only as long as its variable.
        return [each.read().copy() for each in [expr.convert(result, expr.NCHW) for result in results]]

    return run


def pytorch(job: Job, channels_last: bool) -> Runner:
    import torch

    from benchmarks.torch_net import TorchNet

    torch.set_num_threads(job.threads)
    net = _caffec_net(job.task, optimize=False)
    solver, layout = net.programs.compiler.solver, torch.channels_last if channels_last else torch.contiguous_format
    module = TorchNet(net).to(memory_format=layout)
    optimiser = torch.optim.SGD(module.parameters(), solver.base_lr, solver.momentum, 0, solver.weight_decay)
    tensors = {name: torch.tensor(array) for name, array in job.inputs.items()}
    tensors = {name: x.to(memory_format=layout) if x.ndim == 4 else x for name, x in tensors.items()}
    del net
    _forget_peak_memory()

    def run() -> list[Any]:
        optimiser.zero_grad()
        loss = module.loss(module(tensors))
        loss.backward()
        optimiser.step()
        return [loss.item()]

    return run


PROGRAMS: dict[str, Callable[[Job], Runner]] = {
    "caffec": caffec,
    "compile": compile_plan,
    "plan": plan,
    "reference": reference,
    "Caffe": real_caffe,
    "OpenCV": opencv,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
    "MNN": mnn,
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


def _outputs(run: Runner, job: Job) -> list[Any]:
    """In int8, one array for all the held-out inputs."""
    if job.task != "int8":
        return [np.ravel(output) for output in run()]
    (image,), (held_out,) = job.inputs.values(), np.load(HELD_OUT).values()
    outputs = []
    for each in held_out:
        image[...] = each
        outputs += [output.flatten() for output in run()]
    return [np.concatenate(outputs)]


def main(program: str, task: str, threads: str, scratch: str) -> None:
    names = json.loads(Path("case.json").read_text())["outputs"]
    job = Job(task, dict(np.load("inputs.npz")), names, int(threads), Path(scratch))
    run = PROGRAMS[program](job)
    np.savez(job.scratch / "outputs.npz", *_outputs(run, job))
    for seconds in map(float, sys.stdin):
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline:
            run()
            times.append(time.perf_counter() - start)
        median, mean = statistics.median(times or [0]), statistics.mean(times or [0])
        print(json.dumps({"seconds": median, "mean_seconds": mean, "peak_bytes": _peak_bytes()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
