"""A plan: a net with its programs and its weights, and the zip file that holds it."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from caffec import proto, system
from caffec.diagnostics import DeferredOrigin, Diagnostic, quoted, unreadable_file
from caffec.formats.archives import zip_entry
from caffec.formats.atomic import replacing
from caffec.formats.blobs import StoredBlob
from caffec.formats.files import FilePath
from caffec.formats.mapping import MappedFile, mapped_file_of
from caffec.formats.weights import StoredLayer, WeightsFile
from caffec.ir.layout import ALIGNMENT
from caffec.ir.net import TEST, TRAIN, NetState
from caffec.ir.options import PRECISION_NAMES, InputScale, Options
from caffec.ir.serialise import Serialised
from caffec.ir.target import named_target
from caffec.ir.types import Array, Shape
from caffec.proto import Document
from caffec.version import VERSION

T = TypeVar("T")

FORMAT_VERSION = 2
DTYPES = ("float32", "float64")

_FORMAT = "caffec plan"
_MANIFEST, _NET, _SOLVER, _STEPS, _WEIGHTS = "manifest.json", "net", "solver", "steps.txt", "weights"
_PHASE_ENTRIES = ("programs.json", "layers.bin", "constants.bin")
_MAX_TEXT_BYTES = 16 << 20
_MAX_PROGRAM_BYTES = 256 << 20
# The id that zip tools know for padding, and the part of an entry's header that comes before its name.
_PADDING_FIELD = 0xD935
_LOCAL_HEADER = struct.Struct("<26xHH")
_ZIP_SIGNATURE = b"PK\x03\x04"
# Threads and the GPU's number belong to the machine that runs the plan.
_SAVED_OPTIONS = ("backend", "dtype", "optimize", "precision", "deterministic")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_CONTENT_ERRORS = (LookupError, TypeError, ValueError, OverflowError, struct.error)


# Given a text, the name of its message type and its own name, gives it as a document in today's format.
Parser = Callable[[str, str, str], Document]


class CompiledNet(NamedTuple):
    """The programs of one phase, and what they were compiled for besides the plan's options."""

    release: str
    # As text.
    target: Any
    # A checksum of the solver message, if the programs depend on it.
    solver: int | None
    content: Serialised


@dataclass(eq=False)
class Plan:
    """Its programs run as they are on the target that they were lowered for. Elsewhere the net is compiled again."""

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
    # By phase. A plan of the first format has none.
    compiled: dict[str, CompiledNet] = field(default_factory=dict)
    # The programs with their buffers, for people to read. A plan read from a file leaves them there.
    listing: str = ""
    # What calibration found, as it was logged. It is not stored.
    report: list[str] = field(default_factory=list)

    def state(self, phase: str) -> NetState:
        if phase not in self.states:
            message = f"the plan was compiled for phase {' and '.join(self.states)} only, not for {phase}"
            raise Diagnostic("missing-phase", message, help=f"compile it with --phase {phase}")
        return self.states[phase]

    def phase_or_only(self, preferred: str) -> str:
        return preferred if preferred in self.states else next(iter(self.states))

    def save(self, path: FilePath) -> None:
        entries = {_MANIFEST: json.dumps(_manifest(self), indent=1).encode()}
        for stem, document in ((_NET, self.net), (_SOLVER, self.solver)):
            if document:
                entries[f"{stem}.prototxt"] = proto.to_text(document.message).encode(errors="backslashreplace")
                entries[f"{stem}.bin"] = document.message.SerializePartialToString()
        entries[_STEPS] = self.listing.encode(errors="backslashreplace")
        for phase, compiled in self.compiled.items():
            data, layers, constants = compiled.content
            contents = (json.dumps(data, separators=(",", ":")).encode(), layers, constants)
            entries.update(zip((f"{phase}/{name}" for name in _PHASE_ENTRIES), contents, strict=True))
        with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for name, content in entries.items():
                archive.writestr(zip_entry(name), content, zipfile.ZIP_DEFLATED)
            blobs = [blob for each in self.weights for layer in each.layers for blob in layer.blobs if blob]
            for number, blob in enumerate(blobs):
                _write_aligned(archive, f"{_WEIGHTS}/{number}", blob.array)


