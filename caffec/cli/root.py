"""`caffec root`: makes a folder work as a built CAFFE_ROOT, and undoes that.

Each file that it writes ends in a checksum. That is all the record there is, so nothing in the folder can make an
undo remove a file of the user's, or one that the user has edited.
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import re
import shlex
import sys
import zlib
from pathlib import Path

from caffec import system
from caffec.cli.actions import ACTIONS, Argument, Flag, action
from caffec.diagnostics import Diagnostic, printable, quoted
from caffec.formats.atomic import replacing, writing
from caffec.formats.stopping import deferring_signals

_BACKUP = ".before-caffec"
# The folders that were made for a file go with it.
_FOOTER = "# Written by `caffec root`, with {folders} of its folders; `--undo` removes it. Checksum {checksum:08x}\n"
_FOOTER_FOLDERS = re.compile(rb"with (\d) of its folders")

_PROGRAMS = {
    "build/tools": (
        *("compute_image_mean", "convert_imageset", "extract_features"),
        *("upgrade_net_proto_binary", "upgrade_net_proto_text", "upgrade_solver_proto_text"),
        *("convert_annoset", "create_label_map", "get_image_size"),
    ),
    "build/examples/cifar10": ("convert_cifar_data",),
    "build/examples/cpp_classification": ("classification",),
    "build/examples/mnist": ("convert_mnist_data",),
    "build/examples/siamese": ("convert_mnist_siamese_data",),
}
# Both sh and Python can read it, since a `#!` line takes neither spaces nor a long path.
_LAUNCHER = """\
#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys

from caffec.cli.main import {entry}

if __name__ == "__main__":
    sys.exit({entry}())
"""
# `caffe.__file__` stays here, since scripts find the ImageNet mean by it. A fork's own modules stay importable.
_PACKAGE = """\
import os as _os

import caffec as _caffec

__path__.insert(0, _os.path.join(_os.path.dirname(_caffec.__path__[0]), "caffe"))
with open(_os.path.join(__path__[0], "__init__.py"), encoding="utf-8") as _file:
    exec(compile(_file.read(), _file.name, "exec"))
"""
_MESSAGES = """\
import sys

import caffe.proto.caffe_pb2

sys.modules[__name__] = caffe.proto.caffe_pb2
"""


@action(
    "root",
    "make a folder work as a built CAFFE_ROOT",
    Argument("dir", "a clone of Caffe or of a fork, or the place where a project looks for one"),
    Flag("undo", False, "remove what this command wrote, and put back what it moved aside"),
)
def root(args: argparse.Namespace) -> None:
    if not system.HAS_SHELL:
        message = "the programs of a CAFFE_ROOT are shell scripts, which Windows does not run"
        advice = "`import caffe` works in any folder, and caffe.exe and Caffe's tools are beside caffec.exe"
        raise Diagnostic("not-on-windows", message, help=advice)
    folder = Path(os.path.realpath(args.dir))
    files = {_place(folder, name): text for name, text in _contents().items()}
    # Ctrl-C waits, and a failure takes back all that was done before it.
    with deferring_signals(), contextlib.ExitStack() as rollback:
        if args.undo:
            lines = [line for path in reversed(files) for line in _remove(path)]
        else:
            lines = [line for path, text in files.items() for line in _install(path, text, rollback)]
        rollback.pop_all()
    for line in lines:
        print(printable(line.replace(os.path.join(folder, ""), "")))
    if args.undo:
        print(f"{quoted(args.dir)} has none of caffec's files now" if lines else "There was nothing to undo")
    else:
        print(f"{quoted(args.dir)} works as CAFFE_ROOT. To undo that: caffec root --undo {shlex.quote(args.dir)}")


def _contents() -> dict[str, str]:
    programs = {"build/tools/caffe": "main"}
    programs |= {
        f"{path}/{name}": "tool_main" for path, names in _PROGRAMS.items() for name in names if name in ACTIONS
    }
    launchers = {
        name + suffix: _LAUNCHER.format(python=shlex.quote(sys.executable), entry=entry)
        for name, entry in programs.items()
        for suffix in ("", ".bin")
    }
    return launchers | {"python/caffe/__init__.py": _PACKAGE, "python/caffe/proto/caffe_pb2.py": _MESSAGES}


def _place(folder: Path, name: str) -> Path:
    """Links among its folders are followed, such as `build` to `.build_release`, but not out of the root."""
    path = folder / name
    place = Path(os.path.realpath(path.parent), path.name)
    if not place.is_relative_to(folder):
        link = next(parent for parent in reversed(path.parents) if parent.is_symlink())
        message = f"{quoted(str(link))} is a link to another place, which this command does not change"
        raise Diagnostic("linked-folder", message, help="remove the link, or give the folder that it leads into")
    return place


def _signed(content: bytes, folders: int) -> bytes:
    return content + _FOOTER.format(folders=folders, checksum=zlib.crc32(content)).encode()


def _own_folders(path: Path) -> int | None:
    """How many folders were made for this file, or None if it is not as this command wrote it."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size > 1 << 16:
        return None
    content = path.read_bytes()
    body = b"".join(content.splitlines(keepends=True)[:-1])
    match = _FOOTER_FOLDERS.search(content, len(body))
    return int(match[1]) if match and content == _signed(body, int(match[1])) else None


def _backups(path: Path) -> tuple[list[Path], Path]:
    """Those that exist, oldest first, and the next name."""
    names = (path.with_name(f"{path.name}{_BACKUP}{number if number > 1 else ''}") for number in itertools.count(1))
    existing = []
    while os.path.lexists(name := next(names)):
        existing.append(name)
    return existing, name


def _install(path: Path, text: str, rollback: contextlib.ExitStack) -> list[str]:
    lines = []
    with writing(path):
        folders = _own_folders(path)
        if folders is None:
            rollback.callback(_remove, path)
            missing = list(itertools.takewhile(lambda parent: not parent.exists(), path.parents))
            folders = min(len(missing), 9)
            if os.path.lexists(path):
                lines.append(f"moved {path} to {path.rename(_backups(path)[1])}")
            path.parent.mkdir(parents=True, exist_ok=True)
        content = _signed(os.fsencode(text), folders)
        if path.exists() and path.read_bytes() == content:
            return []
        with replacing(path) as temporary:
            temporary.write_bytes(content)
            if text.startswith("#!"):
                mode = temporary.stat().st_mode
                temporary.chmod(mode | (mode & 0o444) >> 2)
    return [*lines, f"wrote {path}"]


def _remove(path: Path) -> list[str]:
    lines, backups = [], _backups(path)[0]
    with writing(path):
        folders = _own_folders(path)
        if folders is not None:
            path.unlink()
            lines.append(f"removed {path}")
            cache = Path(importlib.util.cache_from_source(path))
            if path.suffix == ".py":
                cache.unlink(missing_ok=True)
                _remove_if_empty([cache.parent])
            _remove_if_empty(list(path.parents[:folders]))
        if backups and os.path.lexists(path):
            lines.append(f"kept both {path}, which is not as caffec wrote it, and {backups[-1]}")
        elif backups:
            lines.append(f"moved {backups[-1]} back to {backups[-1].rename(path)}")
    return lines


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()
