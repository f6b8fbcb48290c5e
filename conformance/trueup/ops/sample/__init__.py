"""Drawing one token for each row of logits. docs/reference/operations.md has the contract."""

from dataclasses import dataclass
from typing import ClassVar

from trueup.contract import Problem
from trueup.ops._cases import SizedCase, operation


@dataclass(frozen=True, kw_only=True)
class SampleCase(SizedCase):
    """The rows are `draws` copies of `prompts` distributions, in turn. Logits are float32 that `dtype` can hold."""

    op: ClassVar = "sample"
    SIZES: ClassVar = ("draws", "prompts", "vocab")
    WORDS: ClassVar = {
        "values": {
            "gaussian": "",
            "flat": "nearly equal logits",  # the first token past a cut is as likely as the last within it
            "ties": "many equal logits",
            "masked": "logits of -inf",
            "high": "logits near +300",
            "low": "logits near -300",
            "tail": "one likely token and a long flat tail",
        },
        "mixed": {False: "", True: "settings that differ by row"},
        "repeated": {False: "", True: "every row and its seed twice"},
        "strided": {False: "", True: "logits sliced from a padded vocabulary"},
    }

    draws: int = 1
    prompts: int = 1
    vocab: int = 8
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    values: str = "gaussian"
    mixed: bool = False
    repeated: bool = False
    strided: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.top_p <= 1 or self.min_p > 1 or not (self.temperature == 0 or 1e-4 <= self.temperature <= 1e4):
            raise ValueError("top_p must be in (0, 1], min_p in [0, 1], and temperature 0 or in [1e-4, 1e4]")

    def work(self) -> tuple[int, ...]:
        rows = self.draws * self.prompts * (1 + self.repeated)
        return self.vocab, rows, max(self.prompts, rows) * self.vocab


def _problem(case: SampleCase) -> Problem:
    from trueup.ops.sample.problem import SampleProblem

    return SampleProblem(case)


_FEW = {"draws": 1024, "prompts": 3, "vocab": 16}
_ALL = {"temperature": 0.7, "top_k": 6, "top_p": 0.8, "min_p": 0.1}
_VALUES = tuple(SampleCase.WORDS["values"])

OPERATION = operation(
    SampleCase,
    _problem,
    required=("logits", "temperature", "top_k", "top_p", "min_p", "seeds"),
    edges={
        "greedy": [
            {"prompts": 9, "vocab": vocab, "temperature": 0.0, "values": values}
            for vocab, values in ((259, "flat"), (16, "low"), (16, "ties"), (16, "masked"), (151_936, "gaussian"))
        ],
        "distribution": [
            *(_FEW | {"temperature": temperature} for temperature in (1.0, 0.5, 2.0, 0.01, 100.0)),
            *(_FEW | {"values": values} for values in _VALUES[1:]),
            {"draws": 65537, "vocab": 8},
            {"draws": 2048, "vocab": 1025, "values": "tail"},
        ],
        "top_k": [
            *(_FEW | {"top_k": top_k, "values": "flat"} for top_k in (3, 1, 15, 16, 100)),
            *(_FEW | {"top_k": 12, "values": values} for values in ("gaussian", "ties", "masked", "low")),
            {"draws": 1024, "vocab": 2049, "top_k": 1500, "values": "flat"},
        ],
        "top_p": [
            *(_FEW | {"top_p": top_p, "values": v} for top_p in (0.6, 0.9, 1e-6) for v in ("flat", "gaussian", "ties")),
            {"draws": 1024, "vocab": 2049, "top_p": 0.9, "values": "tail"},
        ],
        "min_p": [_FEW | {"min_p": min_p, "values": v} for min_p in (0.2, 0.95, 1.0) for v in ("gaussian", "flat")],
        "order": [
            _FEW | {"top_k": 8, "top_p": 0.4, "values": "flat"},
            _FEW | {"temperature": 2.0, "top_p": 0.7},
            _FEW | {"temperature": 0.5, "min_p": 0.2},
            _FEW | {"temperature": 2.0, "top_p": 0.8, "min_p": 0.4},
            _FEW | _ALL,
        ],
        "batches": [
            _FEW | _ALL | {"prompts": 12, "draws": 256, "mixed": True},
            _FEW | {"draws": 32, "repeated": True},
            _FEW | _ALL | {"draws": 32, "repeated": True, "values": "flat"},
            _FEW | {"strided": True},
            {"draws": 0},
            {"vocab": 1, "draws": 3},
        ],
        "vocabulary": [
            {"draws": 8, "prompts": 2, "vocab": vocab} | more
            for vocab in (50_257, 151_936)
            for more in (
                {"top_k": 3},
                {"values": "tail", "draws": 24, "prompts": 1},
                {"top_p": 0.5, "temperature": 0.3},
            )
        ],
    },
    random={
        "draws": (1, 7, 64, 257, 1024, 2048),
        "prompts": (1, 2, 3, 7),
        "vocab": (8, 2, 5, 16, 33, 64, 100, 257, 1000),
        "temperature": (1.0, 1.0, 0.0, 0.3, 0.7, 1.5, 4.0, 0.001),
        "top_k": (0, 0, 0, 1, 2, 5, 8, 40),
        "top_p": (1.0, 1.0, 1.0, 0.25, 0.5, 0.8, 0.95),
        "min_p": (0.0, 0.0, 0.0, 0.05, 0.3, 0.9),
        **{name: tuple(words) for name, words in SampleCase.WORDS.items()},
    },
)
