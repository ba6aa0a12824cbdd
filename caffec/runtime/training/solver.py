"""The training loop, with Caffe's order of events and its log."""

import functools
import math
import os
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from caffec.diagnostics import Diagnostic, printable, quoted, warn
from caffec.formats.files import FilePath
from caffec.formats.state import SolverSnapshot, read_state
from caffec.formats.weights import WeightsFile
from caffec.log import logger
from caffec.proto import Message
from caffec.runtime import interrupts, loading, progress, tracing
from caffec.runtime.net import Net
from caffec.runtime.ranks.group import FailedElsewhere, Group
from caffec.runtime.report import log_outputs, log_setup
from caffec.runtime.run import Result, Run, Runner
from caffec.runtime.scoring import detection_outputs, mean_result
from caffec.runtime.training import replicas, snapshots
from caffec.runtime.training.display import Display
from caffec.runtime.training.settings import NetChoice, Settings
from caffec.runtime.training.signals import Requests


class Solver:
    """`open_net` is `api.nets.open_net` with its options. `weights` replaces the solver's own `weights` field, and
    `seed` its `random_seed`.

    In a `group`, every rank makes the same calls. Only rank 0 tests, and only it touches weights and snapshot files.
    """

    def __init__(
        self,
        settings: Settings,
        open_net: Callable[..., Net],
        *,
        weights: Sequence[WeightsFile] | None = None,
        seed: int | None = None,
        group: Group | None = None,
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
        chosen = settings.train_net
        logger.info("Creating training net %s %s", "specified in" if _is_inline(chosen) else "from", chosen.source)
        self.net = open_net(
            chosen.document, chosen.state, solver=self.message, seed=seed, rank=group.rank, ranks=group.size
        )
        log_setup(self.net)
        self.test_nets: list[Net] = []
        for number, chosen in enumerate(settings.test_nets if group.leads else ()):
            logger.info("Creating test net (#%d) specified by %s", number, chosen.source)
            self.test_nets.append(open_net(chosen.document, chosen.state, seed=self.net.seed + 1 + number))
            log_setup(self.test_nets[-1])
            # A net that cannot be scored must not show only at its first test, hours from now.
            detection_outputs(self.test_nets[-1], self.message)
        if not any(any(layer.loss_weights) for layer in self.net.graph.layers):
            warn(Diagnostic("no-loss", "the train net has no loss, so it learns nothing", help="add a loss layer"))
        logger.info("Solver scaffolding done.")
        if group.leads:
            files = loading.read_weight_files(self.message.weights) if weights is None else weights
            loading.load_initial_weights(self.net, self.test_nets, files)
        if group.size > 1:
            replicas.connect(group, self.net, self.message)
            replicas.copy_weights(group, self.net)

        # What each net's passes go through. Replace one to watch them.
        self.runners: dict[Net, Runner] = {net: net for net in (self.net, *self.test_nets)}
        self._display = Display(settings)
        self._update_frozen = False
        self._sharing: set[Net] = set()
        # The iteration of the last snapshot that was written or tried.
        self._saved_at = -1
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
        try:
            self.step(last - self.iter)
        except BaseException as error:
            reports, is_level = replicas.pool_failure(self.group, error, self.iter)
            if is_level and start < self.iter != self._saved_at:
                self._rescue()
            if reports:
                raise
            self.group.check_contact()
            raise FailedElsewhere from error
        if (saves or self.agreed.terminated) and not start < self.iter == self._saved_at:
            self.snapshot()
        if self.agreed.stop:
            self.requests.stop = False
            logger.info("Optimization stopped early.")
            return
        if self._is_due(message.display):
            run = self.net.begin()
            self._display.losses.append(self._checked(self.runners[self.net].forward(run=run), run).loss)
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
            try:
                if self._is_due(message.test_interval) and (self.iter or message.test_initialization):
                    self.test_all()
                if self.agreed.stop:
                    return
                with interrupts.held(), replicas.exchanging(self.group, self.net):
                    self._iterate()
            except KeyboardInterrupt:
                # The signal that asks for a stop has cut short the compiling.
                if not self.requests.stop:
                    raise
                self._agree()
                return
            self._agree()
            if self._is_due(message.snapshot) or self.agreed.snapshot:
                self.requests.snapshot = False
                self.snapshot()

    def apply_update(self) -> None:
        """Update the weights from the gradients that the net holds, and count an iteration."""
        with interrupts.held():
            self._update([])
            self._finish_iteration()

    def reconfigure(self, message: Message) -> None:
        """Go on with other settings. The programs hold the old ones, so they are compiled again."""
        self.settings.change_to(message)
        self.keep_updates = bool(message.snapshot_diff)
        self._display.losses = deque(self._display.losses, message.average_loss)
        self._check_destination.cache_clear()
        self.net.move_to(self.net.options)

    @property
    def smoothed_loss(self) -> float:
        return self._display.smoothed_loss

    def test_all(self) -> None:
        """A stop or a failure rewinds the test nets, since the resumed run starts with these tests."""
        marks, finished = [progress.Mark(net, is_atomic=False) for net in self.test_nets], False
        try:
            for number in range(len(self.test_nets)):
                self.test(number)
            self._agree()
            finished = not self.agreed.stop
        finally:
            for mark in () if finished else marks:
                mark.rewind()

    def test(self, number: int) -> Result | None:
        """The means of a test net's outputs over its `test_iter` batches, or for detections their mean precision."""
        net = self.test_nets[number]
        logger.info("Iteration %d, Testing net (#%d)", self.iter, number)
        if net not in self._sharing:
            loading.share_weights(net, self.net)
            self._sharing.add(net)
        detections = detection_outputs(net, self.message)
        mean = mean_result(self._test_batches(net, self.message.test_iter[number]), detections)
        if self.requests.stop:
            logger.info("Test interrupted.")
            return None
        if mean:
            if self.message.test_compute_loss:
                logger.info("Test loss: %g", mean.loss)
            for name, found in detections.items():
                precision = found.mean_precision(self.message.ap_version, self.message.show_per_class_result)
                mean.blobs[name] = np.array([precision])
            log_outputs("Test", net.graph, mean.blobs)
        return mean

    def snapshot(self) -> str:
        """Gives the path of the solver state, on rank 0."""
        self._saved_at = self.iter
        self.net.calls.push_params()
        history = snapshots.finite_history(self.settings, self.net, self.iter)
        followers, path = replicas.capture_followers(self.group, self.net), ""
        if self.group.leads:
            extra = {
                "type": self.message.type,
                "losses": list(self._display.losses),
                "nets": [progress.capture(net) for net in (self.net, *self.test_nets)],
                "followers": followers,
            }
            with self.group.saving:
                path = snapshots.write_snapshot(self.settings, self.net, self.iter, history, extra)
        # A rank that went on could fail, and end this one while it writes.
        self.group.meet()
        return path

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
        self.net.calls.pull_params()
        self.iter, self._saved_at = state.iteration, -1
        self._display.start_clock(self.iter)

    def close(self) -> None:
        for net in (self.net, *self.test_nets):
            net.close()

    def _rescue(self) -> None:
        """Save the last good iteration of a run that has failed. The failure itself is what the user must see."""
        try:
            self.snapshot()
        except FailedElsewhere:
            pass
        except Diagnostic as problem:
            if problem is not self.group.lost:
                warn(problem)
                self.group.announce_failure()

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

    def _iterate(self) -> None:
        """All or nothing: if it raises, the net is as it was, down to its place in the data."""
        for callback in self.on_start:
            with interrupts.held_once():
                callback()
        runner, runs = self.runners[self.net], []
        needs_gradients = self.keep_updates or self.on_gradients_ready or self.message.debug_info or self._update_frozen
        fused = self.message.iter_size == 1 and not needs_gradients and runner.can_fuse
        mark = progress.Mark(self.net, is_atomic=fused)
        try:
            if fused:
                runs.append(runner.begin())
                result = self._checked(runner.step(self.settings.rate(self.iter), self.iter, run=runs[0]), runs[0])
                if not result.committed:
                    raise self._explain_refusal(runs)
            else:
                result = self._accumulate_gradients(runner, runs)
                for callback in self.on_gradients_ready:
                    with interrupts.held_once():
                        callback()
                self._update(runs)
        except BaseException as error:
            mark.rewind(runs if isinstance(error, KeyboardInterrupt) else ())
            raise
        self._finish_iteration(result)

    def _accumulate_gradients(self, runner: Runner, runs: list[Run]) -> Result:
        """The blobs of the last of the `iter_size` passes, and the mean loss of them all."""
        traced = self.message.debug_info and self._is_due(self.message.display)
        runner.clear_gradients()
        loss = 0.0
        for _ in range(self.message.iter_size):
            runs.append(run := runner.begin())
            result = tracing.traced_gradients(runner, run) if traced else runner.accumulate_gradients(run=run)
            loss += self._checked(result, run).loss
        return Result(result.blobs, loss / self.message.iter_size)

    def _update(self, runs: Sequence[Run]) -> None:
        if not self.runners[self.net].update(self.settings.rate(self.iter), self.iter, self._update_frozen):
            raise self._explain_refusal(runs)

    def _explain_refusal(self, runs: Sequence[Run]) -> Diagnostic:
        """An update was not made: because another rank has failed, or else because of a gradient."""
        self.group.meet()
        return tracing.explain_gradients(self.net, runs, self.iter)

    def _checked(self, result: Result, run: Run) -> Result:
        if not math.isfinite(result.loss):
            raise tracing.explain_loss(self.net, run, result.loss, self.iter)
        return result

    def _test_batches(self, net: Net, count: int) -> Iterator[Result]:
        runner = self.runners[net]
        for _ in range(count):
            self.group.check_contact()
            if self.requests.stop:
                return
            yield tracing.traced_forward(runner) if self.message.debug_info else runner.forward()

    def _finish_iteration(self, result: Result | None = None) -> None:
        is_shown = self._is_due(self.message.display)
        if result:
            self._display.losses.append(result.loss)
        if result and is_shown:
            self._display.log_speed_and_loss(self.iter)
            log_outputs("Train", self.net.graph, result.blobs)
        self._display.log_update(self.iter, self.net.gradient_norm, is_shown)
        self.iter += 1


def _is_inline(net: NetChoice) -> bool:
    return net.source.endswith("net_param")
