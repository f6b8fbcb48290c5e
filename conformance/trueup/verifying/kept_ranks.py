"""Ranks that serve one engine after another, since starting them takes longer than a tiny model's checks."""

from typing import Any

from trueup_engine import Engine, RankPool


class KeptRanks:
    """They end with this object, or with its process."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._pool: RankPool | None = None

    def engine(self, *arguments: Any, kind: type[Engine] = Engine, **options: Any) -> Engine:
        if self._pool is None or not self._pool.alive:  # a failure takes all ranks with it
            self._pool = RankPool(self._size)
        return kind(*arguments, **options, ranks=self._pool)