def _write_aligned(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    """Padding in the entry's header puts the numbers where kernels can read them from the mapped file."""
    if source := mapped_file_of(array):
        source.check_unchanged()
    entry = zip_entry(name)
    entry.file_size = entry.compress_size = array.nbytes
    entry.CRC, entry.extra = 0, struct.pack("<HH", _PADDING_FIELD, 0)
    header = entry.FileHeader(zip64=True)
    padding = -(archive.start_dir + len(header)) % ALIGNMENT
    entry.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
    with archive.open(entry, "w", force_zip64=True) as content:
        content.write(array.tobytes())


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
        "options": saved_options(plan.options),
        "states": {phase: dataclasses.asdict(state) for phase, state in plan.states.items()},
        "level": plan.level,
        "stages": plan.stages,
        "shapes": plan.shapes,
        "solver": plan.solver is not None,
        "compiled": {phase: compiled[:-1] for phase, compiled in plan.compiled.items()},
        "weights": [{"name": file.name, "layers": list(map(layer_entry, file.layers))} for file in plan.weights],
    }


def is_plan(path: FilePath) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    except (OSError, ValueError) as error:
        raise unreadable_file(path, error) from None


def read_plan(path: FilePath, parse: Parser) -> Plan:
    label = quoted(os.fspath(path))
    if not is_plan(path):
        raise Diagnostic("not-a-plan", f"{label} is not a plan", help="make one with `caffec compile NET`")
    try:
        with open(path, "rb") as original, system.mappable(original) as file, zipfile.ZipFile(file) as archive:
            mapped = MappedFile.open(file.fileno(), os.fspath(path))
            plan = _Reader(archive, mapped, os.fspath(path), parse).plan()
            if not mapped.is_intact():
                raise ValueError("its weights have the wrong checksum")
            return plan
    except Diagnostic:
        raise
    except (*_ZIP_ERRORS, *_CONTENT_ERRORS) as error:
        message = f"the plan {label} is truncated or damaged"
        raise Diagnostic("damaged-plan", message, notes=[repr(error)], help="copy or compile it again") from None


def saved_options(options: Options) -> dict[str, Any]:
    return {name: getattr(options, name) for name in (*_SAVED_OPTIONS, "scales")}


def check_options(options: Options) -> Options:
    """Backends are checked when they are looked up."""
    for name, known in (("dtype", DTYPES), ("precision", PRECISION_NAMES)):
        if getattr(options, name) not in known:
            message = f"{quoted(str(getattr(options, name)))} is not a {name}"
            raise Diagnostic("bad-option", message, help="give " + " or ".join(map(quoted, known)))
    if options.backend.casefold() == "gpu":
        # By spelling, the nearest backend is "cpu".
        raise Diagnostic("unknown-backend", f"unknown backend {quoted(options.backend)}", help='did you mean "cuda"?')
    if options.precision == "int8" and (options.backend, options.dtype) != ("cpu", "float32"):
        advice = "for another backend or type, choose another precision too"
        raise Diagnostic("bad-option", "int8 is for float32 nets on the CPU", help=advice)
    if options.target and named_target(options.target) and options.backend != "cpu":
        raise Diagnostic("bad-option", "a target is for the CPU backend", help="a plan for cuda suits any machine")
    if options.precision == "int8" and options.scales is None:
        advice = "compile a plan with --precision int8 --calibrate SAMPLES, and run that"
        raise Diagnostic("not-calibrated", "int8 needs scales, which are found from sample inputs", help=advice)
    if options.threads is not None and not (isinstance(options.threads, int | np.integer) and options.threads >= 1):
        raise Diagnostic(
            "bad-option", f"cannot run on {options.threads!r} threads", help="give a whole number, 1 or more"
        )
    return options


def check_weights_may_change(options: Options) -> None:
    if options.precision == "int8":
        message = "an int8 plan's scales suit only the weights that it was compiled with"
        raise Diagnostic("calibrated-weights", message, help="compile and calibrate the net with the other weights")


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


