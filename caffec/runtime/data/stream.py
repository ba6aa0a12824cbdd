"""What the file-backed data layers share: an endless numbered stream of records, dealt out to the ranks."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.ir.net import TRAIN, Layer
from caffec.ir.types import Array, Shape
from caffec.layers.host import HostContext, HostLayer
from caffec.runtime.data.prefetch import Batch, Prefetcher

_DEFAULT_PREFETCH = 4
_MOST_VALUES = 2**31 - 1


@contextmanager
def blamed_on(layer: Layer, *path: str) -> Iterator[None]:
    """Make a diagnostic about a file also name the layer that uses the file."""
    try:
        yield
    except Diagnostic as problem:
        if problem.message.startswith(f"layer {quoted(layer.name)}"):
            raise
        raise Diagnostic(
            problem.code,
            f"layer {quoted(layer.name)}: {problem.message}",
            problem.span or layer.span(*path),
            notes=problem.notes,
            help=problem.help,
        ) from None


def warn_ignored(layer: Layer, block: str, fields: Sequence[str], help: str) -> None:
    message = getattr(layer.message, block)
    for field in fields:
        if message.HasField(field):
            text = f"ignores {block}.{field}, as Caffe does"
            warn(layer.problem("ignored-field", text, block, field, help=help))


def saved_count(layer: Layer, position: dict[str, Any], name: str) -> int:
    count = position.get(name, 0)
    if not isinstance(count, int) or not 0 <= count < 2**62:
        raise layer.problem("bad-position", f"cannot resume from the saved position {count!r}")
    return count


class RecordStream(HostLayer):
    """Records are numbered from 0, on through every epoch. Numbers and seed alone decide a batch."""

    # The field of the layer that holds `source` and `batch_size`.
    block: ClassVar[str]

    def __init__(self, layer: Layer, context: HostContext) -> None:
        super().__init__(layer, context)
        self.param = getattr(layer.message, self.block)
        self.batch_size = int(self.param.batch_size)
        training = layer.phase == TRAIN
        self._rank = context.rank if training else 0
        self._ranks = context.ranks if training else 1
        # How many records all ranks together take in one forward.
        self.step = self.batch_size * self._ranks
        self._consumed = 0
        self._prefetcher = Prefetcher(self.batches_ahead(layer), type(self))

    @classmethod
    def batches_ahead(cls, layer: Layer) -> int:
        return getattr(getattr(layer.message, cls.block), "prefetch", _DEFAULT_PREFETCH)

    @abstractmethod
    def open(self) -> list[Shape]:
        """Check the source, and give the shape of one record's part of each top."""

    @abstractmethod
    def load(self, numbers: Array) -> Batch:
        """The tops for the records with these rising numbers. Calls never overlap."""

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        for field in ("source", "batch_size"):
            if not getattr(self.param, field):
                need = "a source" if field == "source" else "a batch_size of at least 1"
                raise self.layer.problem("missing-field", f"needs {need} in {self.block}", self.block, field)
        # Files are opened as they are needed, perhaps after a script has moved to another folder.
        self.folder = os.getcwd()
        with blamed_on(self.layer, self.block, "source"):
            shapes = [(self.batch_size, *shape) for shape in self.open()]
        if any(np.prod(shape, dtype=float) > _MOST_VALUES for shape in shapes):
            text = f"makes a batch of more than {_MOST_VALUES} values"
            raise self.layer.problem("blob-too-large", text, self.block, "batch_size")
        return shapes[: len(self.layer.tops)]

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        with blamed_on(self.layer, self.block, "source"):
            batch = self._prefetcher.next(self._load_from, self._consumed, self.step)
        self._consumed += self.step
        return batch[: len(self.layer.tops)]

    def upcoming(self) -> list[Array]:
        return self._prefetcher.peek()[: len(self.layer.tops)]

    def _load_from(self, start: int) -> Batch:
        return self.load(np.arange(start + self._rank, start + self.step, self._ranks))

    def position(self) -> dict[str, Any]:
        return {"records": self._consumed}

    def seek(self, position: dict[str, Any]) -> None:
        self._prefetcher.discard()
        self._consumed = saved_count(self.layer, position, "records")

    def close(self) -> None:
        self._prefetcher.discard()
