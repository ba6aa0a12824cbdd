"""What each layer type means, written once in ops. Importing this package registers the built-in types."""

import importlib
import pkgutil

from caffec.layers.base import Expansion, LayerType, host_layer, layer, layer_types
from caffec.layers.host import HostContext, HostLayer
from caffec.layers.site import LayerSite

__all__ = [
    "Expansion",
    "HostContext",
    "HostLayer",
    "LayerSite",
    "LayerType",
    "host_layer",
    "layer",
    "layer_types",
]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
