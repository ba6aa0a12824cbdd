"""A random net while it is being drawn."""

import math
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Blob:
    name: str
    shape: tuple
    # Whether Caffe still gets the gradients right if the next layer overwrites it.
    disposable: bool = False
    producer: str = "Input"
    read: bool = False
    weighted: bool = False

    @property
    def rank(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)


def text_of(fields):
    """Prototxt for a dict, in which a list is a repeated field and None an absent one."""
    parts = []
    for name, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                parts.append(f"{name} {{ {text_of(value)} }}")
            elif value is not None:
                parts.append(f"{name}: {str(value).lower() if isinstance(value, bool) else value}")
    return " ".join(parts)


@dataclass
class Draft:
    random: np.random.Generator
    phase: str
    force_backward: bool
    # Whether to keep clear of Caffe's faults and of its random numbers, so that it can serve as the oracle.
    caffe_is_oracle: bool
    lines: list = field(default_factory=list)
    blobs: list = field(default_factory=list)
    feed: dict = field(default_factory=dict)
    # The blobs that go into losses.
    observed: list = field(default_factory=list)
    # For each layer whose params have names: its bottom's shape, its top's, its type and its fields.
    shareable: list = field(default_factory=list)

    @property
    def text(self):
        return "\n".join([text_of({"force_backward": self.force_backward}), *self.lines])

    def chance(self, probability=0.5):
        return bool(self.random.random() < probability)

    def number(self, least, most):
        return int(self.random.integers(least, most + 1))

    def one_of(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def axis(self, axis, blob):
        """Sometimes counted from the end."""
        return axis - blob.rank if self.chance(0.3) else axis

    def input(self, numbers):
        blob = Blob(f"input{len(self.feed)}", numbers.shape)
        self.feed[blob.name] = numbers.astype(np.float32)
        self._write("Input", [], [blob], {"input_param": {"shape": {"dim": list(blob.shape)}}})
        return blob

    def normal(self, shape):
        return self.input(self.random.standard_normal(shape))

    def add_many(self, kind, bottoms, shapes, disposable=False, **fields):
        tops = [
            Blob(f"blob{len(self.lines)}_{index}", tuple(shape), disposable, kind) for index, shape in enumerate(shapes)
        ]
        self._write(kind, bottoms, tops, fields)
        self.blobs += tops
        return tops

    def add(self, kind, bottoms, shape, disposable=False, **fields):
        return self.add_many(kind, bottoms, [shape], disposable, **fields)[0]

    def add_elementwise(self, kind, x, disposable=False, in_place_is_right=True, **fields):
        """In place, more often than not, where that is allowed."""
        allowed = not (x.read or x.weighted) and ((x.disposable and in_place_is_right) or not self.caffe_is_oracle)
        if not (allowed and self.chance(0.7)):
            return self.add(kind, [x], x.shape, disposable, **fields)
        self._write(kind, [x], [x], fields)
        x.read, x.disposable = False, disposable
        return x

    def add_loss(self, kind, bottoms, **fields):
        tops = [Blob(f"loss{len(self.lines)}", ())]
        self._write(kind, bottoms, tops, {"loss_weight": self.one_of(None, 0.5, 2), **fields})
        self.observed += [bottoms[0].name, tops[0].name]

    def _write(self, kind, bottoms, tops, fields):
        for blob in bottoms:
            blob.read = True
        ends = {"bottom": [f'"{blob.name}"' for blob in bottoms], "top": [f'"{blob.name}"' for blob in tops]}
        self.lines.append(
            text_of({"layer": {"name": f'"layer{len(self.lines)}"', "type": f'"{kind}"', **ends, **fields}})
        )
