"""A small net in int8, held to the reference engine's imitation of it."""

import numpy as np

from caffec.api.nets import open_net, open_twin
from caffec.grammar import parse_text
from caffec.ir.net import NetState
from caffec.ir.options import InputScale, Options
from tests.plans.nets import BYTES


def checked_int8_net(options):
    def opened(**chosen):
        return open_net(parse_text(BYTES, "NetParameter"), NetState("TEST"), Options(**chosen), seed=0)

    exact, feed = opened(), {"data": np.random.default_rng(0).standard_normal((2, 3, 41, 37))}
    bottoms = {i: each.bottoms[0] for i, each in enumerate(exact.graph.layers) if each.type == "Convolution"}
    blobs = exact.forward(feed, observe=[*bottoms.values(), "out"]).blobs
    ends = {index: (min(blobs[name].min(), 0), blobs[name].max()) for index, name in bottoms.items()}
    scales = [InputScale(i, float(b - a) / 255, round(255 * a / (a - b))) for i, (a, b) in ends.items()]
    net = opened(scales=tuple(scales), verify_passes=True, **options)
    imitating = Options(optimize=False, precision="int8", scales=tuple(scales))
    found, expected = (
        x.forward(feed).blobs["out"] for x in (net, open_twin(net, parse_text(BYTES, "NetParameter"), imitating))
    )
    # Only numbers that lie at a tie may round the other way.
    assert (
        10 * np.linalg.norm(found - expected) < np.linalg.norm(expected - blobs["out"]) < np.linalg.norm(expected) / 20
    )
    return net
