"""Caffe's three tools that rewrite old files in today's format."""

from __future__ import annotations

import argparse

from caffec.cli.actions import Argument, action
from caffec.grammar import parse_file
from caffec.log import logger
from caffec.proto import Document, to_text

_FILES = (
    Argument("source", "the file to read"),
    Argument("target", "the file to write, which may be SOURCE"),
)


@action("upgrade_net_proto_text", "rewrite a net's prototxt in today's format", *_FILES)
def upgrade_net_proto_text(args: argparse.Namespace) -> None:
    from caffec.grammar.upgrade import upgrade_net

    net = upgrade_net(parse_file(args.source, "NetParameter"))
    _write(args.target, to_text(net.message).encode(), "NetParameter text")


@action("upgrade_solver_proto_text", "rewrite a solver's prototxt in today's format", *_FILES)
def upgrade_solver_proto_text(args: argparse.Namespace) -> None:
    from caffec.grammar.upgrade import upgrade_solver

    solver = upgrade_solver(parse_file(args.source, "SolverParameter"))
    _write(args.target, to_text(solver.message).encode(), "SolverParameter text")


@action("upgrade_net_proto_binary", "rewrite a caffemodel in today's format", *_FILES)
def upgrade_net_proto_binary(args: argparse.Namespace) -> None:
    from caffec.formats.weights import read_net_message
    from caffec.grammar.upgrade import upgrade_net

    net = upgrade_net(Document(read_net_message(args.source)))
    _write(args.target, net.message.SerializePartialToString(), "NetParameter binary")


def _write(path: str, content: bytes, kind: str) -> None:
    from caffec.formats.atomic import replacing

    with replacing(path) as temporary:
        temporary.write_bytes(content)
    logger.info("Wrote upgraded %s proto to %s", kind, path)
