"""The property of split prefill: layers taken a few at a time, beside decoding, change no result."""

from dataclasses import replace
from typing import Any

from trueup.invariance.driving import Driver, Served, serve
from trueup.invariance.properties import Property, everything
from trueup.invariance.rig import Rig
from trueup.invariance.workloads import Ask, Workload
from trueup_engine.multiplexing import Multiplexer

LEAST_TOKENS = 8


class _SplitDriver(Driver):
    def run(self) -> None:
        self.limit *= len(self.engine.spec.layers) + 1
        super().run()
        self.engine.check_integrity()

    def before_step(self) -> None:
        super().before_step()
        loop, running = self.engine._loop, self.engine.scheduler.running
        assert isinstance(loop, Multiplexer)
        if loop.prefill and loop.prefill.blocks:
            self.served.events["beside"] += any(len(each.tokens) - each.computed == 1 for each in running.values())


def _serve(rig: Rig, workload: Workload, **how: Any) -> Served:
    return serve(rig, workload, driver=_SplitDriver, split_layers=1, split_tokens=LEAST_TOKENS, **how)


def _after_a_decoder(workload: Workload) -> Workload:
    return replace(workload, asks=(Ask(3, 8, pause=1), replace(workload.asks[0], length=20), *workload.asks[1:]))


SPLIT_PREFILL = Property(
    "splitting a prefill by layers",
    "a request decoded while a prefill stood between two layers",
    lambda _, served: served.events["beside"] > 0,
    (
        # A short prompt shares a page that is not finished. Then a prefill is aborted, and others take its pages.
        Workload(
            (
                Ask(3, 9, pause=1),
                Ask(21, 2, pause=0),
                Ask(6, 2, shared=6, pause=4),
                Ask(13, abort_after=1, pause=1),
                Ask(5, 2, pause=0),
                Ask(30, 2, shared=18, parent=4),
            ),
            page_size=4,
            prefix_cache=True,
            graphs=True,
        ),
        # The decoding requests run out of pages while a prompt is under way in several chunks.
        Workload(
            (Ask(4, 9, pause=1), Ask(19, 2, scored=True, pause=0), Ask(9, 3)),
            page_size=2,
            step_tokens=9,
            spare_pages=3,
        ),
    ),
    everything().map(_after_a_decoder),
    serve=_serve,
)
