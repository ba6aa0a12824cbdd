"""What the file-backed data layers share: a place in a stream of records, which can be saved and restored."""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape
from caffec.layers.host import HostContext, HostLayer
from caffec.runtime.data.draws import Seeds
from caffec.runtime.data.loader import BatchReader, Loader

_DEFAULT_PREFETCH = 4
_MAX_VALUES = 2**31 - 1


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
            warn_ignored_at(layer, block, field, help=help)


def warn_ignored_at(layer: Layer, *path: str | int, help: str) -> None:
    names = [name for name in path if isinstance(name, str)]
    warn(layer.problem("ignored-field", f"ignores {'.'.join(names[-2:])}, as Caffe does", *path, help=help))


def saved_count(layer: Layer, position: dict[str, Any], name: str) -> int:
    count = position.get(name, 0)
    if not isinstance(count, int) or not 0 <= count < 2**62:
        raise layer.problem("bad-position", f"cannot resume from the saved position {count!r}")
    return count


class ImageReader(BatchReader):
    """One whose first top can be `ByteImages`."""

    sends_bytes = False


class RecordStream(HostLayer):
    """Its place is a record number and the seeds. The loader follows, so moving it costs nothing until a forward."""

    reader_type: ClassVar[type[BatchReader]]

    def __init__(self, layer: Layer, context: HostContext) -> None:
        super().__init__(layer, context)
        self._consumed = 0
        self._seeds = self._initial_seeds = Seeds.of(context.seed)
        self._loader: Loader | None = None
        self._sends_bytes = False

    @classmethod
    def batches_ahead(cls, layer: Layer) -> int:
        return getattr(getattr(layer.message, cls.reader_type.block), "prefetch", _DEFAULT_PREFETCH)

    def _blamed(self) -> AbstractContextManager[None]:
        return blamed_on(self.layer, self.reader_type.block, "source")

    def setup(self, bottoms: Sequence[Shape]) -> list[Shape]:
        loader = self._open()
        return loader.reader.top_shapes(loader.shapes)[: len(self.layer.tops)]

    def _open(self) -> Loader:
        self.close()
        reader = self.reader_type(self.layer, self.context)
        for field in ("source", "batch_size"):
            if not getattr(reader.param, field):
                need = "a source" if field == "source" else "a batch_size of at least 1"
                raise self.layer.problem("missing-field", f"needs {need} in {reader.block}", reader.block, field)
        with self._blamed():
            loader = Loader(reader, self._seeds, self.batches_ahead(self.layer))
        if any(reader.batch_size * math.prod(shape) > _MAX_VALUES for shape in loader.shapes):
            text = f"makes a batch of more than {_MAX_VALUES} values"
            raise self.layer.problem("blob-too-large", text, reader.block, "batch_size")
        self._stop_loader = weakref.finalize(self, loader.stop)
        self._loader = loader
        self.send_bytes(self._sends_bytes)
        return loader

    def send_bytes(self, wanted: bool) -> None:
        """It applies to the batches that are yet to be loaded."""
        self._sends_bytes = wanted
        if self._loader and isinstance(self._loader.reader, ImageReader):
            self._loader.reader.sends_bytes = wanted

    def forward(self, bottoms: Sequence[Array]) -> list[Array]:
        loader = self._loader or self._open()
        with self._blamed():
            batch = loader.take(self._consumed, self._seeds)
        self._consumed += loader.reader.step
        return batch[: len(self.layer.tops)]

    def prefetched(self) -> list[Array]:
        return self._loader.peek(self._consumed, self._seeds)[: len(self.layer.tops)] if self._loader else []

    def position(self) -> dict[str, Any]:
        if self._seeds == self._initial_seeds == Seeds.of(self.context.seed):
            return {"records": self._consumed}
        return {"records": self._consumed, "seeds": list(self._seeds)}

    def seek(self, position: dict[str, Any]) -> None:
        seeds = position.get("seeds", list(Seeds.of(self.context.seed)))
        if not isinstance(seeds, list) or [type(seed) for seed in seeds] != [int] * len(Seeds._fields):
            raise self.layer.problem("bad-position", f"cannot resume from the saved seeds {seeds!r}")
        self._consumed, self._seeds = saved_count(self.layer, position, "records"), Seeds(*seeds)

    def reseed(self, context: HostContext) -> None:
        """Draw with the new seed from the next batch on. The epoch that is under way keeps its order."""
        self.context = context
        if not self._loader:
            self._seeds = Seeds.of(context.seed)
            return
        self._loader.stop()
        with self._blamed(), self._loader.reader.lock:
            start = self._loader.reader.epoch_start(self._consumed, self._seeds)
        self._seeds = Seeds(self._seeds.first, self._seeds.of_epoch(start), self._consumed, context.seed)

    def close(self) -> None:
        if self._loader:
            self._loader = None
            self._stop_loader()
