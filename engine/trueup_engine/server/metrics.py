"""What /metrics reports."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from trueup_engine import Completion
from trueup_engine.engine import Stats

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"trueup_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"trueup_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"trueup_{name}", meaning, registry=registry, buckets=_SECONDS)

        self.replies = counter("replies", "Replies to completion requests. 499: the client left.", "status")
        self.step_seconds = counter("step_seconds", "Wall-clock time inside the engine's steps.")
        self.first_token_seconds = histogram("first_token_seconds", "From arrival to a request's first token.")
        self._choice_seconds = histogram("choice_seconds", "From arrival to the end of a choice.")
        self._choices = counter("choices", "Choices that ended.", "reason")
        self._tokens = counter("tokens", "Tokens of the choices that ended.", "kind")
        self._healthy = gauge("healthy", "1 while /health answers 200.")
        self._sequences = gauge("sequences", "Choices in the engine.", "state")
        self._pages = gauge("pages", "KV pages.", "pool", "state")
        self._steps = gauge("steps", "Steps that the engine has run.")
        self._preemptions = gauge("preemptions", "Times that a choice gave way for lack of pages.")
        self._http_cpu = gauge("http_cpu_seconds", "CPU time of the thread that speaks HTTP.")

    def ended(self, completion: Completion, seconds: float) -> None:
        self._choices.labels(completion.finish_reason).inc()
        self._choice_seconds.observe(seconds)
        self._tokens.labels("prompt").inc(len(completion.prompt_token_ids))
        self._tokens.labels("cached").inc(completion.cached_tokens)
        self._tokens.labels("output").inc(len(completion.token_ids))

    def render(self, stats: Stats, healthy: bool) -> bytes:
        """Call it on the event loop's thread."""
        self._healthy.set(healthy)
        self._http_cpu.set(time.thread_time())
        self._steps.set(stats.steps)
        self._preemptions.set(stats.preemptions)
        self._sequences.labels("running").set(stats.running)
        self._sequences.labels("waiting").set(stats.waiting)
        for name, pool in stats.pools.items():
            self._pages.labels(name, "held").set(pool.held)
            self._pages.labels(name, "cached").set(pool.cached)
            self._pages.labels(name, "free").set(pool.pages - pool.held - pool.cached)
        return generate_latest(self._registry)
