"""The jobs that `benchmarks.jobs` times, as users write them: `python job_scripts.py JOB VARIANT CORPUS`.

Real Caffe's Python 3.8 runs this file too. Each job sets itself up in the working folder, and gives what is timed.
"""

import json
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np

_REPEATS = 5
_MSRA = {"type": "msra"}
_random = np.random.RandomState(0)

_PASSING_LAYER = """
import caffe
import numpy as np

class Passing(caffe.Layer):
    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        np.copyto(top[0].data, bottom[0].data)

    def backward(self, top, propagate_down, bottom):
        np.copyto(bottom[0].diff, top[0].diff)
"""


def _specify(**inputs):
    import caffe

    spec = caffe.NetSpec()
    for name, shape in inputs.items():
        spec[name] = caffe.layers.Input(shape={"dim": shape})
    return spec, caffe.layers


def _open(net, phase="TEST"):
    import caffe

    if not isinstance(net, Path):
        Path("net.prototxt").write_text(str(net.to_proto()))
    return caffe.Net(str(net) if isinstance(net, Path) else "net.prototxt", getattr(caffe, phase))


def _solver(text):
    import caffe

    Path("passing.py").write_text(_PASSING_LAYER)
    Path("trained.prototxt").write_text(str(text))
    Path("steps.prototxt").write_text('net: "trained.prototxt" base_lr: 1e-6 momentum: 0.9 lr_policy: "fixed"')
    return caffe.SGDSolver("steps.prototxt")


def python_loss(variant, corpus):
    """In a folder from `write_case`."""
    from google.protobuf import text_format

    from caffe.proto import caffe_pb2

    net = text_format.Parse(Path("net.prototxt").read_text(), caffe_pb2.NetParameter())
    if variant == "with":
        loss = net.layer.pop()
        param = {"module": "passing", "layer": "Passing"}
        net.layer.add(name="passing", type="Python", bottom=loss.bottom[:1], top=["passed"], python_param=param)
        loss.bottom[0] = "passed"
        net.layer.append(loss)
    solver = _solver(net)
    solver.net.copy_from("weights.caffemodel")
    for name, array in np.load("inputs.npz").items():
        solver.net.blobs[name].data[...] = array
    return lambda: solver.step(2)


def python_layers(variant, corpus):
    spec, layers = _specify(x=[1, 32, 14, 14], y=[1, 32, 14, 14])
    top = spec.x
    for _ in range(40):
        top = layers.Convolution(top, num_output=32, kernel_size=3, pad=1, weight_filler={"type": "xavier"})
        top = layers.Python(top, module="passing", layer="Passing")
    spec.loss = layers.EuclideanLoss(top, spec.y)
    solver = _solver(spec.to_proto())
    return lambda: solver.step(5)


def detector(variant, corpus):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests/pycaffe/scripts"))
    from detector import make_solver

    solver = make_solver(size=128, channels=32)
    return lambda: solver.step(20)


def layer_by_layer(variant, corpus):
    net = _open(corpus / "KaimingHe__deep-residual-networks/ResNet-50-deploy.prototxt")

    def walk():
        for name in net._layer_names:
            net.forward(start=name, end=name)

    return walk


def hidden_blob(variant, corpus):
    net = _open(corpus / "ethereon__netscope/vgg-16.prototxt")
    net.blobs["data"].reshape(1, 3, 224, 224)

    def features():
        net.forward()
        return net.blobs["fc7"].data.copy()

    return features


def tiny_net(variant, corpus):
    spec, layers = _specify(state=[32, 8], value=[32, 1])
    top = spec.state
    for _ in range(2):
        top = layers.ReLU(layers.InnerProduct(top, num_output=64, weight_filler=_MSRA), in_place=True)
    spec.loss = layers.EuclideanLoss(layers.InnerProduct(top, num_output=1, weight_filler=_MSRA), spec.value)
    solver = _solver(spec.to_proto())
    solver.net.blobs["state"].data[...] = _random.randn(32, 8)

    def learn():
        for _ in range(1000):
            solver.step(1)

    return learn


