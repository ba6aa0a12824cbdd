"""The training loop, with Caffe's order of events and its log."""

import functools
import math
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence

from caffec.diagnostics import Diagnostic, printable, quoted, warn
from caffec.formats.files import FilePath
from caffec.formats.state import SolverSnapshot, read_state
from caffec.ir.options import Options
from caffec.ir.types import Shape
from caffec.log import logger
from caffec.runtime import loading, tracing
from caffec.runtime.loading import WeightsFile
from caffec.runtime.net import Net, Result
from caffec.runtime.ranks.group import Group
from caffec.runtime.report import log_outputs, log_setup
from caffec.runtime.scoring import mean_result
from caffec.runtime.training import progress, replicas, snapshots
from caffec.runtime.training.display import Display
from caffec.runtime.training.fine_tuning import load_initial_weights
from caffec.runtime.training.settings import NetChoice, Settings
from caffec.runtime.training.signals import Requests


class Solver:
    """`weights` replaces the solver's own `weights` field, and `seed` its `random_seed`.

    In a `group`, every rank makes the same calls. Only rank 0 tests, and only it touches weights and snapshot files.
    """

    def __init__(
        self,
        settings: Settings,
        options: Options,
        *,
        weights: Sequence[WeightsFile] | None = None,
        shapes: Mapping[str, Shape] | None = None,
        seed: int | None = None,
        group: Group | None = None,
        net_type: type[Net] = Net,
    ) -> None:
        self.settings = settings
        self.message = settings.message
        self.iter = 0
        self.group = group = group or Group()
        # What this process has been asked, and what all ranks have last agreed to do.
        self.requests = Requests()
        self.agreed = Requests()
        # Called in each iteration: before the forward pass, and between the backward pass and the update.
        self.on_start: list[Callable[[], None]] = []
        self.on_gradients_ready: list[Callable[[], None]] = []
        # Whether each param's gradient must hold, after a step, what was subtracted from it.
        self.keep_updates = bool(self.message.snapshot_diff)

        if seed is None and self.message.random_seed >= 0:
            seed = self.message.random_seed
        seed = group.broadcast(secrets.randbits(32) if seed is None else seed)
        make = functools.partial(net_type, options=options, shapes=shapes)
        chosen = settings.train_net
        logger.info("Creating training net %s %s", "specified in" if _is_inline(chosen) else "from", chosen.source)
        self.net = make(
            chosen.document, chosen.state, solver=self.message, seed=seed, rank=group.rank, ranks=group.size
        )
        log_setup(self.net)
        self.test_nets: list[Net] = []
        for number, chosen in enumerate(settings.test_nets if group.leads else ()):
            logger.info("Creating test net (#%d) specified by %s", number, chosen.source)
            self.test_nets.append(make(chosen.document, chosen.state, seed=self.net.seed + 1 + number))
            log_setup(self.test_nets[-1])
        if not any(any(layer.loss_weights) for layer in self.net.graph.layers):
            warn(Diagnostic("no-loss", "the train net has no loss, so it learns nothing", help="add a loss layer"))
        logger.info("Solver scaffolding done.")
        if group.leads:
            files = loading.read_weight_files(self.message.weights) if weights is None else weights
            load_initial_weights(self.net, self.test_nets, files)
        if group.size > 1:
            replicas.connect(group, self.net, self.message)
            replicas.copy_weights(group, self.net)

        self._display = Display(settings)
        self._update_frozen = False
        self._sharing: set[Net] = set()
        self._check_destination = functools.cache(functools.partial(snapshots.check_destination, settings))

    def solve(self, until: int | None = None) -> None:
        """Train to `max_iter`, or to `until`, which always ends in a snapshot and leaves the rates as they are."""
        message = self.message
        last = message.max_iter if until is None else until
        if last <= self.iter:
            reason = f"is to stop at iteration {last} and starts at {self.iter}, so it trains nothing"
            warn(self.settings.problem("nothing-to-train", reason, "max_iter", help="raise max_iter or --iterations"))
        saves = message.snapshot_after_train or until is not None
        if saves and self.group.leads:
            self._check_destination()
            snapshots.check_pair(self.settings, max(last, self.iter))
        logger.info("Solving %s", printable(self.net.graph.name))
        logger.info("Learning Rate Policy: %s", message.lr_policy)
        start = self.iter
        self.step(last - self.iter)
        already_saved = self.iter > start and self._is_due(message.snapshot)
        if (saves or self.agreed.terminated) and not already_saved:
            self.snapshot()
        if self.agreed.stop:
            self.requests.stop = False
            logger.info("Optimization stopped early.")
            return
        if self._is_due(message.display):
            self._display.losses.append(self._checked(self.net.forward()).loss)
            logger.info("Iteration %d, loss = %g", self.iter, self.smoothed_loss)
        if self._is_due(message.test_interval):
            self.test_all()
        logger.info("Optimization Done.")

    def step(self, iterations: int = 1) -> None:
        message = self.message
        if message.snapshot and self.group.leads:
            self._check_destination()
            snapshots.check_overwrites(self.settings, self.iter, self.iter + iterations, message.snapshot)
        self._agree()
        for _ in range(iterations):
            if self._is_due(message.test_interval) and (self.iter or message.test_initialization):
                self.test_all()
            if self.agreed.stop:
                return
            self._iterate()
            self._agree()
            if self._is_due(message.snapshot) or self.agreed.snapshot:
                self.requests.snapshot = False
                self.snapshot()

    def apply_update(self) -> None:
        """Update the weights from the gradients that the net holds, and count an iteration."""
        self.net.update(self.settings.rate(self.iter), self.iter, self._update_frozen)
        self._finish_iteration()

    @property
    def smoothed_loss(self) -> float:
        return self._display.smoothed_loss

    def test_all(self) -> None:
        """A stop rewinds the test nets, since the resumed run starts with these tests."""
        before = [progress.capture(net) for net in self.test_nets]
        for number in range(len(self.test_nets)):
            self.test(number)
        self._agree()
        if self.agreed.stop:
            for net, saved in zip(self.test_nets, before, strict=True):
                progress.resume(net, saved)

    def test(self, number: int) -> Result | None:
        """The means of a test net's outputs over its `test_iter` batches."""
        net = self.test_nets[number]
        logger.info("Iteration %d, Testing net (#%d)", self.iter, number)
        if net not in self._sharing:
            loading.share_weights(net, self.net)
            self._sharing.add(net)
        mean = mean_result(self._test_batches(net, self.message.test_iter[number]))
        if self.requests.stop:
            logger.info("Test interrupted.")
            return None
        if mean:
            if self.message.test_compute_loss:
                logger.info("Test loss: %g", mean.loss)
            log_outputs("Test", net.graph, mean.blobs)
        return mean

    def snapshot(self) -> str:
        """Gives the path of the solver state, on rank 0."""
        history = snapshots.finite_history(self.settings, self.net, self.iter)
        followers = replicas.capture_followers(self.group, self.net)
        if not self.group.leads:
            return ""
        extra = {
            "type": self.message.type,
            "losses": list(self._display.losses),
            "nets": [progress.capture(net) for net in (self.net, *self.test_nets)],
            "followers": followers,
        }
        return snapshots.write_snapshot(self.settings, self.net, self.iter, history, extra)

    def restore(self, path: FilePath) -> None:
        state = SolverSnapshot(0, "", 0, [])
        if self.group.leads:
            state = read_state(path)
            state.history = snapshots.check_history(self.settings, self.net, state, path)
            if state.learned_net:
                snapshots.load_model(self.net, state, path)
        state = replicas.copy_state(self.group, state)
        replicas.copy_weights(self.group, self.net)
        self._update_frozen = snapshots.load_history(self.settings, self.net, state.history)
        try:
            self._resume_progress(state)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise Diagnostic("damaged-file", f"the solver state {quoted(os.fspath(path))} is damaged") from None
        self.iter = state.iteration
        self._display.start_clock(self.iter)

    def close(self) -> None:
        for net in (self.net, *self.test_nets):
            net.close()

    def _agree(self) -> None:
        """No rank gets past this while another has failed, so nothing that follows can save a spoilt step."""
        self.agreed = self.requests.pooled(self.group)
        if self.agreed.stop:
            self.requests.stop = True

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _resume_progress(self, state: SolverSnapshot) -> None:
        if state.iteration < 0:
            raise ValueError(state.iteration)
        self._display.losses.clear()
        if not state.extra:
            logger.info("The solver state is Caffe's, which does not record the place in the data.")
            self.net.passes = state.iteration * self.message.iter_size
            return
        self._display.losses.extend(map(float, state.extra["losses"]))
        keep_seed = self.message.random_seed >= 0
        replicas.resume_own(self.group, self.net, state.extra, keep_seed)
        for net, saved in zip(self.test_nets, state.extra["nets"][1:], strict=False):
            progress.resume(net, saved, keep_seed)

    @property
    def _can_fuse(self) -> bool:
        needs_gradients = self.keep_updates or self.on_gradients_ready or self.message.debug_info
        return self.net.is_one_unit and self.message.iter_size == 1 and not (needs_gradients or self._update_frozen)

    def _iterate(self) -> None:
        for callback in self.on_start:
            callback()
        if self._can_fuse:
            self._show(self._checked(self.net.step(self.settings.rate(self.iter), self.iter)))
            self._finish_iteration()
            return
        self._show(self._accumulate_gradients())
        for callback in self.on_gradients_ready:
            callback()
        self.apply_update()

    def _accumulate_gradients(self) -> Result:
        """The blobs of the last of the `iter_size` passes, and the mean loss of them all."""
        traced = self.message.debug_info and self._is_due(self.message.display)
        run = functools.partial(tracing.traced_gradients, self.net) if traced else self.net.accumulate_gradients
        self.net.weights.clear_gradients()
        loss = 0.0
        for _ in range(self.message.iter_size):
            result = self._checked(run())
            loss += result.loss
        return Result(result.blobs, loss / self.message.iter_size)

    def _checked(self, result: Result) -> Result:
        if not math.isfinite(result.loss):
            raise tracing.explain_loss(self.net, result.loss, self.iter)
        return result

    def _test_batches(self, net: Net, count: int) -> Iterator[Result]:
        run = functools.partial(tracing.traced_forward, net) if self.message.debug_info else net.forward
        for _ in range(count):
            if self.requests.stop:
                return
            yield run()

    def _show(self, result: Result) -> None:
        self._display.losses.append(result.loss)
        if self._is_due(self.message.display):
            self._display.log_speed_and_loss(self.iter)
            log_outputs("Train", self.net.graph, result.blobs)

    def _finish_iteration(self) -> None:
        self._display.log_update(self.iter, self.net.gradient_norm, with_rate=self._is_due(self.message.display))
        self.iter += 1


def _is_inline(net: NetChoice) -> bool:
    return net.source.endswith("net_param")
