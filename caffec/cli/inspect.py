"""`caffec inspect`."""

import argparse

from caffec.cli import flags
from caffec.cli.actions import Argument, Flag, action
from caffec.cli.compile import SHAPE
from caffec.diagnostics import Diagnostic


@action(
    "inspect",
    "list a net's layers, shapes, parameters, FLOPs and memory, and all that keeps it from running",
    Argument("net", "a net's prototxt"),
    flags.WEIGHTS,
    Flag("phase", "TEST", "TRAIN or TEST"),
    *flags.STATE,
    SHAPE,
)
def inspect(args: argparse.Namespace) -> None:
    from caffec.export.inspection import inspect_net, read_leniently
    from caffec.export.summary import summary
    from caffec.formats.plan import checked_shapes
    from caffec.runtime.loading import read_weight_files
    from caffec.runtime.opening import direct_state, phase_name

    document, skipped = read_leniently(args.net)
    state = direct_state(document, phase_name(args.phase), args.level, args.stage)
    found = inspect_net(document, state, checked_shapes(dict(args.shape)), read_weight_files(args.weights))
    found.problems[:0] = skipped
    print(summary(found), flush=True)
    counts = {
        "unsupported layers": len(found.unsupported),
        "layers without weights": len(found.without_weights),
        "other problems": len(found.problems),
    }
    if any(counts.values()):
        raise Diagnostic("net-has-problems", "; ".join(f"{what}: {count}" for what, count in counts.items() if count))
