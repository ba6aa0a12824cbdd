"""Which earlier nodes a node must wait for. Independent ones, such as the branches of a net, need no barrier."""

from collections.abc import Sequence

from caffec.ir.graph import Node, Storage

# Looking further back would gain little, and binding is done for each input size.
_MAX_OVERLAPPED = 16


def last_dependence(nodes: Sequence[Node], position: int) -> int:
    """The position of the last node that must end before this one starts, or -1."""
    node, earliest = nodes[position], max(position - _MAX_OVERLAPPED, 0)
    for earlier in reversed(range(earliest, position)):
        if _conflict(nodes[earlier], node):
            return earlier
    return earliest - 1


def _conflict(earlier: Node, later: Node) -> bool:
    # Values that are written to one storage are the parts of a Concat, and do not overlap.
    for written in earlier.outputs:
        for value in later.inputs:
            if value.storage is written.storage or _alias(value.storage, written.storage):
                return True
    return any(_alias(a.storage, b.storage) for a in (*earlier.inputs, *earlier.outputs) for b in later.outputs)


def _alias(a: Storage, b: Storage) -> bool:
    """Whether two storages have memory in common."""
    if a.variable or b.variable:
        return a is not b and a.variable == b.variable
    return a is not b and a.offset < b.offset + b.size and b.offset < a.offset + a.size
