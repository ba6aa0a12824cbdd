"""The cuDNN engines: convolution by the fastest algorithm that this GPU has been seen to get right.

A fused convolution gives way to a plain one with a map after it, and a plain one to engine `caffe`.
"""

import functools
import json
from collections.abc import Iterator, Sequence

from caffec.backends.cache import cached
from caffec.backends.cuda.context import Call, Context, Fallible
from caffec.backends.cuda.kernels import convolution as own
from caffec.backends.cuda.kernels.engines import all_packed, cudnn, cudnn_nhwc
from caffec.backends.cuda.kernels.trials import Trial
from caffec.backends.cuda.libraries.cudnn import Algorithm, Convolution, Direction
from caffec.backends.cuda.source import VECTOR_BYTES
from caffec.backends.cuda.tensor import Tensor
from caffec.diagnostics import Diagnostic
from caffec.ir import opset
from caffec.ir.graph import Node
from caffec.ir.kernels import Needs
from caffec.ir.layout import Need, channels_last
from caffec.log import logger

_WORKSPACE_BYTES = 1 << 30

DIRECTIONS: dict[type[opset.Op], Direction] = {
    opset.Conv: Direction.FORWARD,
    opset.BiasedConv: Direction.FORWARD,
    opset.ConvDataGrad: Direction.DATA,
    opset.ConvWeightGrad: Direction.FILTER,
}


def accepts(node: Node) -> bool:
    """cuDNN takes no empty tensor, and no window that overhangs the padded image, which Caffe allows."""
    op = node.op
    if not isinstance(op, opset.Convolution) or not all(value.size for value in (*node.inputs, *node.outputs)):
        return False
    size = op.size if isinstance(op, opset.ConvDataGrad) else node.inputs[0].shape[2:]
    axes = zip(size, op.window.pad, op.window.extent, strict=True)
    return 1 <= len(size) <= 3 and all(length + 2 * pad >= extent for length, pad, extent in axes)


def accepts_nhwc(node: Node) -> bool:
    return node.outputs[0].rank == 4 and accepts(node)


def _all_channels_last(node: Node) -> Needs:
    image = Need(channels_last(4), dense=True)
    return [image if value.rank == 4 else Need((0,), dense=True) for value in node.inputs], image


def _convolve(context: Context, op: opset.Convolution, *tensors: Tensor, nhwc: bool) -> Iterator[Call]:
    def fallback() -> Iterator[Call]:
        if isinstance(op, opset.BiasedConv):
            x, w, *addends, y = tensors
            yield from _convolve(context, opset.Conv(op.window, op.groups, op.winograd), x, w, y, nhwc=nhwc)
            yield own.add_bias(op, addends, y)
        else:
            yield from own.convolve(context, op, *tensors)

    title = f"cuDNN's {op.name} of shapes {tensors[0].shape} and {tensors[1].shape}"
    # A slice of a batch can start anywhere, and cuDNN's kernels load whole vectors.
    is_aligned = all(tensor.address % VECTOR_BYTES == 0 for tensor in tensors)
    if is_aligned and (call := _Search(context, op, tensors, nhwc, title).best_call()):
        yield Fallible(context.gpu, title, call, fallback)
        return
    successor = "a convolution and a map take" if isinstance(op, opset.BiasedConv) else "engine caffe takes"
    logger.info("%s cannot be used, so %s over", title, successor)
    yield from fallback()


cudnn.kernel(*DIRECTIONS, accepts=accepts, needs=all_packed)(functools.partial(_convolve, nhwc=False))
cudnn_nhwc.kernel(*DIRECTIONS, accepts=accepts_nhwc, needs=_all_channels_last)(functools.partial(_convolve, nhwc=True))


class _Search:
    """Timings and errors are kept on disk. A failure is not, since it may be for want of memory."""

    def __init__(
        self, context: Context, op: opset.Convolution, tensors: Sequence[Tensor], nhwc: bool, title: str
    ) -> None:
        self._context, self._op, self._tensors, self._title = context, op, tensors, title
        self._gpu = gpu = context.gpu
        self._machine = (gpu.name, gpu.cudnn.version)
        direction, ordered = DIRECTIONS[type(op)], self._in_cudnn_order(tensors)[:3]
        self._convolution = Convolution(
            gpu.cudnn, direction, op.window, op.groups, ordered, context.tf32, op.winograd, nhwc
        )
        # A power of two, so that small changes in free memory do not call for new timings.
        self._limit = min(_WORKSPACE_BYTES, 1 << (gpu.free_bytes() // 8).bit_length())

    def best_call(self) -> Call | None:
        trial = Trial(self._context, self._op, self._tensors)
        # Timings and free memory vary from run to run, so a repeatable run cannot go by them.
        is_fixed = self._context.options.deterministic
        is_only_biased = isinstance(self._op, opset.BiasedConv) and not self._op.relu
        ranked = [] if is_fixed or is_only_biased else self._ranking(trial)
        for algorithm in dict.fromkeys([*ranked, self._convolution.repeatable]):
            try:
                size = self._convolution.workspace_size(algorithm)
                if size is None or size > (_WORKSPACE_BYTES if is_fixed else self._limit):
                    continue
                error = self._error(trial, algorithm, size)
                if error <= trial.tolerance:
                    return self._call(self._context, algorithm, size, self._tensors)
                reason = f"it differs from engine caffe by {error:.1e}, where {trial.tolerance:.1e} is allowed"
            except Diagnostic as problem:
                reason = problem.message
            logger.warning("Algorithm %d for %s gives way: %s", algorithm.number, self._title, reason)
        return None

    def _ranking(self, trial: Trial) -> list[Algorithm]:
        def rank() -> bytes:
            tensors, workspace = self._in_cudnn_order(trial.tensors), self._gpu.allocate(self._limit)
            algorithms = self._convolution.rank_algorithms(tensors, workspace.ptr, self._limit)
            self._gpu.stream.synchronize()
            if not algorithms:
                raise Diagnostic("gpu-library-failed", "no algorithm ran")
            return json.dumps(algorithms).encode()

        try:
            ranking = cached(repr(("ranking", self._machine, self._limit, self._convolution.family)), rank)
        except Diagnostic as problem:
            logger.info("Cannot time %s: %s", self._title, problem.message)
            return []
        return [Algorithm(*each) for each in json.loads(ranking)]

    def _error(self, trial: Trial, algorithm: Algorithm, size: int) -> float:
        def measure() -> bytes:
            return repr(trial.error(functools.partial(self._call, trial.context, algorithm, size))).encode()

        problem = (self._op, len(self._tensors), self._convolution.identity)
        return float(cached(repr(("error", self._machine, problem, algorithm)), measure))

    def _call(self, context: Context, algorithm: Algorithm, size: int, tensors: Sequence[Tensor]) -> Call:
        arguments = (algorithm, self._in_cudnn_order(tensors), context.workspace.take(size), size)
        if isinstance(self._op, opset.BiasedConv):
            return functools.partial(self._convolution.run_biased, self._op.relu, *arguments)
        return functools.partial(self._convolution.run, *arguments)

    def _in_cudnn_order(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        first, second, *addends, result = tensors
        operands = [second, first] if isinstance(self._op, opset.ConvDataGrad) else [first, second]
        return [*operands, result, *addends]
