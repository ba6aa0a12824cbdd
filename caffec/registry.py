"""The one registry class, behind layers, solvers, rate policies, kernels, data sources and actions."""

import functools
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, Generic, TypeVar

from caffec.diagnostics import Diagnostic, Span, quoted, suggest

T = TypeVar("T")

PLUGIN_GROUP = "caffec.plugins"


@functools.cache
def load_plugins() -> None:
    """Import the modules that other packages name as entry points; importing one registers its entries."""
    for entry_point in metadata.entry_points(group=PLUGIN_GROUP):
        try:
            entry_point.load()
        except Exception as error:
            raise Diagnostic(
                "broken-plugin",
                f"the plugin {quoted(entry_point.value)} failed to load: {error}",
                help="repair or uninstall the package that provides it",
            ) from error


class Registry(Generic[T]):
    """Entries of one kind, by name."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, T] = {}

    def add(self, name: str, entry: T) -> None:
        if name in self._entries:
            raise Diagnostic("duplicate-registration", f"the {self.kind} {quoted(name)} is registered twice")
        self._entries[name] = entry

    def register(self, name: str) -> Callable[[T], T]:
        """`add` as a decorator."""

        def add(entry: T) -> T:
            self.add(name, entry)
            return entry

        return add

    def get(self, name: str, span: Span | None = None) -> T:
        if name not in self:
            raise Diagnostic(
                "unknown-" + self.kind.replace(" ", "-"),
                f"unknown {self.kind} {quoted(name)}",
                span,
                notes=["known: " + ", ".join(self)],
                help=suggest(name, self) or "use one of the known names",
            )
        return self._entries[name]

    def loaded(self) -> dict[str, T]:
        """The entries so far, without looking for plugins, which is slow."""
        return self._entries

    def find(self, name: str) -> T | None:
        return self._entries[name] if name in self else None

    def __contains__(self, name: str) -> bool:
        if name not in self._entries:
            load_plugins()
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        load_plugins()
        return iter(sorted(self._entries))


# `caffec.layers` fills it. It lives here because the parser, too, asks whether a type is known.
layer_types: Registry[Any] = Registry("layer type")
