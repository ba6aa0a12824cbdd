"""The frame of every reducing kernel. The order of its sums depends on the shapes alone, so results repeat.

A block works on some results at once, with a team of threads for each. If that leaves most of the GPU idle,
the terms are dealt out to several blocks, whose partial results a second kernel folds.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Protocol

from caffec.backends.cuda.context import Context
from caffec.backends.cuda.kernels.loops import in_vectors
from caffec.backends.cuda.source import BLOCK, Launch, Source, ceil_div
from caffec.backends.cuda.tensor import Tensor
from caffec.ir.types import Shape

_WARP = 32
# Twice what the largest GPUs hold at once.
_BLOCKS_WANTED = 2048
# The fewest terms for which another thread, and another block, pays.
_TERMS_PER_THREAD = 4
_TERMS_PER_THREAD_IF_SPLIT = 16

# The members of each fold's state, and those of them that are its results.
_STATES = {"sum": [""], "max": [""], "moments": [".count", ".mean", ".squares"]}
_RESULTS = {**_STATES, "moments": [".mean", ".squares"]}


def _power_of_two(least: int, most: int) -> int:
    return min(1 << max(least - 1, 0).bit_length(), most)


class Epilogue(Protocol):
    """Elementwise work on tensors of the results' shape."""

    @property
    def inputs(self) -> Sequence[Tensor]: ...

    @property
    def outputs(self) -> Sequence[Tensor]: ...

    def emit(self, source: Source, place: Sequence[str]) -> None: ...


class Reduction:
    """Making one opens the loop over terms in `source`. Emit their code, `add` them, and `finish`."""

    def __init__(
        self,
        source: Source,
        fold: str,
        results: Sequence[Tensor],
        terms: Shape,
        terms_adjoin: bool = True,
        lanes: int = 1,
    ) -> None:
        """`terms_adjoin` says that neighbours in memory belong to one result, and not to neighbouring results.

        A thread takes so many `lanes` of neighbours at once, so the last axis of `terms` or of `kept` counts vectors.
        """
        self._source, self._fold, self._results = source, fold, results
        self._count = math.prod(terms)
        self._states = len(results) // len(_RESULTS[fold])
        self._lanes, self._result_lanes = lanes, 1 if terms_adjoin else lanes
        shape = in_vectors(results[0], self._result_lanes).shape
        result_count = math.prod(shape)
        largest_team = BLOCK if terms_adjoin else BLOCK // _power_of_two(result_count, _WARP)
        self._team = _power_of_two(ceil_div(self._count, _TERMS_PER_THREAD), largest_team)
        self._teams = _power_of_two(result_count, BLOCK // self._team)
        self._blocks = ceil_div(result_count, self._teams)
        # Neighbouring threads must read neighbouring memory.
        member_step, team_step = (1, self._team) if terms_adjoin else (self._teams, 1)
        source.integer("member_shift", member_step.bit_length() - 1)
        source.integer("team_shift", team_step.bit_length() - 1)
        source.integer("members", self._team)
        source.integer("teams", self._teams)
        source.integer("results", result_count)
        source.integer("terms", self._count)
        source.emit(
            f"typedef {fold.title()}<T> Fold;",
            "const int member = (threadIdx.x >> member_shift) & (members - 1);",
            "const unsigned result = blockIdx.x * teams + ((threadIdx.x >> team_shift) & (teams - 1));",
            "const bool active = result < (unsigned)results;",
        )
        # The coordinates of the thread's result, and those of the term.
        self.kept = source.unravel("(active ? result : 0)", "i", shape)
        starts = ", ".join(["Fold::start()"] * lanes)
        source.emit(
            *(f"Fold::State total{number}[{lanes}] = {{{starts}}};" for number in range(self._states)),
            "const unsigned end = active ? terms : 0;",
            "T taken = 0;",
            "for (unsigned term = blockIdx.y * members + member; term < end; term += gridDim.y * members) {",
            "const T share = 1 / ++taken;",
        )
        self.folded = source.unravel("term", "j", terms)

    def add(self, terms: Sequence[str], lane: str = "0") -> None:
        for number, term in enumerate(terms):
            self._source.emit(f"total{number}[{lane}] = Fold::take(total{number}[{lane}], {term}, share);")

    def finish(self, context: Context, reads: Sequence[Tensor], epilogue: Epilogue | None = None) -> Iterator[Launch]:
        first, members = self._results[0], _STATES[self._fold]
        parts = min(_BLOCKS_WANTED // self._blocks, self._count // (self._team * _TERMS_PER_THREAD_IF_SPLIT))
        if parts <= 1:
            yield self._launch_last(reads, epilogue)
            return
        # A result's parts adjoin, so that a whole team can fold them.
        scratch = context.scratch((self._states * len(members), *first.shape, parts), self._source.dtype)
        rank = len(first.shape)
        partials = [scratch.at(number).with_axes([rank, *range(rank)]) for number in range(scratch.shape[0])]
        yield self._launch(partials, members).accessing(reads, [scratch])
        source = Source("fold_parts", first.dtype)
        second = Reduction(source, self._fold, self._results, (parts,))
        place = [*second.folded, *second.kept]
        elements = (source.element(f"in{number}", partial, place) for number, partial in enumerate(partials))
        for number in range(self._states):
            state = ", ".join(itertools.islice(elements, len(members)))
            source.emit(f"total{number}[0] = Fold::fold(total{number}[0], Fold::State{{{state}}});")
        yield second._launch_last([scratch], epilogue)

    def _launch_last(self, reads: Sequence[Tensor], epilogue: Epilogue | None) -> Launch:
        outputs = [result.repeated(1) for result in self._results]
        launch = self._launch(outputs, _RESULTS[self._fold], epilogue)
        more_reads, more_writes = (epilogue.inputs, epilogue.outputs) if epilogue else ((), ())
        return launch.accessing([*reads, *more_reads], [*self._results, *more_writes])

    def _launch(self, outputs: Sequence[Tensor], members: Sequence[str], epilogue: Epilogue | None = None) -> Launch:
        """There is an output for each of these members of each state, with a first axis for the parts."""
        source, lanes = self._source, self._result_lanes
        source.close()
        source.emit(f"__shared__ Fold::State totals[{BLOCK}];")
        place = ["blockIdx.y", *self.kept[:-1], f"({self.kept[-1]} * {lanes} + lane)"]
        elements = (source.element(f"out{number}", output, place) for number, output in enumerate(outputs))
        for total in (f"total{number}" for number in range(self._states)):
            source.emit(
                *(f"{total}[0] = Fold::fold({total}[0], {total}[{lane}]);" for lane in range(lanes, self._lanes)),
                "#pragma unroll",
                f"for (int lane = 0; lane < {lanes}; ++lane) {{",
                f"const Fold::State whole = fold_team<Fold>(totals, {total}[lane], member, members, member_shift);",
                *(f"if (active && member == 0) {next(elements)} = whole{member};" for member in members),
                "}",
            )
        if epilogue:
            source.emit(f"for (int lane = 0; active && member == 0 && lane < {lanes}; ++lane) {{")
            epilogue.emit(source, place[1:])
            source.close()
        return source.launch((self._blocks, outputs[0].shape[0]), self._team * self._teams)
