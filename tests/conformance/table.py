"""Gathers the modules in `cases/` into one table."""

import importlib
import pkgutil
from dataclasses import dataclass

from tests.conformance import cases
from tests.conformance.case import Case, Rejects

MODULES = sorted(module.name for module in pkgutil.iter_modules(cases.__path__))


@dataclass(frozen=True, eq=False)
class Entry:
    module: str
    # The key that it is listed under: the layer's type, or any title for whole nets.
    group: str
    case: Case | Rejects

    @property
    def name(self):
        return f"{self.group}.{self.case.name}"

    def __str__(self):
        return f"{self.module}.{self.name}"

    @property
    def bottoms(self):
        bottoms = self.case.bottoms
        return bottoms if isinstance(bottoms, dict) else {f"x{index}": data for index, data in enumerate(bottoms)}

    @property
    def layers(self):
        """The prototxt of the layers under test."""
        case = self.case
        if case.text.lstrip().startswith("layer"):
            return case.text
        tops = [f"y{index}" for index in range(case.tops)]
        if case.in_place:
            tops[0] = next(iter(self.bottoms))
        ends = [*(f'bottom: "{name}"' for name in self.bottoms), *(f'top: "{name}"' for name in tops)]
        return f'layer {{ name: "subject" type: "{self.group}" {" ".join(ends)} {case.text} }}'


def _load(module):
    return importlib.import_module(f"{cases.__name__}.{module}")


def entries(kind, modules=MODULES):
    """The entries that are a `Case`, or those that are a `Rejects`."""
    return [
        Entry(module, group, case)
        for module in modules
        for group, listed in getattr(_load(module), "CASES", {}).items()
        for case in listed
        if isinstance(case, kind)
    ]


def exemptions():
    return {name: reason for module in MODULES for name, reason in getattr(_load(module), "EXEMPT", {}).items()}
