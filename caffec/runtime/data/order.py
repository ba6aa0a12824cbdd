"""The order in which a data layer takes the records of a data set whose size it knows."""

import numpy as np

from caffec.runtime.data.draws import Purpose, Seeds, draw, permutation


class RecordOrder:
    """It starts at a random one of the first `rand_skip` records. With `shuffle`, each epoch has its own order."""

    def __init__(self, size: int, shuffle: bool, rand_skip: int = 0) -> None:
        self._size = size
        self._shuffle = shuffle
        self._rand_skip = rand_skip
        self._shuffled: tuple[int, int] | None = None

    def _skip(self, seeds: Seeds) -> int:
        return int(draw(seeds.first, Purpose.SKIP, np.zeros(1), self._rand_skip)[0]) if self._rand_skip else 0

    def epoch_start(self, number: int, seeds: Seeds) -> int:
        return number - (number + self._skip(seeds)) % self._size

    def places(self, numbers: list[int], seeds: Seeds) -> list[int]:
        """Where in the data set the records with these numbers in the stream are."""
        skip, chosen = self._skip(seeds), []
        for number in numbers:
            epoch, place = divmod(number + skip, self._size)
            if self._shuffle:
                seed = seeds.of_epoch(number - place)
                if self._shuffled != (seed, epoch):
                    self._order = permutation(seed, Purpose.RECORD_ORDER, self._size, epoch)
                    self._shuffled = (seed, epoch)
                place = int(self._order[place])
            chosen.append(place)
        return chosen
