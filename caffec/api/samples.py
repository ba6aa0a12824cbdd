"""The sample inputs that int8 is calibrated on: arrays, files of them, or a folder of images."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from caffec.api import image_nets
from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.formats.arrays import ARRAY_SUFFIXES, read_arrays
from caffec.formats.files import FilePath
from caffec.ir.types import Array, Shape, shape_text
from caffec.layers import layer_types
from caffec.log import logger
from caffec.runtime.data.preprocessing import Preprocessing, find_images
from caffec.runtime.net import Net

T = TypeVar("T")

# More add time and no accuracy. Of more, so many are taken at even distances.
MAX_SAMPLES = 256


class SampleFiles(NamedTuple):
    """A .npy or .npz file, or a folder of those or of images."""

    path: FilePath
    # For images. If not given, it is that of the net's data layer.
    preprocessing: Preprocessing | None = None


Samples = Mapping[str, ArrayLike] | FilePath | SampleFiles


def sample_batches(
    net: Net, samples: Samples, input_array: Callable[[str, ArrayLike], Array]
) -> list[dict[str, Array]]:
    """Each has the net's own batch size, and zeros for the tops of data layers that are not given, such as labels."""
    sources = {index: host.layer for index, host in net.hosts.layers.items() if not host.layer.bottoms}
    declared = {
        top: x for i, layer in sources.items() for top, x in zip(layer.tops, net.info.top_shapes[i], strict=True)
    }
    if isinstance(samples, str | os.PathLike):
        samples = SampleFiles(samples)
    if isinstance(samples, SampleFiles):
        groups = _read(net, samples, declared)
    elif isinstance(samples, Mapping):
        groups = [samples]
    else:
        advice = f"write calibrate={{{quoted(next(iter(declared), 'data'))}: samples}}"
        raise Diagnostic("bad-input", "the samples must be a dict by blob name, or a path", help=advice)
    first = image_nets.data_layer(net.graph).tops[0]
    needed = [first, *(top for layer in sources.values() if layer_types.get(layer.type).is_input for top in layer.tops)]
    batches = []
    for group in groups:
        arrays = {name: input_array(name, numbers) for name, numbers in group.items()}
        for name in needed:
            if name not in arrays or not arrays[name].size:
                raise Diagnostic("missing-input", f"there are no samples for the input {quoted(name)}")
        batches += _cut(arrays, declared)
    batches = _spread(batches, max(1, MAX_SAMPLES // max(declared[first][:1] or [1])))
    return [{name: np.zeros(shape, np.float32) for name, shape in declared.items()} | batch for batch in batches]


def _cut(arrays: Mapping[str, Array], declared: Mapping[str, Shape]) -> list[dict[str, Array]]:
    """The last batch is filled up with the first samples."""
    sizes = {name: max(declared[name][0], 1) for name, array in arrays.items() if declared[name] and array.ndim}
    counts = {-(-len(arrays[name]) // size) for name, size in sizes.items()}
    if len(counts) > 1:
        shapes = ", ".join(f"{quoted(name)} {shape_text(arrays[name].shape)}" for name in sizes)
        raise Diagnostic("bad-input", f"the inputs have different numbers of samples: {shapes}")
    batches = []
    for number in _spread(list(range(max(counts, default=1))), MAX_SAMPLES):
        rows = {name: range(number * size, (number + 1) * size) for name, size in sizes.items()}
        batches.append({name: x.take(rows[name], 0, mode="wrap") if name in rows else x for name, x in arrays.items()})
    return batches


def _spread(items: list[T], limit: int) -> list[T]:
    return items if len(items) <= limit else [items[number * len(items) // limit] for number in range(limit)]


def _read(net: Net, files: SampleFiles, declared: Mapping[str, Shape]) -> list[Mapping[str, ArrayLike]]:
    path, layer = Path(files.path), image_nets.data_layer(net.graph)
    name = layer.tops[0]
    images, stored = [], [path]
    if path.is_dir():
        images = _spread(list(find_images([path])), MAX_SAMPLES)
        stored = sorted(each for each in path.glob("[!.]*") if each.suffix.lower() in ARRAY_SUFFIXES)
    if bool(images) == bool(stored):
        message = f"{quoted(os.fspath(path))} holds {'both images and' if images else 'neither images nor'} arrays"
        raise Diagnostic("bad-input", message, help="give a folder of images, or .npy or .npz files")
    if images:
        reader = (files.preprocessing or Preprocessing.choose(layer)).for_input(declared[name][1:])
        for line in reader.describe():
            logger.info("%s", line)
        inputs, outcomes = reader.read(images)
        for _, outcome in outcomes:
            if isinstance(outcome, Diagnostic):
                warn(outcome)
        return [{name: inputs}]

    def with_batch_axis(blob: str, array: Array) -> tuple[str, Array]:
        return blob, array[None] if array.ndim + 1 == len(declared.get(blob, ())) else array

    contents = map(read_arrays, _spread(stored, MAX_SAMPLES))
    return [dict(with_batch_axis(key or name, array) for key, array in each.items()) for each in contents]
