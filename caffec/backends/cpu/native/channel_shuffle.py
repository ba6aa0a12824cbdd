"""ChannelShuffle on channels-last images: each pixel's vectors are permuted in registers."""

from caffec.backends.cpu.native import loop_nest
from caffec.backends.cpu.native.codegen.emitter import Emitter
from caffec.backends.cpu.native.engine import native
from caffec.backends.cpu.native.images import all_channels_last
from caffec.backends.cpu.native.launch import Binder, kernel_inputs
from caffec.backends.cpu.native.schedule import Launch
from caffec.ir.graph import Node
from caffec.ir.opset import ChannelShuffle

# The code is unrolled over the channels, and each vector is merged from about as many as the shorter side of the table.
_MAX_CHANNELS = 2048
_MAX_MERGED = 8


def _is_small(node: Node) -> bool:
    channels = node.inputs[0].shape[1]
    groups = node.op.groups if isinstance(node.op, ChannelShuffle) else 1
    return channels <= _MAX_CHANNELS and min(groups, channels // groups) <= _MAX_MERGED


@native.kernel(ChannelShuffle, accepts=_is_small, needs=all_channels_last)
def bind_channel_shuffle(node: Node[ChannelShuffle], binder: Binder) -> list[Launch]:
    values, channels = [node.inputs[0], node.outputs[0]], node.inputs[0].shape[1]
    function = binder.function(_shuffle_kernel, channels, node.op.groups)
    return [loop_nest.launch_over(binder, function, [], values, loop_nest.across(1, values), work=channels)]


def _shuffle_kernel(k: Emitter, channels: int, groups: int) -> None:
    words, task, _ = kernel_inputs(k)
    nest = loop_nest.Nest(k, words, task, 2)
    sources = [channel % groups * (channels // groups) + channel // groups for channel in range(channels)]
    for addresses, _ in nest.rows():
        for pixel in k.range(0, nest.length):
            x, result = (k.advance(start, pixel * step) for start, step in zip(addresses, nest.steps, strict=True))
            for first in range(0, channels, k.lanes):
                wanted = sources[first : first + k.lanes]
                merged, missing = k.filled(0), set(wanted)
                while missing:
                    start = max(min(min(missing), channels - k.lanes), 0)
                    window = range(start, start + k.lanes)
                    lanes = [k.lanes + each - start if each in window else lane for lane, each in enumerate(wanted)]
                    loaded = k.load(x, start, k.some_lanes(channels))
                    merged = k.shuffle(merged, loaded, lanes + [0] * (k.lanes - len(lanes)))
                    missing.difference_update(window)
                k.store(result, first, merged, k.some_lanes(len(wanted)))
