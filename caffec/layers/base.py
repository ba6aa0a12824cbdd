"""The layer registry, and what a layer function returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from caffec import registry
from caffec.ir.graph import Value
from caffec.ir.net import Layer
from caffec.ir.types import Array, Shape
from caffec.layers.geometry import Geometry, pointwise
from caffec.layers.host import HostLayer
from caffec.proto import Message
from caffec.registry import Registry

Gradients = Value | Sequence[Value | None] | None
# An exact number, or the least and the most, with None for no limit.
Count = int | tuple[int, int | None]


@dataclass(frozen=True)
class Expansion:
    """A layer's tops, and how to differentiate them.

    `backward` runs at compile time. It takes one gradient per top and returns one per bottom and then one
    per param; None, or a short list, means no gradient. Gradients that nobody needs cost nothing.
    """

    tops: Value | Sequence[Value] = ()
    backward: Callable[..., Gradients] | None = None


@dataclass(frozen=True)
class LayerType:
    name: str
    bottoms: Count = 1
    tops: Count = 1
    # The parameter blocks that it reads. Any other block draws a warning.
    blocks: tuple[str, ...] = ()
    # Its first top weighs 1 in the loss unless told otherwise, and need not be named.
    loss: bool = False
    # Whether Caffe's forward pass is right when a top overwrites its bottom.
    in_place: bool = False
    # Whether, in Caffe, the tops of a layer with these numbers of bottoms and tops are its bottom's storage.
    shares_storage: Callable[[int, int], bool] = lambda bottoms, tops: False
    # Whether an `lr_mult` on a blob that is not learnable counts as 0, where it would be an error.
    overrides_lr_mult: bool = False
    # Where its tops' pixels lie over its first bottom's, given its message; None if they do not. Read `geometry_of`.
    geometry: Callable[[Message], Geometry | None] | None = None
    # Turns the arrays that a fork stored for a layer into those that it has here, given the shapes of those.
    # Their number stays, and arrays that it does not recognise come back as they are.
    adapt_weights: Callable[[Layer, Sequence[Array], Sequence[Shape]], Sequence[Array]] | None = None
    # What Caffe's forward pass leaves in one of a layer's learnable blobs, given that blob. The update starts from it.
    overwrites_params: Callable[[Layer, Value], Value] = lambda layer, blob: blob
    # Spells a layer for other readers, in BVLC's layers where it can, with nothing left for its neighbours to decide.
    # It is given a copy of the message to edit and its bottoms' shapes. The first layer that it gives has the weights.
    spell: Callable[[Layer, Message, Sequence[Shape]], Sequence[Message]] | None = None
    # Whether its function can be run on sizes that are left free (`ir.sizes`): it uses them only through Python's
    # operators and `math`. One program then serves many input shapes; otherwise each new shape is compiled again.
    any_size: bool = False
    # The blobs that Caffe's backward pass reads as they are by then, and so sees edits to. For all else it goes by
    # what it put aside going forward.
    backward_reads: Callable[[Layer], Sequence[str]] = lambda layer: ()
    # Whether a top holds the place of a maximum, which rounding decides in a near tie.
    gives_places: Callable[[Layer], bool] = lambda layer: False
    # Whether Caffe runs it as a net of its own. Its backward pass then keeps every intermediate result, whatever is
    # edited, and gives even frozen params their gradients.
    is_subnet: bool = False
    # Whether it only brings data in: it reads nothing of the net, and runs none of the user's code.
    is_source: bool = False
    # Whether running it changes files, so that a check must not.
    writes_files: bool = False
    # Whether its tops are the net's inputs, which the caller is to give.
    is_input: bool = False
    # Whether the prototxt gives its tops' shapes. Those that the caller gives then replace them.
    declares_shapes: bool = False
    # Whether its tops' shapes depend on the data. For other host layers that is found out when it first happens.
    resizes: bool = False
    # The engines that suit a layer better than its backend's usual one, best first. It may raise a diagnostic.
    engines: Callable[[Layer], Sequence[str]] = lambda layer: ()
    # If its first blob is a filter or a matrix that its input goes through: the block with that `weight_filler`.
    filter_block: str | None = None
    # How many of its first bottoms give its tops their values, if the others give only shapes, regions or indices.
    value_bottoms: int | None = None
    # One of these two says what it does. With neither it is a data layer, which `runtime.data` implements.
    expand: Callable[..., Expansion] | None = None
    host: type[HostLayer] | None = None
    # A host layer whose one top is a table, in ops, for programs that run without Python. `function(site, *bottoms)`
    # gives the table with as many rows as it can ever have, and the number of the first ones that count.
    bounded: Callable[..., tuple[Value, Value]] | None = None

    def geometry_of(self, message: Message) -> Geometry | None:
        """A type whose ops can run in place keeps every pixel where it is, and need not say so."""
        if self.geometry:
            return self.geometry(message)
        return pointwise(message) if self.in_place and self.expand else None


# The usual values of `backward_reads`.


def all_bottoms(layer: Layer) -> Sequence[str]:
    return layer.bottoms


def all_tops(layer: Layer) -> Sequence[str]:
    return layer.tops


def all_blobs(layer: Layer) -> Sequence[str]:
    return list(dict.fromkeys([*layer.bottoms, *layer.tops]))


def later_bottoms(layer: Layer) -> Sequence[str]:
    """A loss reads its labels again, but not its scores."""
    return layer.bottoms[1:]


def separate_bottoms(layer: Layer) -> Sequence[str]:
    """For layers that keep a copy of a bottom that they overwrite."""
    return [name for name in layer.bottoms if name not in layer.tops]


def reshape_vectors(layer: Layer, arrays: Sequence[Array], shapes: Sequence[Shape]) -> Sequence[Array]:
    """An `adapt_weights` for blobs with a number for each channel, which forks give 1, 2 or 4 axes."""
    if len(arrays) != len(shapes):
        return arrays
    return [
        array.reshape(shape) if array.squeeze().shape == tuple(size for size in shape if size != 1) else array
        for array, shape in zip(arrays, shapes, strict=True)
    ]


layer_types: Registry[LayerType] = registry.layer_types

F = TypeVar("F", bound=Callable[..., Expansion])
H = TypeVar("H", bound=type[HostLayer])


def _is_from_fork(implementation: object) -> bool:
    return implementation.__module__.startswith("caffec.layers.forks.")


def layer(name: str, **traits: Any) -> Callable[[F], F]:
    """Register `function(site, *bottoms) -> Expansion`. The traits are those of `LayerType`."""

    def register(function: F) -> F:
        layer_types.add(name, LayerType(name, expand=function, **traits), replaceable=_is_from_fork(function))
        return function

    return register


def host_layer(name: str, **traits: Any) -> Callable[[H], H]:
    """Register a `HostLayer` class."""

    def register(cls: H) -> H:
        layer_types.add(name, LayerType(name, host=cls, **traits), replaceable=_is_from_fork(cls))
        return cls

    return register
