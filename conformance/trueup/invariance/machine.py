"""Histories of submit, step, abort and evict under memory pressure."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from trueup.invariance.audit import Audit, Pools
from trueup.invariance.rig import Rig
from trueup.violations import Violation, engine_errors
from trueup.words import counted

Action = tuple[Any, ...]  # the name of a method of `Audit`, and its arguments


@dataclass(frozen=True)
class History:
    pools: Pools
    actions: tuple[Action, ...]

    @property
    def size(self) -> int:
        return len(self.actions)

    def play(self, rig: Rig) -> set[str]:
        """The events that occurred. Raises `Violation`."""
        audit = Audit(rig, self.pools)
        for action in self.actions:
            _perform(audit, action)
        return audit.events

    def describe(self) -> str:
        names, pools = ", ".join(action[0].replace("_", " ") for action in self.actions), self.pools
        return (
            f"{names}, on {counted(pools.pages, 'page')} of {pools.page_size} "
            f"and {pools.window_pages} for a window of {pools.window}"
        )


def _perform(audit: Audit, action: Action) -> None:
    with engine_errors():
        getattr(audit, action[0])(*action[1:])


# It has each of the audit's events, so that a short run does not depend on luck.
FIXED_HISTORY = History(
    Pools(
        window=5,
        page_size=2,
        pages=11,
        spare_window_pages=6,
        step_tokens=6,
        max_requests=8,
        prefix_cache=True,
        graphs=True,
    ),
    (
        ("submit", 1, 0, [0, 1] * 7, 2),
        ("step", 1),
        ("fail_step",),
        ("abort", 0),
        ("submit", 1, 11, [1], 2),
        ("step", 2),
        ("evict", 1),
        *[("submit", 1, 0, [output, 1], output) for output in (9, 10, 11, 3)],
        ("finish",),
    ),
)
_POOLS = st.builds(
    Pools,
    window=st.sampled_from([5, 8, 1]),
    page_size=st.integers(1, 4),
    pages=st.integers(2, 24),
    spare_window_pages=st.integers(0, 12),
    step_tokens=st.sampled_from([16, 7, 4, 2, 1]),
    max_requests=st.sampled_from([8, 3]),
    prefix_cache=st.sampled_from([True, True, True, False]),
    graphs=st.sampled_from([True, True, False]),
)
_STEPS = st.integers(0, 3)  # after another action, so that requests get somewhere
# Two kinds of token, so that unrelated prompts have pages in common.
_REQUEST = st.tuples(
    st.integers(1, 4), st.integers(0, 30), st.lists(st.integers(0, 1), min_size=1, max_size=12), st.integers(1, 10)
)


class CacheMachine(RuleBasedStateMachine):
    """Calls `ended` once for each history, with its violation if any, and the events that occurred in it."""

    def __init__(self, rig: Rig, ended: Callable[[History, Violation | None, set[str]], None]) -> None:
        super().__init__()
        self._rig, self._ended = rig, ended
        self._audit: Audit | None = None
        self._actions: list[Action] = []

    def _act(self, *action: Any) -> None:
        audit = self._audit
        assert audit
        self._actions.append(action)
        try:
            _perform(audit, action)
        except Violation as violation:
            self._audit = None
            self._ended(History(audit.pools, tuple(self._actions)), violation, audit.events)
            raise

    def _has_requests(self) -> bool:
        return bool(self._audit and self._audit.owed)

    @initialize(pools=_POOLS, requests=st.lists(_REQUEST, min_size=2, max_size=5))
    def start(self, pools: Pools, requests: list[Action]) -> None:
        self._audit = Audit(self._rig, pools)
        self.submit(requests, 0)

    @rule(requests=st.lists(_REQUEST, min_size=1, max_size=3), steps=_STEPS)
    def submit(self, requests: list[Action], steps: int) -> None:
        for request in requests:
            self._act("submit", *request)
        self.step(steps)

    @precondition(_has_requests)
    @rule(count=st.integers(1, 6))
    def step(self, count: int) -> None:
        if count:
            self._act("step", count)

    @precondition(_has_requests)
    @rule(steps=_STEPS)
    def fail_step(self, steps: int) -> None:
        self._act("fail_step")
        self.step(steps)

    @precondition(_has_requests)
    @rule(nth=st.integers(0, 7), steps=_STEPS)
    def abort(self, nth: int, steps: int) -> None:
        self._act("abort", nth)
        self.step(steps)

    @rule(pages=st.none() | st.integers(1, 4))
    def evict(self, pages: int | None) -> None:
        self._act("evict", pages)

    def teardown(self) -> None:
        if audit := self._audit:
            self._act("finish")
            self._ended(History(audit.pools, tuple(self._actions)), None, audit.events)
