"""What a backend tells the compiler: which ops and regions its engines run, and in which layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from caffec.diagnostics import InternalError
from caffec.ir.graph import Node, Value
from caffec.ir.layout import ANY, Need, row_major
from caffec.ir.net import Layer
from caffec.ir.opset import Concat, Conv, HostCall, Map, Op, Reshape, View
from caffec.ir.target import Target
from caffec.registry import Registry

# One need for each input but those of an epilogue, and one that all outputs share.
Needs = tuple[Sequence[Need], Need]
Lowering = Callable[[Node], Sequence[Value] | None]

F = TypeVar("F", bound=Callable[..., Any])


def any_layout(node: Node) -> Needs:
    return [ANY] * (len(node.inputs) - len(node.epilogue_inputs)), ANY


def contiguous_vectors(node: Node) -> Needs:
    need = Need((0,), dense=True)
    return [need] * len(node.operands), need


@dataclass(frozen=True)
class Kernel:
    engine: str
    # Makes a node runnable. Its signature is the backend's own business.
    bind: Callable[..., Any]
    accepts: Callable[[Node], bool] = lambda node: True
    needs: Callable[[Node], Needs] = any_layout


class Engine:
    """A named set of kernels, and of lowerings that rewrite ops into ones that it runs better."""

    def __init__(self, name: str, epilogues: Sequence[type[Map]] = (Map,)) -> None:
        self.name = name
        self.epilogues = epilogues
        self.kernels: Registry[Kernel] = Registry(f"{name} kernel")
        self.lowerings: Registry[Lowering] = Registry(f"{name} lowering")

    def kernel(self, *op_types: type[Op], epilogue: bool = False, **traits: Any) -> Callable[[F], F]:
        """With `epilogue`, it also claims each op followed by one of the `epilogues`. The traits are a `Kernel`'s."""

        def register(bind: F) -> F:
            for op_type in op_types:
                self.region(op_type, **traits)(bind)
                for last in self.epilogues if epilogue else ():
                    self.region(op_type, last, **traits)(bind)
            return bind

        return register

    def region(self, *pattern: type[Op], **traits: Any) -> Callable[[F], F]:
        """Claim chains of these ops. A kernel must read and write each position of an epilogue exactly once."""

        def register(bind: F) -> F:
            self.kernels.add("+".join(op_type.name for op_type in pattern), Kernel(self.name, bind, **traits))
            return bind

        return register

    def lowering(self, op_type: type[Op]) -> Callable[[F], F]:
        """Register `rule(node)`, which adds nodes and returns their values, or returns None to decline."""

        def register(rule: F) -> F:
            self.lowerings.add(op_type.name, rule)
            return rule

        return register


def needs_kernel(node: Node) -> bool:
    return not isinstance(node.op, View | Concat | HostCall)


def kernel_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Those that a backend has to launch."""
    return [node for node in nodes if needs_kernel(node) and node.outputs[0].size]


@dataclass(frozen=True)
class KernelTable:
    engines: Sequence[Engine]
    # The engine that a layer prefers. It may raise a diagnostic.
    choose_engine: Callable[[Layer], str]
    # Tried in order for the ops that the preferred engine lacks.
    fallbacks: tuple[str, ...]
    # What the lowerings have been told of the processor, if they need to know.
    target: Target | None = None
    # The greatest weight that a Conv may have in 8 bits; or 0 if it is to stay as it is, because that is faster.
    int8_limit: Callable[[Node[Conv]], int] = lambda node: 0
    # Whether its kernels take 16-bit floats wherever an op allows them.
    stores_halves: bool = False

    def has_kernel(self, op: type[Op], node: Node) -> bool:
        """Whether an engine that may run the node has a kernel for this other op."""
        return any(engine.kernels.find(op.name) for engine in self.engines_for(node))

    def engines_for(self, node: Node) -> Iterator[Engine]:
        # A host layer has ops too, for its loss and for the update of its params.
        layer = node.role.layer
        preferred = [layer.engine] if layer and layer.engine != "host" else []
        for name in dict.fromkeys([*preferred, *self.fallbacks]):
            yield self.engine(name)

    def bind(self, node: Node) -> None:
        for engine in self.engines_for(node):
            kernel = engine.kernels.find(node.op.name)
            if kernel and kernel.accepts(node):
                node.engine = kernel.engine
                return
        raise InternalError(f"no engine runs {node.op}")

    def kernel_of(self, node: Node) -> Kernel:
        """The kernel that a node is bound to."""
        return self.engine(node.engine).kernels.get(node.pattern)

    def needs(self, node: Node) -> Needs:
        """With a need for every input."""
        if isinstance(node.op, Reshape | HostCall):
            dense = [Need(row_major(value.rank), dense=True) for value in node.inputs]
            return dense, Need(dense=isinstance(node.op, HostCall))
        if not needs_kernel(node):
            return [ANY] * len(node.inputs), ANY
        needs, output_need = self.kernel_of(node).needs(node)
        return [*needs, *[Need(output_need.order, splat=True)] * len(node.epilogue_inputs)], output_need

    def engine(self, name: str) -> Engine:
        return next(engine for engine in self.engines if engine.name == name)
