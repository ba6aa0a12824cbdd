"""Reading a net or a solver from its file, and choosing the state that a net opens in."""

from collections.abc import Iterable

from caffec.diagnostics import Diagnostic, quoted, warn
from caffec.formats.files import FilePath
from caffec.grammar import Skipped, parse_file
from caffec.grammar.editing import blocks
from caffec.grammar.upgrade import upgrade_net, upgrade_solver
from caffec.ir.net import TEST, TRAIN, NetState
from caffec.proto import Document, enum_name


def _read(path: FilePath, kind: str, skipped: Skipped | None = None) -> Document:
    """NVCaffe's FLOAT16 draws one warning for the whole file."""
    document = parse_file(path, kind, skipped)
    owners = [document, *(blocks(document, "layer") if kind == "NetParameter" else [])]
    for owner in owners:
        for field, _ in owner.message.ListFields():
            if field.enum_type and enum_name(owner.message, field.name) == "FLOAT16":
                message = f"`{field.name}` asks for FLOAT16, but NVCaffe's type fields do not lower caffec's precision"
                warn(Diagnostic("ignored-field", message, owner.origin.at(field.name).span))
                return document
    return document


def read_net(path: FilePath, skipped: Skipped | None = None) -> Document:
    document = _read(path, "NetParameter", skipped)
    for problem, block in (skipped or {}).items():
        # Only a layer can turn out not to matter.
        if block is None or not (document.message.layer or document.message.layers):
            raise problem
    return upgrade_net(document)


def read_solver(path: FilePath) -> Document:
    return upgrade_solver(_read(path, "SolverParameter"))


def read_net_or_solver(path: FilePath, skipped: Skipped | None = None) -> Document:
    try:
        return read_net(path, skipped)
    except Diagnostic as problem:
        # The parser tells a solver by all its fields, so one misspelt field does not mislead it.
        if problem.code != "solver-as-net":
            raise
    return read_solver(path)


def is_solver(document: Document) -> bool:
    return bool(document.message.DESCRIPTOR.name == "SolverParameter")


def phase_name(phase: str) -> str:
    if str(phase).upper() not in (TRAIN, TEST):
        raise Diagnostic("bad-phase", f"{quoted(str(phase))} is not a phase", help='give "TRAIN" or "TEST"')
    return phase.upper()


def direct_state(net: Document, phase: str, level: int | None = None, stages: Iterable[str] = ()) -> NetState:
    """For a net opened without a solver. As in Caffe, only the stages of the file's own state survive."""
    return NetState(phase, level or 0, (*net.message.state.stage, *stages))
