"""What was measured. All of it crosses between processes, and stands in `--json`."""

from collections import Counter
from dataclasses import dataclass, field

from trueup.detection.kinds import KINDS

OURS = "trueup"
RULES = ("vLLM", "SGLang", "flash-attention")
COMPARED = "attention"  # the operation that those rules are for
ENGINE = "engine"  # stands for the operation of a fault that is planted in the engine


@dataclass(frozen=True)
class Fault:
    name: str
    op: str
    kind: str
    description: str
    target: str  # a kernel's module:FUNC, or the module that lists an engine's fault


@dataclass
class Catch:
    fault: Fault
    verdict: str  # caught, missed, or "wrong reason" if the code under test only raised, crashed or hung
    suite: str = ""
    group: str = ""
    case: str = ""
    cases: int = 0  # judged, up to and including the one that failed
    seconds: float = 0.0
    message: str = ""
    rules: dict[str, str] = field(default_factory=dict)  # for each peer's rule that catches it, a case where it does


@dataclass
class Alarms:
    """On one operation's honest implementations. The counters are by judge: `OURS` or a rule."""

    cases: Counter[str] = field(default_factory=Counter)
    raised: Counter[str] = field(default_factory=Counter)
    used: float = 0.0  # the largest share of our budget
    examples: list[str] = field(default_factory=list)  # of ours, as TARGET::CASE


@dataclass
class Measurement:
    kinds_without_a_fault: list[str]
    catches: list[Catch] = field(default_factory=list)
    alarms: dict[str, Alarms] = field(default_factory=dict)
    seconds: float = 0.0
    complete: bool = True  # false if it was interrupted

    @property
    def status(self) -> int:
        missed = any(catch.verdict != "caught" for catch in self.catches)
        return 1 if missed or any(each.raised[OURS] for each in self.alarms.values()) else 0 if self.complete else 2

    def by_kind(self) -> dict[str, list[Catch]]:
        others = sorted({catch.fault.kind for catch in self.catches} - set(KINDS))
        rows = {kind: [catch for catch in self.catches if catch.fault.kind == kind] for kind in (*KINDS, *others)}
        return {kind: catches for kind, catches in rows.items() if catches}
