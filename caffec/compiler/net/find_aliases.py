"""Finds the blobs that an in-place layer changes besides its own.

In Caffe the tops of Split, Flatten and Reshape are their bottom's storage, so a write to one is a write to
all. Trained weights rely on the values that result, so caffec keeps them.
"""

from caffec.diagnostics import quoted, warn
from caffec.ir.net import LayerGraph
from caffec.layers import layer_types


def find_aliases(net: LayerGraph) -> None:
    last_read = {name: index for index, layer in enumerate(net.layers) for name in layer.bottoms}
    sharing = net.sharing
    for index, layer in enumerate(net.layers):
        if layer_types.get(layer.type).shares_storage(len(layer.bottoms), len(layer.tops)):
            names = sharing.setdefault(layer.bottoms[0], [layer.bottoms[0]])
            names += [top for top in layer.tops if sharing.get(top) is not names and top != names[0]]
            sharing.update(dict.fromkeys(layer.tops, names))
            continue
        for top in layer.in_place_tops:
            others = [name for name in sharing.get(top, []) if name != top]
            if others:
                layer.aliases[top] = others
            read_later = [name for name in others if last_read.get(name, -1) > index]
            if read_later:
                message = f"writes {quoted(top)} in place, and so also {quoted(read_later[0])}, which is read later"
                warn(layer.problem("shared-storage", message, "top", help="give the top a name of its own"))
