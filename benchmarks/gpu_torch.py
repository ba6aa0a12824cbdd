"""PyTorch's side of the GPU benchmark: one step, eagerly or as a CUDA graph."""

import gc
from collections.abc import Callable, Mapping

import torch

from benchmarks.gpu_nets import SOLVER
from benchmarks.torch_net import TorchNet
from caffec.ir.net import TRAIN
from caffec.ir.types import Array
from caffec.runtime.net import Net


class Rival:
    """A step gives the loss in training, and else the net's one output."""

    def __init__(self, net: Net, feed: Mapping[str, Array], precision: str, device: str) -> None:
        # What the last net left in PyTorch's pool would count against the next.
        torch.cuda.empty_cache()
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        self._module = TorchNet(net).to(device)
        self._inputs = {name: torch.from_numpy(array).to(device) for name, array in feed.items()}
        self._training = net.graph.state.phase == TRAIN
        if self._training:
            self._inputs["label"] = self._inputs["label"].long()
        self._optimizer = torch.optim.SGD(
            self._module.parameters(), SOLVER.base_lr, SOLVER.momentum, weight_decay=SOLVER.weight_decay
        )

    def eager(self) -> Array:
        return self._step().cpu().numpy()

    def graphed(self) -> Callable[[], Array]:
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
        if not self._training:
            with torch.no_grad():
                output: torch.Tensor = next(iter(self._module(self._inputs).values()))
            return output
        self._optimizer.zero_grad()
        loss = self._module.loss(self._module(self._inputs))
        loss.backward()
        self._optimizer.step()
        return loss.detach()
