"""Python layers for ranks to run."""

import ctypes
import os

import numpy as np

import caffe


class Halve(caffe.Layer):
    """Its `param_str`, or else $CAFFEC_TEST_MISHAP, may name a mishap, the rank that has it, and the pass, from 0."""

    def setup(self, bottom, top):
        self.mishap, rank, at = (self.param_str or os.environ.get("CAFFEC_TEST_MISHAP", "none 0 0")).split()
        self.at = int(at) if int(rank) == caffe.solver_rank() else None
        self.passes = -1

    def reshape(self, bottom, top):
        is_due = self.mishap == "reshape" and self.passes + 1 == self.at
        top[0].reshape(*bottom[0].shape, *[1] * is_due)

    def forward(self, bottom, top):
        self.passes += 1
        if self.has("test" if self.phase == caffe.TEST else "forward"):
            raise ValueError("a mishap")
        if self.has("stall") and self.phase == caffe.TRAIN:
            # Through PyDLL, the call keeps Python's lock, so no thread of this rank runs.
            ctypes.PyDLL(None).sleep(4)
        top[0].data.flat = bottom[0].data * (np.nan if self.has("nan_top") else 0.5)

    def backward(self, top, propagate_down, bottom):
        if self.has("backward"):
            raise ValueError("a mishap")
        bottom[0].diff.flat = top[0].diff * (np.nan if self.has("nan_diff") else 0.5)

    def has(self, mishap):
        return (self.mishap, self.at) == (mishap, self.passes)


class SquaredError(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        top[0].data[0] = np.square(bottom[0].data).mean() / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = bottom[0].data / bottom[0].count
