"""Layers that are a learned linear map, or a learned blob."""

import math

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.ir.net import Layer
from caffec.layers.base import Expansion, all_bottoms, layer
from caffec.layers.forks.faces import unit_rows
from caffec.layers.site import LayerSite


def _as_used(layer: Layer, blob: Value) -> Value:
    """With NormFace's `normalize`, each output's weights have a length of 1."""
    return unit_rows(blob) if layer.message.inner_product_param.normalize and blob.rank == 2 else blob


@layer(
    "InnerProduct",
    blocks=("inner_product_param",),
    any_size=True,
    backward_reads=all_bottoms,
    filter_block="inner_product_param",
    overwrites_params=_as_used,
)
def inner_product(site: LayerSite, x: Value) -> Expansion:
    param = site.message.inner_product_param
    axis = site.axis(param.axis, x, "inner_product_param", "axis")
    if param.num_output == 0:
        raise site.error("missing-field", "needs a num_output of 1 or more", "inner_product_param", "num_output")
    if param.normalize and param.transpose:
        raise site.error(
            "conflicting-fields", "cannot normalize transposed weights", "inner_product_param", "normalize"
        )
    features, outputs = math.prod(x.shape[axis:]), param.num_output
    rows = ops.reshape(x, (math.prod(x.shape[:axis]), features))
    stored = site.param((features, outputs) if param.transpose else (outputs, features), param.weight_filler)
    stored = _as_used(site.layer, stored)
    y = ops.matmul(rows, stored if param.transpose else ops.transpose(stored))
    if param.bias_term:
        y = y + ops.broadcast(site.param((outputs,), param.bias_filler), y.shape, [1])

    def backward(top_diff: Value) -> list[Value]:
        dy = ops.reshape(top_diff, y.shape)
        dx = ops.matmul(dy, ops.transpose(stored) if param.transpose else stored)
        dw = ops.matmul(ops.transpose(rows), dy) if param.transpose else ops.matmul(ops.transpose(dy), rows)
        return [ops.reshape(dx, x.shape), dw, *([ops.sum(dy, [0])] if param.bias_term else [])]

    return Expansion(ops.reshape(y, (*x.shape[:axis], outputs)), backward)


@layer("Embed", blocks=("embed_param",), any_size=True, backward_reads=all_bottoms, filter_block="embed_param")
def embed(site: LayerSite, indices: Value) -> Expansion:
    param = site.message.embed_param
    for field in ("num_output", "input_dim"):
        if getattr(param, field) == 0:
            raise site.error("missing-field", f"needs {field} of 1 or more", "embed_param", field)
    site.check_indices(indices, param.input_dim, "word index")
    places = ops.broadcast(ops.reshape(indices, (indices.size,)), (indices.size, param.num_output), [0])
    y = ops.gather(site.param((param.input_dim, param.num_output), param.weight_filler), places, 0)
    if param.bias_term:
        y = y + ops.broadcast(site.param((param.num_output,), param.bias_filler), y.shape, [1])

    def backward(top_diff: Value) -> list[Value | None]:
        dy = ops.reshape(top_diff, y.shape)
        return [None, ops.scatter(dy, places, 0, param.input_dim), *([ops.sum(dy, [0])] if param.bias_term else [])]

    return Expansion(ops.reshape(y, (*indices.shape, param.num_output)), backward)


@layer("Parameter", bottoms=0, blocks=("parameter_param",), any_size=True)
def parameter(site: LayerSite) -> Expansion:
    shape = tuple(site.message.parameter_param.shape.dim)
    if any(size < 0 for size in shape):
        raise site.error("bad-shape", "has a negative dimension", "parameter_param", "shape")
    return Expansion(site.param(shape), lambda dy: dy)
