"""Loads the ranks, agrees on pools that all of them can afford, and builds the schedulers and the loop."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trueup_engine.backends.base import Backend
from trueup_engine.backends.fallback import describe_fallback
from trueup_engine.cache.manager import CacheManager
from trueup_engine.checkpoint import require_used
from trueup_engine.lanes import Lanes
from trueup_engine.mesh import Mesh
from trueup_engine.parallel.crews import Children, Peers, under_torchrun
from trueup_engine.parallel.pipeline import Pipeline
from trueup_engine.parallel.pool import RankPool
from trueup_engine.parallel.stage import Stage
from trueup_engine.pools import Sizes
from trueup_engine.rank import Loaded, Rank, Setup
from trueup_engine.scheduler import Scheduler
from trueup_engine.solo import Solo
from trueup_engine.spec import ModelSpec
from trueup_engine.speculation.speculator import Speculator


class Started(NamedTuple):
    loop: Solo | Pipeline
    lanes: Lanes
    fallbacks: dict[int, str]  # the layers that a backend declined, and why
    graphs: str | None  # the kind that it replays


@dataclass(frozen=True)
class Startup:
    setup: Setup
    spec: ModelSpec
    backends: tuple[Backend, Backend]  # for prefill and for decode
    speculator: Speculator | None
    prefix_cache: bool

    def alone(self, make_loop: Callable[[Rank, Scheduler], Solo]) -> Started:
        """One rank, in this process."""
        rank = Rank(self.setup, Mesh.of(self.setup.layout, 0, len(self.spec.layers)))
        sizes, fallbacks = self._agree([rank.loaded()])
        graphs = rank.allocate(sizes, self._replays(self.setup.graphs, fallbacks))
        lanes = self._lanes(sizes)
        return Started(make_loop(rank, lanes[0]), lanes, fallbacks, graphs)

    def on_ranks(self, stage: type[Stage], pool: RankPool | None, timeout: float) -> Started:
        setup, peers = self.setup, under_torchrun() and pool is None
        crew = Peers(setup, timeout, stage) if peers else Children(setup, pool, timeout, stage)
        try:
            sizes, fallbacks = self._agree(crew.call("loaded"))
            asked = setup.graphs if crew.transport != "gloo" else bool(setup.graphs)
            graphs = crew.call("allocate", sizes, self._replays(asked, fallbacks))[0]
        except BaseException:
            crew.close()
            raise
        lanes = self._lanes(sizes)
        return Started(Pipeline(crew, setup.layout, lanes), lanes, fallbacks, graphs)

    def _agree(self, loaded: Sequence[Loaded]) -> tuple[Sizes, dict[int, str]]:
        require_used([each.unread for each in loaded])
        fallbacks = {layer: why for each in loaded for layer, why in each.fallbacks.items()}
        if fallbacks:
            names = "+".join(dict.fromkeys(each.name for each in self.backends))
            logging.getLogger(__package__).warning(describe_fallback(names, fallbacks, self.spec.attention_layers))
        return Sizes.least([each.sizes for each in loaded]), fallbacks

    def _replays(self, asked: bool | None, fallbacks: dict[int, str]) -> bool:
        if asked is not None:
            return asked
        return self.setup.storage.device.type != "cpu" and self.backends[1].capturable and not fallbacks

    def _lanes(self, sizes: Sizes) -> Lanes:
        def scheduler() -> Scheduler:
            limits = self.setup.limits
            cache = CacheManager(
                sizes.pages,
                self.setup.storage.page_size,
                prefix_cache=self.prefix_cache,
                state_slots=sizes.states,
                lookahead=int(bool(self.setup.head)),
            )
            return Scheduler(
                cache, limits.step_tokens, limits.max_requests, media=bool(self.spec.vision), speculator=self.speculator
            )

        return Lanes(scheduler() for _ in range(self.setup.layout.dp))
