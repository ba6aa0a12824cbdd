"""PyTorch's side of the GPU benchmark, set up for each precision as its users would.

exact: eager, with TF32 off.
tf32: eager at its defaults, which allow TF32 in convolutions only.
bf16: autocast, channels-last, a fused optimiser and a CUDA graph.

All three have cuDNN's autotuning on, as caffec has.
"""

import gc
import io
import random
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.gpu_nets import MEAN, SCALE, SOLVER
from benchmarks.torch_net import TorchNet
from caffec import proto
from caffec.backends.cpu.cores import usable_cores
from caffec.ir.net import TRAIN
from caffec.ir.types import Array
from caffec.runtime.net import Net


class Rival:
    """A step gives the loss in training, and else the net's one output."""

    def __init__(self, net: Net, feed: Mapping[str, Array], precision: str, device: str) -> None:
        # What the last net left in PyTorch's pool would count against the next.
        torch.cuda.empty_cache()
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = precision != "exact", False
        self._device, self._is_tuned = device, precision == "bf16"
        layout = torch.channels_last if self._is_tuned else torch.contiguous_format
        self._module = TorchNet(net).to(device, memory_format=layout)
        self._inputs = {
            name: torch.from_numpy(array).to(device).long()
            if name == "label"
            else torch.from_numpy(array).to(device, memory_format=layout, copy=True)
            for name, array in feed.items()
        }
        self._training = net.graph.state.phase == TRAIN
        self._optimizer = torch.optim.SGD(
            self._module.parameters(),
            SOLVER.base_lr,
            SOLVER.momentum,
            weight_decay=SOLVER.weight_decay,
            fused=self._is_tuned or None,
        )

    def as_run(self) -> Callable[[], Array]:
        return self._graphed() if self._is_tuned and self._device == "cuda" else self.eager

    def feed(self, batch: list[torch.Tensor]) -> None:
        """Images as bytes, and labels. They go into the same tensors each time, as a graph needs."""
        images, labels = self._inputs.values()
        images.copy_(batch[0].to(self._device, non_blocking=True)).sub_(MEAN).mul_(SCALE)
        labels.copy_(batch[1], non_blocking=True)

    def eager(self) -> Array:
        return self._step().cpu().numpy()

    def _graphed(self) -> Callable[[], Array]:
        # PyTorch asks for a warm-up on a stream other than the default.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                self._step()
        torch.cuda.current_stream().wait_stream(side)
        self._optimizer.zero_grad()
        # Were a dead net's memory freed during PyTorch's capture, the capture would fail.
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = self._step()

        def replay() -> Array:
            graph.replay()
            return result.cpu().numpy()

        return replay

    def _step(self) -> torch.Tensor:
        self._optimizer.zero_grad()
        # A graph cannot be captured with autocast's cache on.
        autocast = torch.autocast(self._device, torch.bfloat16, enabled=self._is_tuned, cache_enabled=False)
        with autocast, torch.set_grad_enabled(self._training):
            outputs = self._module(self._inputs)
            result: torch.Tensor = self._module.loss(outputs) if self._training else next(iter(outputs.values()))
        if self._training:
            result.backward()
            self._optimizer.step()
        return result.detach().float()


class _Jpegs(IterableDataset[tuple[torch.Tensor, int]]):
    def __init__(self, database: Path, side: int) -> None:
        self._database, self._side = database, side

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        import lmdb
        from PIL import Image

        with lmdb.open(str(self._database), readonly=True, lock=False) as database, database.begin() as reader:
            while True:
                for _, value in reader.cursor():
                    datum = proto.message_class("Datum").FromString(value)
                    pixels = np.atleast_3d(Image.open(io.BytesIO(datum.data)))
                    top, left = (random.randint(0, length - self._side) for length in pixels.shape[:2])
                    crop = pixels[top : top + self._side, left : left + self._side][:, :: random.choice((1, -1))]
                    yield torch.from_numpy(crop.copy()).permute(2, 0, 1), datum.label


def jpeg_batches(database: Path, like: Mapping[str, Array], device: str) -> Generator[list[torch.Tensor], None, None]:
    batch, _, side, _ = next(iter(like.values())).shape
    yield from DataLoader(_Jpegs(database, side), batch, num_workers=usable_cores(), pin_memory=device == "cuda")
