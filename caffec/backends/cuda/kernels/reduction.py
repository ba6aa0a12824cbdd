"""The frame of every reducing kernel. The order of its sums depends on the shapes alone, so results repeat.

A block works on some results at once, with a team of threads for each. If that leaves most of the GPU idle,
the terms are dealt out to several blocks, whose partial results a second kernel folds.
"""

import math
from collections.abc import Iterator, Sequence

from caffec.backends.cuda.context import Context
from caffec.backends.cuda.source import BLOCK, Launch, Source, ceil_div
from caffec.backends.cuda.tensor import Tensor
from caffec.ir.types import Shape

_WARP = 32
# Twice what the largest GPUs hold at once.
_BLOCKS_WANTED = 2048
# The fewest terms for which another thread, and another block, pays.
_TERMS_PER_THREAD = 4
_TERMS_PER_THREAD_IF_SPLIT = 16

_NEUTRAL = {"sum": 0.0, "max": -math.inf}


def _power_of_two(least: int, most: int) -> int:
    return min(1 << max(least - 1, 0).bit_length(), most)


class Reduction:
    """Making one opens the loop over terms in `source`. Emit their code, `add` them, and `finish`."""

    def __init__(
        self, source: Source, fold: str, results: Sequence[Tensor], terms: Shape, terms_adjoin: bool = True
    ) -> None:
        """`terms_adjoin` says that neighbours in memory belong to one result, and not to neighbouring results."""
        self._source, self._fold, self._results = source, fold, results
        self._folder = f"{fold.title()}<T>"
        self._count = math.prod(terms)
        result_count = results[0].size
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
        source.real("neutral", _NEUTRAL[fold])
        source.emit(
            "const int member = (threadIdx.x >> member_shift) & (members - 1);",
            "const unsigned result = blockIdx.x * teams + ((threadIdx.x >> team_shift) & (teams - 1));",
            "const bool active = result < (unsigned)results;",
        )
        # The coordinates of the thread's result, and those of the term.
        self.kept = source.unravel("(active ? result : 0)", "i", results[0].shape)
        source.emit(
            *(f"T total{number} = neutral;" for number in range(len(results))),
            "const unsigned end = active ? terms : 0;",
            "for (unsigned term = blockIdx.y * members + member; term < end; term += gridDim.y * members) {",
        )
        self.folded = source.unravel("term", "j", terms)

    def add(self, terms: Sequence[str]) -> None:
        for number, term in enumerate(terms):
            self._source.emit(f"total{number} = {self._folder}::fold(total{number}, {term});")

    def finish(self, context: Context) -> Iterator[Launch]:
        first = self._results[0]
        parts = min(_BLOCKS_WANTED // self._blocks, self._count // (self._team * _TERMS_PER_THREAD_IF_SPLIT))
        if parts <= 1:
            yield self._launch([result.repeated(1) for result in self._results])
            return
        scratch = context.scratch((len(self._results), parts, *first.shape), first.dtype)
        partials = [scratch.at(number) for number in range(len(self._results))]
        yield self._launch(partials)
        source = Source("fold_parts", first.dtype)
        second = Reduction(source, self._fold, self._results, (parts,), terms_adjoin=False)
        place = [*second.folded, *second.kept]
        second.add([source.element(f"in{number}", partial, place) for number, partial in enumerate(partials)])
        yield second._launch([result.repeated(1) for result in self._results])

    def _launch(self, outputs: Sequence[Tensor]) -> Launch:
        """Each output has a first axis for the parts."""
        source = self._source
        source.close()
        source.emit(f"__shared__ T totals[{BLOCK}];")
        for number, output in enumerate(outputs):
            element = source.element(f"out{number}", output, ["blockIdx.y", *self.kept])
            source.emit(
                f"total{number} = fold_team<{self._folder}>(totals, total{number}, member, members, member_shift);",
                f"if (active && member == 0) {element} = total{number};",
            )
        return source.launch((self._blocks, outputs[0].shape[0]), self._team * self._teams)
