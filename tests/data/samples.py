"""Small data sets, written into the working folder, and layers that read them."""

import struct
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from caffec.grammar import parse_text
from caffec.ir.net import Layer
from caffec.layers.host import HostContext
from caffec.proto import message_class
from caffec.runtime.data import sources
from caffec.runtime.data.datums import serialize_array
from caffec.runtime.data.writer import create_database

TOPS = 'top: "data" top: "label"'


def make(text, phase="TEST", bottoms=(), **context):
    """A layer that is set up, with its tops' shapes as `shapes`."""
    document = parse_text(f'name: "feed" {text}', "LayerParameter")
    layer = Layer.of(document.message, document.origin, phase)
    source = sources.get(layer.type)(layer, HostContext(**context))
    source.shapes = source.setup(bottoms)
    return source


def layer_text(kind, fields, transform="", tops=TOPS):
    block = {"Data": "data", "ImageData": "image_data", "WindowData": "window_data", "HDF5Data": "hdf5_data"}
    transform = transform and f"transform_param {{ {transform} }}"
    return f'type: "{kind}" {tops} {block[kind]}_param {{ {fields} }} {transform}'


def data_layer(fields="batch_size: 2", transform="", **settings):
    return make(layer_text("Data", f'source: "db" {fields}', transform), **settings)


def labels(source, batches=1):
    return [int(label) for _ in range(batches) for label in source.forward([])[1].ravel()]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write_records(values, path="db", backend="lmdb"):
    with create_database(path, backend) as database:
        for number, value in enumerate(values):
            database.put(f"key{number:03d}", value)


def write_arrays(arrays, path="db", backend="lmdb"):
    write_records([serialize_array(array, label=n) for n, array in enumerate(arrays)], path, backend)


def write_mean(array, path="mean.binaryproto"):
    channels, height, width = array.shape
    blob = message_class("BlobProto")(num=1, channels=channels, height=height, width=width)
    blob.data.extend(array.ravel().tolist())
    Path(path).write_bytes(blob.SerializeToString())


def write_images(count=5, height=12, width=15):
    """`images/N.png` and `list.txt`, in which image N has label N."""
    Path("images").mkdir(exist_ok=True)
    for number in range(count):
        Image.fromarray(noise(height, width, 3, seed=number)).save(f"images/{number}.png")
    Path("list.txt").write_text("".join(f"images/{number}.png {number}\n" for number in range(count)))


def write_windows(windows, path="windows.txt"):
    Path(path).write_text(f"# 0\nimages/0.png\n3\n12\n15\n{len(windows)}\n" + "\n".join(windows) + "\n")


def write_hdf5(row_counts=(3, 4), **storage):
    """Row N of all the files together has label N and data [[N, N, N], [N, N, N]]."""
    first = 0
    for index, count in enumerate(row_counts):
        numbers = np.arange(first, first + count)
        with h5py.File(f"{index}.h5", "w") as file:
            file.create_dataset("data", data=numbers[:, None, None] * np.ones((2, 3)), **storage)
            file["label"] = numbers
        first += count
    Path("files.txt").write_text("".join(f"{index}.h5\n" for index in range(len(row_counts))))


def write_idx(path, array):
    Path(path).write_bytes(struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes())


def folder_contents(path):
    return {file.name: file.read_bytes() for file in Path(path).iterdir()}
