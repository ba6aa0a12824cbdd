"""Non-maximum suppression: the candidates are ranked side by side, and then a block takes each class of each image."""

from collections.abc import Iterator

from caffec.backends.cuda.context import Call, Context
from caffec.backends.cuda.kernels.engines import caffe, row_major_result
from caffec.backends.cuda.source import Source
from caffec.backends.cuda.tensor import Tensor
from caffec.ir.vision import NMS

_SUPPRESSING_THREADS = 64


@caffe.kernel(NMS, needs=row_major_result)
def nms(context: Context, op: NMS, boxes: Tensor, scores: Tensor, out: Tensor) -> Iterator[Call]:
    ranked = context.scratch((*scores.shape[:2], op.top_k), "int32")
    yield _clear(ranked, scores.dtype)
    yield _clear(out, scores.dtype)
    yield _rank(op, scores, ranked)
    yield _suppress(op, boxes, ranked, out)


def _clear(indices: Tensor, dtype: str) -> Call:
    source = Source("nms_clear", dtype)
    place = source.thread_per_position(indices.shape)
    source.emit(f"{source.element('indices', indices, place)} = -1;")
    return source.launch()


def _rank(op: NMS, scores: Tensor, ranked: Tensor) -> Call:
    """Each score above the threshold counts those that beat it."""
    source = Source("nms_rank", scores.dtype)
    image, label, own = source.thread_per_position(scores.shape)
    top_k, count = source.integer("top_k", op.top_k), source.integer("count", scores.shape[2])
    source.emit(
        f"const T mine = {source.element('scores', scores, [image, label, own])};",
        f"if (!(mine > {source.real('score_threshold', op.score_threshold)})) return;",
        "int rank = 0;",
        f"for (int other = 0; other < {count} && rank < {top_k}; ++other) {{",
        f"const T theirs = {source.element('scores', scores, [image, label, 'other'])};",
        f"rank += theirs > mine || (theirs == mine && other < {own});",
        "}",
        f"if (rank < {top_k}) {source.element('ranked', ranked, [image, label, 'rank'])} = {own};",
    )
    return source.launch()


def _suppress(op: NMS, boxes: Tensor, ranked: Tensor, out: Tensor) -> Call:
    """The threads of a block share out the kept boxes with which each candidate is compared."""
    source = Source("nms_suppress", boxes.dtype)
    image, label = source.unravel("blockIdx.x", "i", out.shape[:2])

    def declare_box(name: str, index: str) -> None:
        corners = ", ".join(source.element("boxes", boxes, [image, index, str(corner)]) for corner in range(4))
        source.emit(f"const T {name}[4] = {{{corners}}};")

    top_k, capacity = source.integer("top_k", op.top_k), source.integer("capacity", op.capacity)
    source.emit(
        "__shared__ int last_suppressed;",
        "if (threadIdx.x == 0) last_suppressed = -1;",
        "__syncthreads();",
        f"T threshold = {source.real('overlap_threshold', op.overlap_threshold)};",
        f"for (int rank = 0, kept = 0; rank < {top_k} && kept < {capacity}; ++rank) {{",
        f"const int candidate = {source.element('ranked', ranked, [image, label, 'rank'])};",
        "if (candidate < 0) break;",
    )
    declare_box("a", "candidate")
    source.emit("for (int slot = threadIdx.x; slot < kept; slot += blockDim.x) {")
    declare_box("b", source.element("out", out, [image, label, "slot"]))
    source.emit(
        "const T width = (b[2] < a[2] ? b[2] : a[2]) - (a[0] < b[0] ? b[0] : a[0]);",
        "const T height = (b[3] < a[3] ? b[3] : a[3]) - (a[1] < b[1] ? b[1] : a[1]);",
        "const T both = width * height, either = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - both;",
        "if (!((width > 0 && height > 0 ? both / either : 0) <= threshold)) last_suppressed = rank;",
        "}",
        "__syncthreads();",
        "if (last_suppressed != rank) {",
        f"if (threadIdx.x == 0) {source.element('out', out, [image, label, 'kept'])} = candidate;",
        "++kept;",
        f"if (threshold > (T)0.5) threshold *= {source.real('eta', op.eta)};",
        "}",
        "__syncthreads();",
        "}",
    )
    return source.launch((out.shape[0] * out.shape[1],), _SUPPRESSING_THREADS)