def _input_scale(entry: Any) -> InputScale:
    layer, scale, zero_point, means = entry
    if not (0 < _typed(scale, float) < math.inf and 0 <= _typed(zero_point, int) <= 255):
        raise ValueError("the manifest has an impossible scale")
    return InputScale(_typed(layer, int), scale, zero_point, tuple(_typed(mean, float) for mean in means))


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, mapped: MappedFile, path: str, parse: Parser) -> None:
        self.archive = archive
        self.mapped = mapped
        self.parse = parse
        self.path = path
        self.blobs_read = 0
        # Weights are stored as they are, so together they are smaller than the file.
        self.bytes_left = len(mapped)

    def plan(self) -> Plan:
        manifest = _typed(json.loads(self._entry(_MANIFEST)), dict) if _MANIFEST in self.archive.namelist() else {}
        if manifest.get("format") != _FORMAT:
            raise Diagnostic("not-a-plan", f"{quoted(self.path)} is a zip file, but not a plan", help="unpack it first")
        if _typed(manifest["version"], int) > FORMAT_VERSION:
            versions = f"is of version {manifest['version']}, and this release reads up to {FORMAT_VERSION}"
            message = f"the plan {quoted(self.path)} {versions}"
            raise Diagnostic("newer-plan", message, help="upgrade caffec, or compile the net again")
        options = {name: _typed(manifest["options"][name], type(getattr(Options, name))) for name in _SAVED_OPTIONS}
        scales = manifest["options"].get("scales")
        options["scales"] = None if scales is None else tuple(map(_input_scale, _typed(scales, list)))
        states = {phase: self._state(state) for phase, state in _typed(manifest["states"], dict).items()}
        if not states or not set(states) <= {TRAIN, TEST}:
            raise ValueError("the manifest's phases are wrong")
        return Plan(
            self._document(_NET, "NetParameter", manifest),
            _typed(manifest["source"], str),
            check_options(Options(**options)),
            states,
            None if manifest["level"] is None else _typed(manifest["level"], int),
            _strings(manifest["stages"]),
            checked_shapes(_typed(manifest["shapes"], dict)),
            self._document(_SOLVER, "SolverParameter", manifest) if manifest["solver"] else None,
            [
                WeightsFile(_typed(file["name"], str), list(map(self._layer, file["layers"])))
                for file in manifest["weights"]
            ],
            {phase: self._compiled(phase, *each) for phase, each in _typed(manifest.get("compiled", {}), dict).items()},
        )

    def _entry(self, name: str, limit: int = _MAX_TEXT_BYTES) -> bytes:
        with self.archive.open(name) as entry:
            content = entry.read(limit + 1)
        if len(content) > limit:
            message = f"{name} in the plan {quoted(self.path)} is over the limit of {limit:,} bytes"
            raise Diagnostic("file-too-large", message)
        return content

    def _document(self, stem: str, kind: str, manifest: dict[str, Any]) -> Document:
        """The text is parsed only to point into it, unless the binary message is missing or is not all understood."""
        from google.protobuf.message import DecodeError

        text, name = self._entry(f"{stem}.prototxt").decode(), f"{self.path}/{stem}.prototxt"
        parsed = functools.cache(functools.partial(self.parse, text, kind, name))
        if manifest["version"] < 2 or manifest["written_by"] != VERSION:
            return parsed()
        try:
            message = proto.message_class(kind).FromString(self._entry(f"{stem}.bin"))
        except DecodeError as error:
            raise ValueError(error) from None
        size = message.ByteSize() if message.IsInitialized() else -1
        message.DiscardUnknownFields()
        if size < 0 or message.ByteSize() != size:
            return parsed()
        return Document(message, DeferredOrigin(lambda: parsed().origin))

    def _compiled(self, phase: str, release: Any, target: Any, solver: Any) -> CompiledNet:
        data, layers, constants = (self._entry(f"{phase}/{name}", _MAX_PROGRAM_BYTES) for name in _PHASE_ENTRIES)
        return CompiledNet(release, target, solver, Serialised(json.loads(data), layers, constants))

    def _state(self, entry: Any) -> NetState:
        if entry["phase"] not in (TRAIN, TEST):
            raise ValueError("the manifest has an unknown phase")
        outputs = _strings(entry.get("outputs", []))
        return NetState(entry["phase"], _typed(entry["level"], int), _strings(entry["stages"]), outputs)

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
        return StoredBlob(self._numbers(member, dtype).reshape(shape), bool(entry["legacy"]))

    def _numbers(self, member: zipfile.ZipInfo, dtype: np.dtype[Any]) -> Array:
        if member.compress_type != zipfile.ZIP_STORED:
            with self.archive.open(member) as content:
                return np.frombuffer(content.read(member.file_size), dtype)
        start = member.header_offset + _LOCAL_HEADER.size
        start += sum(_LOCAL_HEADER.unpack_from(self.mapped, member.header_offset))
        return self.mapped.array(start, member.file_size, member.CRC).view(dtype)
