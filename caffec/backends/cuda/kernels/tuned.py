"""Engine `cudnn`: convolution by the algorithm that was fastest when this GPU first met it."""

import functools
import json
from collections.abc import Iterator

from caffec.backends.cache import cached
from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.gpu import Gpu
from caffec.backends.cuda.kernels.engines import all_packed, caffe, cudnn
from caffec.backends.cuda.libraries.cudnn import REPEATABLE, Convolution, Direction
from caffec.backends.cuda.source import VECTOR_BYTES
from caffec.backends.cuda.tensor import Tensor
from caffec.ir import opset
from caffec.ir.graph import Node
from caffec.log import logger

_WORKSPACE_BYTES = 1 << 30

_DIRECTIONS: dict[type[opset.Op], Direction] = {
    opset.Conv: Direction.FORWARD,
    opset.ConvDataGrad: Direction.DATA,
    opset.ConvWeightGrad: Direction.FILTER,
}


def _accepts(node: Node) -> bool:
    """cuDNN takes no empty tensor, and no window that overhangs the padded image, which Caffe allows."""
    op = node.op
    if not isinstance(op, opset.Convolution) or not all(value.size for value in (*node.inputs, *node.outputs)):
        return False
    size = op.size if isinstance(op, opset.ConvDataGrad) else node.inputs[0].shape[2:]
    axes = zip(size, op.window.pad, op.window.extent, strict=True)
    return 1 <= len(size) <= 3 and all(length + 2 * pad >= extent for length, pad, extent in axes)


@cudnn.kernel(*_DIRECTIONS, accepts=_accepts, needs=all_packed)
def convolve(context: Context, op: opset.Convolution, first: Tensor, second: Tensor, result: Tensor) -> Iterator[Call]:
    gpu, direction = context.gpu, _DIRECTIONS[type(op)]
    tensors = (second, first, result) if direction is Direction.DATA else (first, second, result)
    # A slice of a batch can start anywhere, and cuDNN's kernels load whole vectors.
    if all(tensor.address % VECTOR_BYTES == 0 for tensor in tensors):
        convolution = Convolution(gpu.cudnn, direction, op.window, op.groups, tensors, context.tf32, op.winograd)
        # Timings vary from run to run, so a repeatable run cannot go by them.
        algorithm = REPEATABLE[direction] if context.options.deterministic else _fastest(gpu, convolution)
        size = None if algorithm is None else convolution.workspace_size(algorithm)
        if algorithm is not None and size is not None and size <= _WORKSPACE_BYTES:
            yield functools.partial(convolution.run, algorithm, context.workspace.take(size), size)
            return
    logger.info("cuDNN cannot run %s on shapes %s and %s; engine caffe does", op.name, first.shape, second.shape)
    yield from caffe.kernels.get(op.name).bind(context, op, first, second, result)


def _fastest(gpu: Gpu, convolution: Convolution) -> int | None:
    # A power of two, so that small changes in free memory do not call for new timings.
    limit = min(_WORKSPACE_BYTES, 1 << (gpu.free_bytes() // 8).bit_length())

    def tune() -> bytes:
        result = convolution.result
        spare, workspace = gpu.allocate(result.size * result.itemsize), gpu.allocate(limit)
        algorithm = convolution.fastest_algorithm(spare.ptr, workspace.ptr, limit)
        gpu.stream.synchronize()
        return json.dumps(algorithm).encode()

    algorithm: int | None = json.loads(cached(repr((gpu.name, gpu.cudnn.version, limit, convolution.identity)), tune))
    return algorithm
