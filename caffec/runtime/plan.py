"""A plan: a net with the choices it was compiled with, and the zip file that holds it."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from caffec import grammar
from caffec.diagnostics import Diagnostic, quoted, unreadable_file
from caffec.formats.atomic import replacing
from caffec.formats.blobs import StoredBlob
from caffec.formats.files import FilePath
from caffec.formats.weights import StoredLayer
from caffec.grammar import Document
from caffec.grammar.upgrade import upgrade_net, upgrade_solver
from caffec.ir.net import TEST, TRAIN, NetState
from caffec.ir.options import Options
from caffec.ir.types import Shape
from caffec.runtime.loading import WeightsFile
from caffec.version import VERSION

T = TypeVar("T")

FORMAT_VERSION = 1
DTYPES = ("float32", "float64")
PRECISIONS = ("exact", "tf32")

_FORMAT = "caffec plan"
_MANIFEST, _NET, _SOLVER, _STEPS, _WEIGHTS = "manifest.json", "net.prototxt", "solver.prototxt", "steps.txt", "weights"
_ZIP_SIGNATURE = b"PK\x03\x04"
# Threads and the GPU's number belong to the machine that runs the plan.
_SAVED_OPTIONS = ("backend", "dtype", "optimize", "precision", "deterministic")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_CONTENT_ERRORS = (KeyError, TypeError, ValueError, OverflowError)


@dataclass(eq=False)
class Plan:
    """Running a plan compiles its net again, so nothing that a file says about memory is ever trusted."""

    net: Document
    # The name of the file that the net came from.
    source: str
    options: Options
    # The phases that it was compiled for.
    states: dict[str, NetState]
    # As given to the compiler. They apply to the train net of whichever solver runs the plan.
    level: int | None = None
    stages: tuple[str, ...] = ()
    shapes: dict[str, Shape] = field(default_factory=dict)
    solver: Document | None = None
    weights: list[WeightsFile] = field(default_factory=list)
    # The lowered steps and their buffers, for people to read. A plan read from a file leaves them there.
    listing: str = ""

    def state(self, phase: str) -> NetState:
        if phase not in self.states:
            message = f"the plan was compiled for phase {' and '.join(self.states)} only, not for {phase}"
            raise Diagnostic("missing-phase", message, help=f"compile it with --phase {phase}")
        return self.states[phase]

    def phase_or_only(self, preferred: str) -> str:
        return preferred if preferred in self.states else next(iter(self.states))

    @property
    def input_shapes(self) -> dict[str, Shape]:
        """The shapes that hold when data layers read their data sets, which have shapes of their own."""
        inputs = {top for layer in self.net.message.layer if layer.type in ("Input", "DummyData") for top in layer.top}
        return {name: shape for name, shape in self.shapes.items() if name in inputs}

    def save(self, path: FilePath) -> None:
        texts = {_MANIFEST: json.dumps(_manifest(self), indent=1), _NET: grammar.to_text(self.net.message)}
        if self.solver:
            texts[_SOLVER] = grammar.to_text(self.solver.message)
        texts[_STEPS] = self.listing
        # Entries carry no date, so that the same files always give the same plan.
        with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for name, text in texts.items():
                archive.writestr(zipfile.ZipInfo(name), text.encode(errors="backslashreplace"), zipfile.ZIP_DEFLATED)
            blobs = [blob for file in self.weights for layer in file.layers for blob in layer.blobs if blob]
            for number, blob in enumerate(blobs):
                archive.writestr(zipfile.ZipInfo(f"{_WEIGHTS}/{number}"), blob.array.tobytes())


def _manifest(plan: Plan) -> dict[str, Any]:
    def blob_entry(blob: StoredBlob | None) -> dict[str, Any] | None:
        return {"shape": blob.array.shape, "dtype": blob.array.dtype.name, "legacy": blob.legacy} if blob else None

    def layer_entry(layer: StoredLayer) -> dict[str, Any]:
        return {"name": layer.name, "owned_only": layer.owned_only, "blobs": list(map(blob_entry, layer.blobs))}

    return {
        "format": _FORMAT,
        "version": FORMAT_VERSION,
        "written_by": VERSION,
        "source": plan.source,
        "options": {name: getattr(plan.options, name) for name in _SAVED_OPTIONS},
        "states": {phase: dataclasses.asdict(state) for phase, state in plan.states.items()},
        "level": plan.level,
        "stages": plan.stages,
        "shapes": plan.shapes,
        "solver": plan.solver is not None,
        "weights": [{"name": file.name, "layers": list(map(layer_entry, file.layers))} for file in plan.weights],
    }


def is_plan(path: FilePath) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    except (OSError, ValueError) as error:
        raise unreadable_file(path, error) from None


def read_plan(path: FilePath) -> Plan:
    label = quoted(os.fspath(path))
    if not is_plan(path):
        raise Diagnostic("not-a-plan", f"{label} is not a plan", help="make one with `caffec compile NET`")
    try:
        with zipfile.ZipFile(path) as archive:
            return _Reader(archive, os.fspath(path)).plan()
    except Diagnostic:
        raise
    except (*_ZIP_ERRORS, *_CONTENT_ERRORS) as error:
        message = f"the plan {label} is truncated or damaged"
        raise Diagnostic("damaged-plan", message, notes=[repr(error)], help="copy or compile it again") from None


def check_options(options: Options) -> Options:
    """Backends are checked when they are looked up."""
    for name, known in (("dtype", DTYPES), ("precision", PRECISIONS)):
        if getattr(options, name) not in known:
            message = f"{quoted(str(getattr(options, name)))} is not a {name}"
            raise Diagnostic("bad-option", message, help="give " + " or ".join(map(quoted, known)))
    if options.backend.casefold() == "gpu":
        # By spelling, the nearest backend is "cpu".
        raise Diagnostic("unknown-backend", f"unknown backend {quoted(options.backend)}", help='did you mean "cuda"?')
    if options.threads is not None and not (isinstance(options.threads, int | np.integer) and options.threads >= 1):
        raise Diagnostic(
            "bad-option", f"cannot run on {options.threads!r} threads", help="give a whole number, 1 or more"
        )
    return options


def checked_shapes(shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    if not isinstance(shapes, Mapping):
        raise Diagnostic("bad-shape", "shapes must be a dict by blob name", help='write {"data": (8, 3, 224, 224)}')
    for name, shape in shapes.items():
        if not (np.iterable(shape) and all(isinstance(size, int | np.integer) and size >= 0 for size in shape)):
            raise Diagnostic("bad-shape", f"the shape of {quoted(name)} must be whole numbers, none negative")
    return {name: tuple(map(int, shape)) for name, shape in shapes.items()}


def _typed(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"the manifest has {type(value).__name__} in place of {kind.__name__}")
    return value


def _strings(values: Any) -> tuple[str, ...]:
    return tuple(_typed(value, str) for value in _typed(values, list))


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, path: str) -> None:
        self.archive = archive
        self.path = path
        self.blobs_read = 0
        # Weights are stored as they are, so together they are smaller than the file.
        self.bytes_left = os.path.getsize(path)

    def plan(self) -> Plan:
        manifest = _typed(json.loads(self._text(_MANIFEST)), dict) if _MANIFEST in self.archive.namelist() else {}
        if manifest.get("format") != _FORMAT:
            raise Diagnostic("not-a-plan", f"{quoted(self.path)} is a zip file, but not a plan", help="unpack it first")
        if _typed(manifest["version"], int) > FORMAT_VERSION:
            versions = f"is of version {manifest['version']}, and this release reads up to {FORMAT_VERSION}"
            message = f"the plan {quoted(self.path)} {versions}"
            raise Diagnostic("newer-plan", message, help="upgrade caffec, or compile the net again")
        options = {name: _typed(manifest["options"][name], type(getattr(Options, name))) for name in _SAVED_OPTIONS}
        states = {phase: self._state(state) for phase, state in _typed(manifest["states"], dict).items()}
        if not states or not set(states) <= {TRAIN, TEST}:
            raise ValueError("the manifest's phases are wrong")
        return Plan(
            upgrade_net(self._document(_NET, "NetParameter")),
            _typed(manifest["source"], str),
            check_options(Options(**options)),
            states,
            None if manifest["level"] is None else _typed(manifest["level"], int),
            _strings(manifest["stages"]),
            checked_shapes(_typed(manifest["shapes"], dict)),
            upgrade_solver(self._document(_SOLVER, "SolverParameter")) if manifest["solver"] else None,
            [
                WeightsFile(_typed(file["name"], str), list(map(self._layer, file["layers"])))
                for file in manifest["weights"]
            ],
        )

    def _text(self, name: str) -> str:
        with self.archive.open(name) as entry:
            content = entry.read(grammar.MAX_CHARACTERS + 1)
        if len(content) > grammar.MAX_CHARACTERS:
            message = f"{name} in the plan {quoted(self.path)} is over the limit of {grammar.MAX_CHARACTERS:,} bytes"
            raise Diagnostic("file-too-large", message)
        return content.decode()

    def _document(self, name: str, kind: str) -> Document:
        return grammar.parse_text(self._text(name), kind, f"{self.path}/{name}")

    def _state(self, entry: Any) -> NetState:
        if entry["phase"] not in (TRAIN, TEST):
            raise ValueError("the manifest has an unknown phase")
        return NetState(entry["phase"], _typed(entry["level"], int), _strings(entry["stages"]))

    def _layer(self, entry: Any) -> StoredLayer:
        blobs = [None if blob is None else self._blob(blob) for blob in entry["blobs"]]
        return StoredLayer(_typed(entry["name"], str), blobs, bool(entry["owned_only"]))

    def _blob(self, entry: Any) -> StoredBlob:
        shape = tuple(_typed(size, int) for size in entry["shape"])
        dtype = np.dtype(DTYPES[DTYPES.index(entry["dtype"])])
        member = self.archive.getinfo(f"{_WEIGHTS}/{self.blobs_read}")
        self.blobs_read += 1
        self.bytes_left -= member.file_size
        if self.bytes_left < 0 or member.file_size != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{member.filename} has the wrong size")
        with self.archive.open(member) as content:
            array = np.frombuffer(content.read(member.file_size), dtype)
        return StoredBlob(array.reshape(shape), bool(entry["legacy"]))
