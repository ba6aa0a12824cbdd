"""The kernels on bytes, on every instruction set, with and without its dot product."""

import dataclasses
import random

import numpy as np
import pytest

from caffec.backends.cpu.native import integer, self_check, tiles
from caffec.backends.cpu.native.codegen import dot_products, jit
from caffec.backends.cpu.native.codegen.dot_products import dot_product_of
from caffec.backends.cpu.native.host import host_target, supported
from caffec.ir.options import InputScale
from caffec.ir.target import INSTRUCTION_SETS
from caffec.ir.unit import Mode
from tests.native import guarded  # noqa: F401 (registers the backend)
from tests.native.int8_net import checked_int8_net
from tests.native.nets import FILLERS, convolution, make_net

TARGETS = {host_target(name, dot): (name, dot) for name in supported() for dot in (True, False)}


@pytest.fixture(params=TARGETS.values(), ids=lambda pair: pair[0] + "-dot" * pair[1])
def options(request, monkeypatch):
    """Every layer runs on bytes, whether or not that is faster."""
    name, dot = request.param
    monkeypatch.setattr(integer, "weight_limit", lambda node, target: dot_product_of(target).limit)
    return {"backend": "guarded", "instruction_set": name, "dot_product": dot, "precision": "int8"}


def assert_exact(layers, shape, options, zero_point, fill=None, **more):
    """Inputs and weights are whole numbers that bytes hold, so the float64 reference has the very same sums."""
    limit = dot_product_of(host_target(options["instruction_set"], options["dot_product"])).limit
    net = make_net(layers, shape, "TEST", scales=(InputScale(1, 0.5, zero_point),), **options, **more)
    reference, draw = make_net(layers, shape, "TEST", optimize=False, dtype="float64"), np.random.default_rng(0)
    filters = draw.integers(-limit, limit + 1, net.info.params[0].shape) if fill is None else fill * limit
    filters = np.broadcast_to(filters, net.info.params[0].shape).copy()
    filters.reshape(len(filters), -1)[:, -1] = limit
    for each in net, reference:
        each.weights.assign(each.info.params[0], filters / 4)
    feed = {"x": ((draw.integers(0, 256, shape) if fill is None else np.full(shape, 255)) - zero_point) / 2}
    expected = reference.forward(feed).blobs["y"]
    np.testing.assert_allclose(net.forward(feed).blobs["y"], expected, rtol=0, atol=4e-6 * np.abs(expected).max())
    return {node.op.name for node in net.graphs(Mode.FORWARD)[0].nodes}


def test_convolutions(options):
    draw = random.Random(str(options))
    for _ in range(8):
        axes, groups = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 2])
        per_axis = {"kernel_size": (1, 4), "stride": (1, 2), "pad": (0, 2), "dilation": (1, 2)}
        window = " ".join(f"{name}: {[draw.randint(*ends) for _ in range(axes)]}" for name, ends in per_axis.items())
        channels = 12 * groups if groups > 1 else draw.choice([1, 3, 3, 6, 70])
        layers = [convolution(f"num_output: {groups * draw.choice([5, 70])} group: {groups} {window}")]
        shape = (draw.randint(1, 2), channels, *(draw.randint(7, 30 // axes) for _ in range(axes)))
        assert "integer_conv" in assert_exact(layers, shape, options, draw.choice([0, 131]), threads=draw.randint(1, 3))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_greatest_sums_do_not_saturate(options, sign):
    layers = [("InnerProduct", f"inner_product_param {{ num_output: 5 {FILLERS} }}")]
    assert "integer_conv" in assert_exact(layers, (2, 80_000), options, 0, fill=sign)


def test_one_row_by_large_weights(options, monkeypatch):
    monkeypatch.setattr(integer, "_MIN_STREAMED", 1000)
    layers = [("InnerProduct", f"inner_product_param {{ num_output: 333 {FILLERS} }}")]
    assert "vecmat" in assert_exact(layers, (1, 301), options, 3)


def test_values_stay_in_bytes_between_layers(options):
    net = checked_int8_net(options)
    *inner, product, _ = [node for node in net.graphs(Mode.FORWARD)[0].nodes if node.engine]
    assert {value.dtype for node in inner for value in node.outputs} == {"uint8"}
    assert product.pattern == "depthwise+casting_map+integer_conv+map"


def test_a_dot_product_that_fails_its_check_is_not_used(monkeypatch):
    target = host_target()
    assert self_check.checked_dot_product.__wrapped__(target) == dot_product_of(target)

    def broken(k, dot, total, left, right):
        return dot_products.add_products(k, dot, total, left, right) + int(dot.name != "portable")

    monkeypatch.setattr(self_check, "add_products", broken)
    monkeypatch.setattr(self_check, "dot_product_of", lambda _: dot_product_of(target)._replace(name="unknown"))
    monkeypatch.setattr(jit, "cached", lambda key, make: make())
    assert self_check.checked_dot_product.__wrapped__(target).name == "portable"


@pytest.mark.parametrize(("features", "instruction"), [((), "smull"), (("dotprod",), "sdot")])
def test_the_tile_compiles_for_neon(features, instruction):
    target = dataclasses.replace(INSTRUCTION_SETS["neon"], features=("neon", *features))
    code = jit.Code(tiles._tile, (6, 4, dot_product_of(target), 0), target, "float32", len(tiles.TileCall._fields))
    assert instruction in jit._machine(target).emit_assembly(jit.optimised_module(code))
