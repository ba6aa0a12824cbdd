"""A net while it is being spelt. Layers are added freely; those that no output needs are never written."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from caffec import proto
from caffec.compiler.rewrites.spelling.refusals import Unspellable, first_of
from caffec.compiler.rewrites.spelling.vocabulary import Vocabulary
from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.formats.weights import LayerWeights
from caffec.ir.net import MAX_ELEMENTS
from caffec.ir.types import Array, Shape, shape_text
from caffec.proto import Message


class Names:
    """Gives out each name once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(["", *taken], 1)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 1
        return name


@dataclass(eq=False)
class Blob:
    draft: Draft = field(repr=False)
    shape: Shape
    producer: DraftLayer | None = field(default=None, repr=False)
    # What to call it, if it has a name of its own.
    name: str = ""
    # Whether finite inputs keep it finite, short of overflow in sums and products.
    is_finite: bool = True
    # Whether it holds only 0 and 1.
    is_truth: bool = False
    # How it follows from earlier blobs, as (function, *operands), so that a later spelling can take in this one.
    recipe: tuple[Any, ...] = field(default=(), repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class DraftLayer:
    message: Message
    bottoms: Sequence[Blob]
    arrays: list[Array]
    # The operator or layer that it helps to spell.
    label: str
    tops: list[Blob] = field(default_factory=list)

    @property
    def learns(self) -> bool:
        return bool(self.arrays) and not self.message.param


class Draft:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.layers: list[DraftLayer] = []
        # Given to the layers added next.
        self.label = ""
        # Results that several readers can share.
        self.known: dict[Hashable, Blob] = {}

    def add(
        self,
        layer_type: str,
        bottoms: Sequence[Blob],
        shapes: Sequence[Shape],
        arrays: Sequence[Array] = (),
        learns: bool = False,
        **fields: Any,
    ) -> list[Blob]:
        """A layer's tops. Unless it `learns`, its arrays are part of the spelling, which training must leave alone."""
        if layer_type not in self.vocabulary:
            raise Unspellable(f"needs a layer of type {layer_type}", missing=layer_type)
        for shape in [*shapes, *(array.shape for array in arrays)]:
            if not 0 < math.prod(shape) <= MAX_ELEMENTS:
                raise Unspellable(f"needs a blob of shape {shape_text(shape)}, which Caffe cannot hold")
        message = proto.new("LayerParameter", type=layer_type, **fields)
        for _ in () if learns else arrays:
            message.param.add(lr_mult=0, decay_mult=0)
        layer = DraftLayer(message, bottoms, [np.array(array, np.float32, order="C") for array in arrays], self.label)
        is_finite = all(x.is_finite for x in bottoms) and all(np.isfinite(array).all() for array in layer.arrays)
        layer.tops = [Blob(self, tuple(shape), layer, is_finite=is_finite) for shape in shapes]
        self.layers.append(layer)
        return layer.tops

    def finish(self, outputs: Mapping[str, Blob], blob_names: Names, layer_names: Names) -> list[LayerWeights]:
        """The layers that the outputs need, each output a top that none of them reads.

        The outputs' names, and those of the blobs that no layer here produces, must be taken already in `blob_names`.
        """
        read = {x for layer in self._needed(outputs.values()) for x in layer.bottoms}
        uses, names = Counter(outputs.values()), dict[Blob, str]()
        for name, x in outputs.items():
            self.label = x.producer.label if x.producer else self.label
            names[copied(x) if x in read or uses[x] > 1 or x.producer is None else x] = name
        layers = _with_biases_merged(self._needed(names))
        for layer, wanted in zip(layers, _layer_names(layers), strict=True):
            message = layer.message
            message.name = layer_names.fresh(wanted)
            for top in layer.tops:
                if top not in names:
                    names[top] = blob_names.fresh(top.name or message.name)
            message.bottom.extend(names[x] if x.producer else x.name for x in layer.bottoms)
            message.top.extend(names[top] for top in layer.tops)
        return [LayerWeights(layer.message, layer.arrays) for layer in layers]

    def _needed(self, results: Iterable[Blob]) -> list[DraftLayer]:
        live, layers = set(results), []
        for layer in reversed(self.layers):
            if live.intersection(layer.tops):
                live.update(layer.bottoms)
                layers.append(layer)
        return layers[::-1]


def unary(layer_type: str, x: Blob, shape: Shape | None = None, *arrays: Array, **fields: Any) -> Blob:
    """The top of a layer with one bottom, by default of the same shape."""
    return x.draft.add(layer_type, [x], [x.shape if shape is None else shape], arrays, **fields)[0]


def copied(x: Blob) -> Blob:
    return first_of(lambda: unary("Power", x), lambda: unary("Split", x))


def _with_biases_merged(layers: list[DraftLayer]) -> list[DraftLayer]:
    """A Bias goes into the product or the Scale before it, where nothing else reads what is between them."""
    readers = Counter(x for layer in layers for x in layer.bottoms)
    merged = []
    for layer in layers:
        is_bias = layer.message.type == "Bias" and layer.arrays and readers[layer.bottoms[0]] == 1
        before = layer.bottoms[0].producer if is_bias else None
        block = _bias_block(before, layer) if before and len(before.arrays) == 1 else None
        if before is None or block is None:
            merged.append(layer)
            continue
        block.bias_term = True
        before.message.param.extend(list(before.message.param))
        before.arrays += layer.arrays
        before.tops = layer.tops
    return merged


def _bias_block(before: DraftLayer, bias: DraftLayer) -> Message | None:
    """The settings of `before`, if its own bias would lie along the same axes."""
    message, axes = before.message, (bias.message.bias_param.axis, bias.message.bias_param.num_axes)
    if message.type == "Scale" and axes == (message.scale_param.axis, message.scale_param.num_axes):
        return message.scale_param
    if message.type == "InnerProduct" and axes == (message.inner_product_param.axis, 1):
        return message.inner_product_param
    if message.type in ("Convolution", "Deconvolution") and axes == (1, 1):
        return message.convolution_param
    return None


def _layer_names(layers: Sequence[DraftLayer]) -> list[str]:
    """Of the layers with one label, the first that learns is called by it, or else the last."""
    owners = {layer.label: layer for layer in itertools.chain(layers, (x for x in reversed(layers) if x.learns))}
    return [x.label if owners[x.label] is x else f"{x.label}_{x.message.type.lower()}" for x in layers]


def unread(layers: Iterable[Message]) -> list[str]:
    """The blobs that Caffe takes for a net's outputs."""
    names: dict[str, None] = {}
    for layer in layers:
        for name in layer.bottom:
            names.pop(name, None)
        names.update(dict.fromkeys(layer.top))
    return list(names)


def silenced(
    layers: Sequence[LayerWeights], outputs: Iterable[str], vocabulary: Vocabulary, names: Names
) -> list[LayerWeights]:
    """The layers, and a Silence for the blobs that Caffe would take for further outputs."""
    wanted = set(outputs)
    strays = [name for name in unread(layer.message for layer in layers) if name not in wanted]
    if strays and "Silence" in vocabulary:
        silence = proto.new("LayerParameter", name=names.fresh("unused"), type="Silence", bottom=strays)
        return [*layers, LayerWeights(silence)]
    if strays:
        text = f"without a Silence layer, the unused {', '.join(map(quoted, strays))} count as outputs too"
        warn(Diagnostic("extra-outputs", text))
    return list(layers)
