"""The properties of disaggregation: keys and state from another engine change no result, and a dead peer costs no page.

The two engines talk over their real link, but take turns in one thread, so that a workload always runs the same way.
"""

import pkgutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup.invariance.driving import JUNK_BYTE, Driver, Served, serve
from trueup.invariance.properties import Property, everything
from trueup.invariance.rig import Rig
from trueup.invariance.workloads import Ask, Workload
from trueup.verifying.choice_log import ChoiceLog
from trueup.violations import Violation
from trueup_engine import DecodeEngine, Engine, PrefillEngine, StepTrace, Update

PATIENCE = 600.0  # seconds for a prompt, which may have to compile kernels
NOTICE = 10.0  # seconds in which a closed link must show
_OTHER_PAGES = MappingProxyType({4: 3, 3: 4, 7: 1, 16: 2})  # the prefill engine's, by the decoding one's
_DOOMED = tuple(range(100, 112))


class _Pair(Driver):
    engine: DecodeEngine

    def __init__(self, prefiller: PrefillEngine, deaths: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.prefiller, self.deaths = prefiller, deaths
        self._other = Driver(prefiller, self.workload, Served(), JUNK_BYTE)

    def run(self) -> None:
        if self.deaths:
            self._prefiller_dies()
            self._decoder_dies()
        super().run()
        self._until(lambda: not self.prefiller.guests, "the prefill engine keeps a request that has ended")
        self._require_no_pages("all requests have ended")
        self.served.events["handed over"] = self.engine.handed_over

    def before_step(self) -> None:
        asked = self.engine.asked
        self._until(lambda: all(each.complete for each in asked.values()), "a prompt's keys have not come")
        super().before_step()

    def _until(self, done: Callable[[], Any], problem: str, seconds: float = PATIENCE, *, steps: bool = True) -> None:
        deadline = time.monotonic() + seconds
        while not done():
            if time.monotonic() > deadline:
                raise Violation(f"after {seconds:g} s, {problem}", "hang")
            self.prefiller.read_letters()
            if steps and self.prefiller.busy:
                self._other.before_step()
                self.prefiller.step()
            self.engine.read_letters(0.001)

    def _prefiller_dies(self) -> None:
        [link] = self.prefiller.links
        send, sent = link.send, list[str]()

        def only_the_first(kind: str, *payload: Any, **fields: Any) -> None:
            if not sent:
                send(kind, *payload, **fields)
            sent.append(kind)

        link.send = only_the_first  # type: ignore[method-assign]
        request_id = self._submit_doomed()
        self._until(lambda: self.engine.asked[request_id].state, "no part of a prompt's keys has come")
        link.cut("it was made to fail")
        self._require_failure(request_id, "the prefill engine died in mid-transfer")

    def _decoder_dies(self) -> None:
        """The prefill engine takes no step after the death, so it cannot be rid of the request by finishing it."""
        request_id, prefiller = self._submit_doomed(), self.prefiller
        self._until(lambda: prefiller.guests, "a new link has not brought the next request", steps=False)
        budget, prefiller.scheduler.step_tokens = prefiller.scheduler.step_tokens, 1
        prefiller.step()
        prefiller.scheduler.step_tokens = budget
        assert self.engine.link
        self.engine.link.cut("it was made to fail")
        self._until(lambda: not prefiller.links, "the prefill engine has not seen its peer die", NOTICE, steps=False)
        self._require_failure(request_id, "the decoding engine's link died in mid-prompt")

    def _submit_doomed(self) -> int:
        self.prefiller.evict()
        return self.engine.submit(_DOOMED[: max(3, self.workload.asks[0].length)], max_tokens=1)

    def _require_failure(self, request_id: int, event: str) -> None:
        asked = self.engine.asked
        self._until(lambda: request_id not in asked, f"a request still waits, though {event}", NOTICE, steps=False)
        updates: list[Update] = self.engine.step()
        if [each.completion and each.completion.finish_reason for each in updates] != ["error"]:
            raise Violation(f"{event}, and its request did not end once with an error")
        self._require_no_pages(event)

    def _require_no_pages(self, event: str) -> None:
        for side, engine in (("prefill", self.prefiller), ("decoding", self.engine)):
            for name, pool in engine.stats().pools.items():
                if pool.held:
                    raise Violation(
                        f"{event}, but the {side} engine still holds {pool.held} of its {name} pool's pages"
                    )
            engine.check_integrity()


def _serve(
    layouts: tuple[str | None, str | None],
    deaths: bool,
    rig: Rig,
    workload: Workload,
    *,
    exact: bool = False,
    log: ChoiceLog | None = None,
) -> Served:
    """The engine class under test may name other classes for the two sides."""
    tested = pkgutil.resolve_name(rig.setup.engine)
    sending, receiving = ({"layout": each, "backend": rig.backend} if each else {} for each in layouts)
    (receiving or sending or {})["ranks"] = rig.ranks

    def renamed(trace: StepTrace) -> None:
        def theirs(ids: np.ndarray) -> np.ndarray:
            return np.array([guest.id if (guest := prefiller.guests.get(each)) else -1 for each in ids.tolist()])

        assert log is not None
        log(replace(trace, records=[replace(each, request_ids=theirs(each.request_ids)) for each in trace.records]))

    page_size = _OTHER_PAGES.get(workload.page_size, workload.page_size)
    options = replace(workload, page_size=page_size, spare_pages=None, graphs=False).options()
    options |= {"backend": rig.backend, "trace": None if log is None else renamed} | sending
    prefiller: Any = rig.engine(
        rig.checkpoint(workload.window, exact=exact), kind=getattr(tested, "prefills", PrefillEngine), **options
    )
    with prefiller:
        decodes: type[Engine] = getattr(tested, "decodes", DecodeEngine)
        driver = partial(_Pair, prefiller, deaths)
        receiving |= {"kind": decodes, "prefill": prefiller.address}
        return serve(rig, workload, exact=exact, log=log, driver=driver, **receiving)


_WORKLOADS = (
    # Keys end inside a page and on its edge. The fourth's window begins in a page of which the first got only the end.
    Workload(
        (
            Ask(22, 3, pause=0),
            Ask(9, 4, pause=1),
            Ask(31, 2, shared=22, parent=2),
            Ask(21, 2, shared=20, parent=3),
            Ask(1, 2, pause=0),
            Ask(4, 2),  # too short for an image, which would keep it from being handed over
        ),
        window=7,
        page_size=4,
        step_tokens=16,
        prefix_cache=True,
        graphs=True,
    ),
    # Keys wait for room, and a request that has got them gives way.
    Workload((Ask(11, 6, pause=0), Ask(5, 6, pause=0), Ask(10, 2, abort_after=1)), page_size=3, spare_pages=2),
)


def _property(variation: str, layouts: tuple[str | None, str | None] = (None, None), deaths: bool = False) -> Property:
    return Property(
        variation,
        "keys were handed over",
        lambda _, served: served.events["handed over"] > 0,
        _WORKLOADS[: 1 if deaths or any(layouts) else None],
        everything().filter(lambda workload: workload.asks[0].length > 2),
        serve=partial(_serve, layouts, deaths),
    )


def _between(sending: str, receiving: str) -> Property:
    layouts = None if sending == "tp=1" else sending, None if receiving == "tp=1" else receiving
    return _property(f"handing keys from {sending} to {receiving}", layouts)


RESHARDINGS = (
    ("tp=1", "tp=4"),
    ("tp=2", "tp=1"),
    ("tp=1", "tp=2"),
    ("tp=4", "tp=1"),
    ("tp=2,pp=2", "tp=1"),
    ("tp=1", "tp=2,pp=2"),
    ("tp=4,dp=2", "tp=1"),
    ("tp=1", "tp=4,dp=2"),
    ("tp=2", "tp=4"),
)
HANDOVERS = MappingProxyType(
    {
        "handover": _property("handing keys from one engine to another"),
        "dead-peer": _property("an earlier peer's death", deaths=True),
        **{" to ".join(pair): _between(*pair) for pair in RESHARDINGS},
    }
)
