"""Runs a classifier or a detector on image files."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from caffec.api import image_nets
from caffec.api.answers import Answer, Limits, Priors, choose_decoder
from caffec.api.model import Model
from caffec.api.nets import open_trained
from caffec.diagnostics import Diagnostic, quoted
from caffec.formats.plan import Plan
from caffec.ir.net import LayerGraph
from caffec.ir.options import Options
from caffec.ir.types import Array, Shape
from caffec.runtime.data.preprocessing import Preprocessing, Size

_MAX_BATCH = 32
_VALUES_PER_BATCH = 1 << 20
# With fewer files, compiling for a batch takes longer than it saves.
_MIN_FILES_TO_BATCH = 256


class Prediction(NamedTuple):
    file: str
    # Height and width.
    size: Size
    answers: list[Answer]


class Predictor:
    """`whole` is the plan's net before any cut. `shape` is (channels, height, width)."""

    def __init__(
        self,
        plan: Plan,
        whole: LayerGraph,
        options: Options,
        settings: Preprocessing,
        shape: Shape,
        priors: Priors | None = None,
    ) -> None:
        self._input = image_nets.data_layer(whole).tops[0]
        phase = whole.state.phase
        net = open_trained(plan, phase, options, None, {**plan.shapes, self._input: (1, *shape)})
        self.model = Model(net, plan)
        if list(self.model.inputs) != [self._input]:
            advice = f"compile it with --outputs, and with --shape {self._input}=N,C,H,W"
            raise Diagnostic("missing-input", f"the net needs more than the image {quoted(self._input)}", help=advice)
        blobs = plan.state(phase).outputs or image_nets.answer_blobs(whole)
        self.decoder = choose_decoder(whole, blobs, net.info.blob_shapes, (1, *shape), priors)
        # A detector must see the whole image.
        settings = dataclasses.replace(settings, crop_size=None) if self.decoder.finds_boxes else settings
        self.reader = settings.for_input(shape)

    def predict(self, paths: Sequence[str], limits: Limits) -> Iterator[Prediction | tuple[str, Diagnostic]]:
        """For each file in order, its answers or why it could not be read."""
        size = min(_MAX_BATCH, 1 << max(0, (_VALUES_PER_BATCH // math.prod(self.reader.shape)).bit_length() - 1))
        batch = None if len(paths) >= _MIN_FILES_TO_BATCH and size > 1 and not self.decoder.finds_boxes else 1
        for inputs, files in self.reader.batches(paths, size):
            if batch is None and len(inputs) > 1:
                batch = size if self._keeps_items_apart(inputs) else 1
            parts = (inputs[start : start + (batch or 1)] for start in range(0, len(inputs), batch or 1))
            answers = (each for part in parts for each in self.decoder.decode(self._run(part), len(part), limits))
            for file, found in files:
                yield (file, found) if isinstance(found, Diagnostic) else Prediction(file, found, next(answers))

    def _run(self, inputs: Array) -> Mapping[str, Array]:
        return self.model.run({self._input: inputs}, self.decoder.blobs)

    def _keeps_items_apart(self, inputs: Array) -> bool:
        """A Reshape may fix the batch at 1, and batch statistics would make an image's answer depend on the others."""
        noise = np.random.default_rng(0).permutation(inputs.ravel()).reshape(inputs.shape)
        mixed = np.concatenate([noise[1:], inputs[:1]])
        [alone] = self._run(inputs[:1]).values()
        try:
            [together] = self._run(mixed).values()
        except Diagnostic:
            return False
        if together.shape != (len(mixed), *alone.shape[1:]):
            return False
        return bool(np.abs(together[-1:] - alone).max() <= 1e-4 * np.abs(alone).max())
