"""Flags as gflags reads them, and exit statuses."""

import errno
import sys

import pytest

from caffec.cli.actions import ACTIONS, Argument, Flag, action
from caffec.cli.main import main, tool_main
from caffec.diagnostics import Diagnostic
from caffec.log import logger


@pytest.fixture
def probe(monkeypatch):
    """Registers the command `probe`, and gives the list of its calls' arguments."""
    main(["--help"])
    monkeypatch.setattr(ACTIONS, "_entries", dict(ACTIONS._entries))
    calls = []
    failures = {
        "diagnostic": Diagnostic("bad", "it broke"),
        "disk": OSError(errno.ENOSPC, "No space left", "out"),
        "memory": MemoryError(),
    }

    @action(
        "probe",
        "record the arguments, 100% of them",
        Argument("db", "where"),
        Argument("out", "where to", optional=True),
        Flag("shuffle", False, "a switch"),
        Flag("check", True, "a switch that starts on"),
        Flag("resize_height", 0, "a size"),
        Flag("iterations", None, "a count", type=int),
        Flag("model", "", "a file", short="m"),
        Flag("backend", "lmdb", "a choice", choices=("lmdb", "leveldb")),
        Flag("shape", None, "many", repeat=True),
        Flag("dump-ir", None, "an optional value", bare="final", metavar="PASS"),
        Flag("optimize", 2, "a level", short="O"),
    )
    def run(args):
        calls.append(args)
        logger.info("probing")
        if args.db in failures:
            raise failures[args.db]

    yield calls
    logger.setLevel("INFO")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("probe a", {"db": "a", "out": None, "shuffle": False, "check": True, "shape": [], "dump_ir": None}),
        ("probe a -shuffle b --nocheck", {"out": "b", "shuffle": True, "check": False}),
        ("probe a --shuffle=YES -check=false", {"shuffle": True, "check": False}),
        ("probe --no-check a", {"check": False}),
        ("-resize-height 3 --iterations=-4 probe a", {"resize_height": 3, "iterations": -4}),
        ("probe a -iterations 1 -iterations -2", {"iterations": -2}),
        ("-model probe probe probe", {"model": "probe", "db": "probe"}),
        ("probe a -m=x=y", {"model": "x=y"}),
        ("probe a -model=", {"model": ""}),
        ("probe a --shape x=1 -shape=y=2", {"shape": ["x=1", "y=2"]}),
        ("probe --dump-ir a", {"dump_ir": "final", "db": "a"}),
        ("probe a --dump_ir=fuse -O0", {"dump_ir": "fuse", "optimize": 0}),
        ("probe -alsologtostderr -v 1 -- -a --help", {"db": "-a", "out": "--help"}),
    ],
)
def test_flags(probe, line, expected):
    assert main(line.split()) == 0
    assert {name: getattr(probe[0], name) for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "no known command"),
        ("prob a", 'did you mean "probe"'),
        ("probe", "required: DB"),
        ("probe a b stray", "stray"),
        ("probe a -shufle", 'did you mean "shuffle"'),
        ("-shufle probe a", 'did you mean "shuffle"'),
        ("probe a -iterations", "needs a value"),
        ("probe a -iterations many", "'many'"),
        ("probe a -shuffle=maybe", "'maybe'"),
        ("probe a -backend sql", "leveldb"),
        ("probe diagnostic", "error[bad]: it broke"),
        ("probe disk", '"out": No space left'),
        ("probe memory", "out of memory"),
    ],
)
def test_failures_give_a_message_and_status_1(probe, capsys, line, words):
    assert main(line.split()) == 1
    assert words in capsys.readouterr().err


def test_help(probe, capsys):
    assert main(["--help"]) == 0
    assert "record the arguments" in capsys.readouterr().out
    assert main(["probe", "-h"]) == 0
    text = capsys.readouterr().out
    assert "usage: caffec probe DB [OUT]" in text and "--dump-ir[=PASS]" in text and not probe


def test_the_programs_name_matters(probe, monkeypatch, capsys):
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["/bin/caffe", "-version"])
    assert main() == 0 and capsys.readouterr().out == "caffe version 1.0.0\n"
    monkeypatch.setattr(sys, "argv", ["/bin/probe.bin", "-shuffle", "a"])
    assert tool_main() == 0 and probe[0].db == "a"


def test_glog_flags(probe, tmp_path, monkeypatch, capsys):
    assert main(["probe", "a", "-minloglevel=1"]) == 0
    assert "probing" not in capsys.readouterr().err
    monkeypatch.setenv("GLOG_log_dir", str(tmp_path))
    assert main(["probe", "a", "-logtostderr"]) == 0 and not list(tmp_path.iterdir())
    assert main(["probe", "diagnostic"]) == 1
    lines = (tmp_path / "caffec.INFO").read_text().splitlines()
    assert [(line[0], line.partition("] ")[2]) for line in lines] == [
        ("I", "probing"),
        ("F", "error[bad]: it broke"),
    ]
    assert main(["probe", "a", "-log_dir", str(tmp_path / "missing")]) == 0
    assert "cannot write a log" in capsys.readouterr().err
