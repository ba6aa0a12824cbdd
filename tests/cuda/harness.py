"""Small nets and bare graphs of ops, on any backend."""

import numpy as np

from caffec import proto
from caffec.api.nets import open_net
from caffec.backends import backends
from caffec.compiler.lowering.layouts import assign_layouts
from caffec.compiler.lowering.lower import lower
from caffec.compiler.lowering.partition import partition
from caffec.compiler.optimisation.fuse import fuse
from caffec.compiler.passes import Job
from caffec.grammar import parse_text
from caffec.ir.graph import Graph, Kind, Port, Role
from caffec.ir.memory import assign_storage, place_in_arena
from caffec.ir.net import Layer, NetState
from caffec.ir.options import Options
from caffec.ir.types import numpy_type
from tests.cuda.host_gpu.machine import machine

WITH_PRODUCT = """layer { name: "ip" type: "InnerProduct" bottom: "x" top: "z"
                          inner_product_param { num_output: 8 weight_filler { type: "xavier" } } }"""


def make_net(text, phase="TRAIN", backend="cuda", weight_decay=0.01, **options):
    solver = proto.new("SolverParameter", momentum=0.9, weight_decay=weight_decay)
    return open_net(
        parse_text(text, "NetParameter"), NetState(phase), Options(backend, **options), solver=solver, seed=1
    )


def convolution_text(shape=(2, 4, 6, 6), settings="", kind="Convolution"):
    dims = " ".join(f"dim: {size}" for size in shape)
    return f"""
        layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ {dims} }} }} }}
        layer {{ name: "conv" type: "{kind}" bottom: "x" top: "y"
                 convolution_param {{ num_output: 4 kernel_size: 3 weight_filler {{ type: "xavier" }} {settings} }} }}
    """


def normal(*shape):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape).astype(np.float32)


def run_ops(build, arrays, options, engine=None, dtypes=None):
    """The values that `build` makes from one for each array. Without `dtypes`, the arrays take the options' type."""
    backend, graph = backends.get(options.backend), Graph(options.dtype)
    if engine:
        graph.role = Role(Layer(proto.new("LayerParameter"), engine=engine))
    if dtypes is None:
        arrays = [array if array.dtype == np.uint32 else array.astype(options.dtype) for array in arrays]
        dtypes = [array.dtype.name for array in arrays]
    inputs = [graph.input(Port(Kind.BLOB, f"x{n}"), array.shape, dtypes[n]) for n, array in enumerate(arrays)]
    graph.outputs = {Port(Kind.BLOB, f"y{n}"): value for n, value in enumerate(build(*inputs))}
    job = Job(None, None, backend.kernels(options), options, None)
    for each in (lower, fuse, partition, assign_layouts):
        each.run(graph, job)
    assign_storage(graph)
    place_in_arena(graph, reuse_in_place=True)

    device = backend.open(options)
    arena = device.allocate(graph.arena_size)
    constants = {port: device.allocate(array.nbytes) for port, array in graph.constants.items()}
    for port, memory in constants.items():
        memory.write(0, graph.constants[port])
    executable = device.load(graph.nodes, lambda at: (constants[at.variable], 0) if at.variable else (arena, at.offset))
    # Twice, because on a GPU the second run is the captured one.
    for _ in range(2):
        for value, array in zip(inputs, arrays, strict=True):
            arena.write(value.storage.offset, array)
        executable.run()
    results = [np.empty(value.shape, numpy_type(value.dtype)) for value in graph.outputs.values()]
    for value, result in zip(graph.outputs.values(), results, strict=True):
        arena.read(value.storage.offset, result)
    return results


def work_of(action):
    """The labels of what an action puts on the pretended GPU's streams."""
    machine.history.clear()
    action()
    return list(machine.history)
