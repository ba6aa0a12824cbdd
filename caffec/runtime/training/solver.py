"""The training loop, with Caffe's order of events and its log."""

import functools
import math
import os
import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from caffec.compiler.options import Options
from caffec.diagnostics import Diagnostic, printable, quoted, warn
from caffec.ir.graph import Kind
from caffec.ir.types import Shape
from caffec.log import logger
from caffec.runtime import loading, tracing
from caffec.runtime.formats.files import FilePath
from caffec.runtime.formats.state import SolverSnapshot, read_state
from caffec.runtime.loading import WeightsFile
from caffec.runtime.net import Feed, Net, Result
from caffec.runtime.ranks.group import Group
from caffec.runtime.report import log_outputs, log_setup
from caffec.runtime.scoring import mean_result
from caffec.runtime.training import progress, replicas, snapshots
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
        # For any of the nets: what to feed its next pass, the blobs to observe besides its outputs, and the result.
        self.feed: Callable[[Net], Feed | None] = lambda net: None
        self.observe: Callable[[Net], Collection[str]] = lambda net: ()
        self.on_result: Callable[[Net, Result], None] = lambda net, result: None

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
            self._fine_tune(loading.read_weight_files(self.message.weights) if weights is None else weights)
        if group.size > 1:
            replicas.connect(group, self.net, self.message)
            replicas.copy_weights(group, self.net)

        self._losses: deque[float] = deque(maxlen=self.message.average_loss)
        self._update_frozen = False
        self._sharing: set[Net] = set()
        self._check_destination = functools.cache(functools.partial(snapshots.check_destination, settings))
        self._displayed_at = (0, time.perf_counter())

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
            self._losses.append(self._checked(self._pass(self.net, self.net.forward)).loss)
            logger.info("Iteration %d, loss = %g", self.iter, self.smoothed_loss)
        if self._is_due(message.test_interval):
            self.test_all()
        logger.info("Optimization Done.")

    def step(self, iterations: int = 1) -> None:
        message = self.message
        if message.snapshot and self.group.leads:
            self._check_destination()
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
        return sum(self._losses) / max(len(self._losses), 1)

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
            "losses": list(self._losses),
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
        existing = self.net.weights.of_kind(Kind.HISTORY)
        self._update_frozen = False
        for (param, slot), array in zip(snapshots.history_slots(self.settings, self.net), state.history, strict=True):
            moving = bool(array.any())
            self._update_frozen |= moving and not param.lr_mult
            if moving or param.history_port(slot) in existing:
                self.net.weights.history(param, slot).write(array)
        try:
            self._resume_progress(state)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise Diagnostic("damaged-file", f"the solver state {quoted(os.fspath(path))} is damaged") from None
        self.iter = state.iteration
        self._displayed_at = (self.iter, time.perf_counter())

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

    def _fine_tune(self, files: Sequence[WeightsFile]) -> None:
        for file in files:
            logger.info("Finetuning from %s", file.name)
        if files:
            loading.assign_weights(self.net, files)
        for net in self.test_nets:
            filled = set(loading.pair_params(net.info, self.net.info))
            for file in files:
                for param, array in loading.match_weights(net.info, file).items():
                    net.weights.assign(param, array)
                    filled.add(param)
            for layer in dict.fromkeys(param.owner for param in net.info.params if param not in filled):
                message = "has weights but is not in the train net, so it is tested with its initial ones"
                warn(layer.problem("untrained-layer", message, help="give it the name that it has in the train net"))

    def _resume_progress(self, state: SolverSnapshot) -> None:
        if state.iteration < 0:
            raise ValueError(state.iteration)
        self._losses.clear()
        if not state.extra:
            logger.info("The solver state is Caffe's, which does not record the place in the data.")
            self.net.passes = state.iteration * self.message.iter_size
            return
        self._losses.extend(map(float, state.extra["losses"]))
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
            step = functools.partial(self.net.step, self.settings.rate(self.iter), self.iter)
            self._display(self._checked(self._pass(self.net, step)))
            self._finish_iteration()
            return
        self._display(self._accumulate_gradients())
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
            result = self._checked(self._pass(self.net, run))
            loss += result.loss
        return Result(result.blobs, loss / self.message.iter_size)

    def _pass(self, net: Net, run: Callable[..., Result]) -> Result:
        extra = self.observe(net)
        result = run(feed=self.feed(net), observe=list(dict.fromkeys([*net.graph.outputs, *extra])) if extra else None)
        self.on_result(net, result)
        return result

    def _checked(self, result: Result) -> Result:
        if not math.isfinite(result.loss):
            raise tracing.explain_loss(self.net, result.loss, self.iter)
        return result

    def _test_batches(self, net: Net, count: int) -> Iterator[Result]:
        run = functools.partial(tracing.traced_forward, net) if self.message.debug_info else net.forward
        for _ in range(count):
            if self.requests.stop:
                return
            result = self._pass(net, run)
            yield Result({name: result.blobs[name] for name in net.graph.outputs}, result.loss)

    def _display(self, result: Result) -> None:
        self._losses.append(result.loss)
        if not self._is_due(self.message.display):
            return
        (iteration, then), now = self._displayed_at, time.perf_counter()
        speed = f"{(self.iter - iteration) / (now - then):g} iter/s, {now - then:g}s/{self.message.display} iters"
        logger.info("Iteration %d (%s), loss = %g", self.iter, speed, self.smoothed_loss)
        log_outputs("Train", self.net.graph, result.blobs)
        self._displayed_at = (self.iter, now)

    def _finish_iteration(self) -> None:
        settings = self.settings
        if self.message.lr_policy == "multistep" and settings.rate_steps(self.iter) > settings.rate_steps(
            self.iter - 1
        ):
            logger.info("MultiStep Status: Iteration %d, step = %d", self.iter, settings.rate_steps(self.iter))
        if self._is_due(self.message.display):
            logger.info("Iteration %d, lr = %g", self.iter, settings.rate(self.iter))
        norm, most = self.net.gradient_norm, self.message.clip_gradients
        if norm > most >= 0:
            line = "Gradient clipping: scaling down gradients (L2 norm %g > %g) by scale factor %g"
            logger.info(line, norm, most, most / norm)
        self.iter += 1


def _is_inline(net: NetChoice) -> bool:
    return net.source.endswith("net_param")