def long_lstm(variant, corpus):
    spec, layers = _specify(x=[500, 1, 64], cont=[500, 1], y=[500, 1, 64])
    spec.loss = layers.EuclideanLoss(layers.LSTM(spec.x, spec.cont, recurrent_param={"num_output": 64}), spec.y)
    return lambda: _solver(spec.to_proto()).step(5)


def embedding(variant, corpus):
    spec, layers = _specify(words=[256], y=[256, 256])
    vectors = layers.Embed(spec.words, input_dim=200000, num_output=256, bias_term=False)
    spec.loss = layers.EuclideanLoss(vectors, spec.y)
    solver = _solver(spec.to_proto())
    solver.net.blobs["words"].data[...] = _random.randint(200000, size=256)
    return lambda: solver.step(2)


def photos(variant, corpus):
    folder = corpus / "kpzhang93__MTCNN_face_detection_alignment"
    proposer, refiner = _open(folder / "det1.prototxt"), _open(folder / "det2.prototxt")

    def run(net, *shape):
        net.blobs["data"].reshape(*shape)
        net.blobs["data"].data[...] = 0.5
        net.forward()

    def detect():
        for size in _random.randint((300, 400), (500, 640), (4, 2)) * 0.6:
            while size.min() >= 12:
                run(proposer, 1, 3, *map(int, size))
                size = size * 0.709
            run(refiner, _random.randint(20, 120), 3, 24, 24)

    return detect


def argmax(variant, corpus):
    spec, layers = _specify(scores=[1, 19, 1024, 1024])
    spec.classes = layers.ArgMax(spec.scores, axis=1)
    net = _open(spec)
    for plane in net.blobs["scores"].data[0]:
        plane[...] = _random.rand(1024, 1024)
    return net.forward


def gzip_hdf5(variant, corpus):
    import h5py

    with h5py.File("images.h5", "w") as file:
        file.create_dataset("data", (7000, 3, 64, 64), "f", compression="gzip", compression_opts=1)
        file["data"][...] = _random.randint(4, size=(7000, 3, 64, 64), dtype=np.uint8)
    Path("files.txt").write_text("images.h5\n")
    spec, layers = _specify()
    spec.data = layers.HDF5Data(source="files.txt", batch_size=64, shuffle=True)
    spec.features = layers.Convolution(spec.data, num_output=32, kernel_size=3, pad=1, weight_filler=_MSRA)
    net = _open(spec, "TRAIN")

    def read():
        for _ in range(5):
            net.forward()

    return read


def _pool_regions(variant, kind, param):
    Path("net.prototxt").write_text(f"""
        input: "map" input_shape {{ dim: [1, 392, 68, 120] }} input: "boxes" input_shape {{ dim: [300, 5] }}
        layer {{ name: "pool" type: "{kind}" bottom: "map" bottom: "boxes" top: "pool"
                 {param} spatial_scale: 0.0625 }} }}""")
    net = __import__(variant).dnn.readNetFromCaffe("net.prototxt")
    boxes = np.zeros((300, 5), np.float32)
    boxes[:, 1:3] = _random.uniform(0, (1300, 700), (300, 2))
    boxes[:, 3:] = boxes[:, 1:3] + _random.uniform(16, (516, 316), (300, 2))
    inputs = {"map": np.random.default_rng(0).random((1, 392, 68, 120), np.float32), "boxes": boxes}

    def pool():
        for name, array in inputs.items():
            net.setInput(array, name)
        net.forward()

    return pool


def roi_pooling(variant, corpus):
    return _pool_regions(variant, "ROIPooling", "roi_pooling_param { pooled_h: 7 pooled_w: 7")


def psroi_pooling(variant, corpus):
    return _pool_regions(variant, "PSROIPooling", "psroi_pooling_param { group_size: 7 output_dim: 8")


def main(job, variant, corpus):
    sys.path.insert(0, "")
    timed, seconds = globals()[job](variant, Path(corpus)), []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        timed()
        seconds.append(time.perf_counter() - start)
    # Not getrusage, whose peak starts at the parent's.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10
    print(json.dumps([statistics.median(seconds[1:]), peak]))


if __name__ == "__main__":
    main(*sys.argv[1:])
