"""Predicts a kernel's time, so that cases can be sized to it."""

import numpy as np

from trueup.contract import Case


class Pace:
    """If time is any sum of the counts in `Case.work`, a case with at most r times each count of a timed one takes at
    most r times as long. The best such bound ignores timings that compilation or a busy machine inflated.
    """

    def __init__(self) -> None:
        self._seconds: dict[tuple[int, ...], float] = {}
        self._table = np.empty((0, 0))  # [timed cases, counts + seconds]

    def record(self, case: Case, seconds: float) -> None:
        work = case.work()
        if work not in self._seconds:
            row = np.array([[*np.maximum(work, 1), seconds]])
            self._table = np.concatenate([self._table, row]) if self._seconds else row
            self._seconds[work] = seconds
        elif seconds < self._seconds[work]:
            self._table[list(self._seconds).index(work), -1] = self._seconds[work] = seconds

    def at_most(self, case: Case) -> float:
        if not self._seconds:
            return 0.0
        return float(((np.array(case.work()) / self._table[:, :-1]).max(axis=1).clip(1) * self._table[:, -1]).min())

    def fitted(self, case: Case, seconds: float) -> Case:
        """The case, or the largest of its halvings that is sure to take no longer."""
        while self.at_most(case) > seconds and (half := case.halved()):
            case = half
        return case
