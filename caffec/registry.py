"""The one registry class, behind layers, solvers, rate policies, kernels, data sources and actions."""

import functools
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from importlib import machinery, metadata, util
from pathlib import Path
from typing import Any, Generic, TypeVar

from caffec.diagnostics import Diagnostic, Source, Span, quoted, suggest, unreadable_file

T = TypeVar("T")

PLUGIN_GROUP = "caffec.plugins"
# The environment variable that lists plugins of one file each.
PLUGIN_FILES = "CAFFEC_PLUGINS"


@functools.cache
def load_plugins() -> None:
    """Import the modules that other packages name as entry points, and the files that the environment names."""
    for entry_point in metadata.entry_points(group=PLUGIN_GROUP):
        try:
            entry_point.load()
        except Exception as error:
            raise Diagnostic(
                "broken-plugin",
                f"the plugin {quoted(entry_point.value)} failed to load: {error}",
                help="repair or uninstall the package that provides it",
            ) from error
    for path in filter(None, os.environ.get(PLUGIN_FILES, "").split(os.pathsep)):
        load_plugin_file(path)


def load_plugin_file(path: str) -> None:
    """Import it once, under its own name if that is free, so that a Python layer or a script can import it too."""
    file = Path(path).resolve()
    try:
        source = file.read_bytes()
    except OSError as error:
        raise unreadable_file(path, error) from None
    name = file.stem
    if not name.isidentifier() or _module_file(name) not in (None, file):
        name = f"caffec_plugin_{zlib.crc32(bytes(file)):08x}"
    if name in sys.modules:
        return
    loader = machinery.SourceFileLoader(name, str(file))
    spec = machinery.ModuleSpec(name, loader, origin=str(file))
    spec.has_location = True
    module = sys.modules[name] = util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        span = Span(Source(path, source.decode(errors="replace")), line, 1) if line else None
        reason = error.message if isinstance(error, Diagnostic) else f"{type(error).__name__}: {error}"
        raise Diagnostic("broken-plugin", f"the plugin {quoted(path)} failed to load: {reason}", span) from error


def _module_file(name: str) -> Path | None:
    """Where the module of that name comes from, if there is one."""
    if name in sys.modules:
        return Path(getattr(sys.modules[name], "__file__", None) or name).resolve()
    spec = util.find_spec(name)
    return Path(spec.origin or name).resolve() if spec else None


class Registry(Generic[T]):
    """Entries of one kind, by name."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, T] = {}
        self._replaceable: set[str] = set()

    def add(self, name: str, entry: T, replaceable: bool = False) -> None:
        """A `replaceable` entry gives way to the next of its name: forks share names, and a plugin may follow any."""
        if name in self._entries and (replaceable or name not in self._replaceable):
            raise Diagnostic("duplicate-registration", f"the {self.kind} {quoted(name)} is registered twice")
        self._entries[name] = entry
        (self._replaceable.add if replaceable else self._replaceable.discard)(name)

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

    def is_replaceable(self, name: str) -> bool:
        return name in self._replaceable

    def loaded(self) -> dict[str, T]:
        """The entries so far, without looking for plugins, which is slow."""
        return self._entries

    def find(self, name: str) -> T | None:
        return self._entries[name] if name in self else None

    def __contains__(self, name: str) -> bool:
        if name not in self._entries or name in self._replaceable:
            load_plugins()
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        load_plugins()
        return iter(sorted(self._entries))


# `caffec.layers` fills it. It lives here because the parser, too, asks whether a type is known.
layer_types: Registry[Any] = Registry("layer type")
