"""Small nets and weights files, written to the working directory."""

from pathlib import Path

import numpy as np

import caffe


def input_layer(name, *shape):
    return f'layer {{ name: "{name}" type: "Input" top: "{name}" input_param {{ shape {{ dim: {list(shape)} }} }} }}\n'


def layer(top, kind, bottoms, fields=""):
    ends = " ".join(f'bottom: "{name}"' for name in bottoms.split())
    return f'layer {{ name: "{top}" type: "{kind}" {ends} top: "{top}" {fields} }}\n'


def prototxt(text):
    Path("net.prototxt").write_text(text)
    return "net.prototxt"


def caffemodel(**layers):
    net = caffe.proto.caffe_pb2.NetParameter()
    for name, arrays in layers.items():
        net.layer.add(name=name, blobs=[caffe.io.array_to_blobproto(np.asarray(each)) for each in arrays])
    Path("net.caffemodel").write_bytes(net.SerializeToString())
    return "net.caffemodel"


def open_net(text, phase=caffe.TEST, **options):
    return caffe.Net(prototxt(text), phase, **options)
