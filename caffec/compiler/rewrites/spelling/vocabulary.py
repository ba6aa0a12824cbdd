"""Which layer types and fields the reader of a net has."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from caffec import proto
from caffec.diagnostics import Diagnostic, quoted, suggest
from caffec.layers import layer_types
from caffec.proto import Message

BVLC, ALL = "bvlc", "all"

# Those of release 1.0. Clip, Swish and pooling's round_mode came later.
_BVLC_TYPES = frozenset(
    """
    AbsVal Accuracy ArgMax BNLL BatchNorm BatchReindex Bias Concat ContrastiveLoss Convolution Crop Data Deconvolution
    Dropout DummyData ELU Eltwise Embed EuclideanLoss Exp Filter Flatten HDF5Data HDF5Output HingeLoss Im2col ImageData
    InfogainLoss InnerProduct Input LRN LSTM LSTMUnit Log MVN MemoryData MultinomialLogisticLoss PReLU Parameter Pooling
    Power Python RNN ReLU Reduction Reshape SPP Scale Sigmoid SigmoidCrossEntropyLoss Silence Slice Softmax
    SoftmaxWithLoss Split TanH Threshold Tile WindowData
    """.split()  # noqa: SIM905
)
_LATER_FIELDS = {
    ("PoolingParameter", "round_mode"),
    ("LayerParameter", "clip_param"),
    ("LayerParameter", "swish_param"),
}
# A reader makes these itself, from `input:` and wherever a blob has two readers.
_IMPLIED_TYPES = {"Input", "Split"}


@dataclass(frozen=True)
class Vocabulary:
    types: frozenset[str]
    # Otherwise a type of BVLC's has only the fields of release 1.0.
    has_all_fields: bool = False

    @classmethod
    def of(cls, words: Sequence[str]) -> Vocabulary:
        """From names of types, `bvlc` and `all`."""
        known = {BVLC, ALL, *_BVLC_TYPES, *layer_types}
        for word in words or [""]:
            if word not in known:
                advice = suggest(word, known) or f"write {BVLC}, {ALL}, or layer types between commas"
                raise Diagnostic("unknown-layer-type", f"--layers names the unknown type {quoted(word)}", help=advice)
        types = known if ALL in words else {*words, *_IMPLIED_TYPES, *(_BVLC_TYPES if BVLC in words else ())}
        return cls(frozenset(types - {BVLC, ALL}), ALL in words)

    def __contains__(self, layer_type: str) -> bool:
        return layer_type in self.types

    def restricted(self, layer: Message) -> Message:
        """A copy without the fields that the reader lacks."""
        result = type(layer)()
        result.CopyFrom(layer)
        if layer.type in _BVLC_TYPES and not self.has_all_fields:
            for owner, name in list(_foreign_fields(result)):
                owner.ClearField(name)
        return result


@functools.cache
def _bvlc_fields() -> set[tuple[str, str]]:
    messages = proto.bvlc_file().message_type
    return {(message.name, field.name) for message in messages for field in message.field} - _LATER_FIELDS


def _foreign_fields(message: Message) -> Iterator[tuple[Any, str]]:
    for field, value in message.ListFields():
        if (message.DESCRIPTOR.name, field.name) not in _bvlc_fields():
            yield message, field.name
        elif field.message_type:
            for part in value if proto.is_repeated(field) else [value]:
                yield from _foreign_fields(part)
