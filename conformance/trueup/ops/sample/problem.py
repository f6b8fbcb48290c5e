"""Many draws from a few distributions, judged by which tokens come and how often."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.sample import REPEATS_THAT_MAY_DIFFER, Candidates, candidates
from trueup.contract import Outputs, Problem
from trueup.draws import Draws
from trueup.ops._cases import Sketch
from trueup.ops._problems import ArrayProblem, stored
from trueup.ops.sample import SampleCase
from trueup.precision import Precision
from trueup_reference import token_probabilities

Settings = dict[str, Any]
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def _logits(case: SampleCase, draws: Draws) -> np.ndarray:
    logits = 1.5 * draws.normal(case.prompts, case.vocab)
    match case.values:
        case "flat":
            logits = (draws.permutations(*logits.shape) / case.vocab - 1) / 4
        case "ties":
            logits = np.round(logits / 2)
        case "masked":
            logits[draws.permutations(*logits.shape) >= (case.vocab + 1) // 2] = -np.inf
        case "high" | "low":
            logits += 300 if case.values == "high" else -300
        case "tail":  # half of the mass is on the last token
            logits /= 16
            logits[:, -1] = np.log(case.vocab)
    return stored(logits, case.dtype).astype(np.float32)


def _settings(case: SampleCase, prompt: int) -> Settings:
    """Mixed prompts take the case's settings, then greedy, then every other subset of the settings in turn."""
    dropped = max(0, prompt - 1) * case.mixed
    settings = {
        name: off if dropped >> bit & 1 else getattr(case, name) for bit, (name, off) in enumerate(NEUTRAL.items())
    }
    settings |= {"temperature": 0.0} if case.mixed and prompt == 1 else {}
    return {name: value if name == "top_k" else float(np.float32(value)) for name, value in settings.items()}


def _mistakes(logits: np.ndarray, settings: Settings, first: Settings) -> Iterator[tuple[str, Settings]]:
    """Known mistakes, each as the settings under which a right sampler does the same."""
    temperature, top_k, top_p, min_p = settings.values()

    def chances(**changes: Any) -> np.ndarray:
        return token_probabilities(logits, **(settings | changes))

    def keeping(count: Any) -> Settings:
        return {"top_k": max(1, int(count)), "top_p": 1.0, "min_p": 0.0}

    for name, off in NEUTRAL.items():
        yield f"{name} is ignored", {name: off}
    yield "every row gets the first row's settings", first
    yield "the logits are multiplied by the temperature, not divided", {"temperature": temperature and 1 / temperature}
    yield "the temperature is applied twice", {"temperature": temperature**2}
    yield "top-k keeps one token too many", {"top_k": top_k and top_k + 1}
    yield "top-k keeps one token too few", {"top_k": top_k - (top_k > 1)}
    nucleus, unfiltered = np.count_nonzero(chances(min_p=0.0)), chances(top_k=0, top_p=1.0, min_p=0.0)
    yield "top-p drops the token that crosses the threshold", keeping(nucleus - (top_p < 1)) | {"min_p": min_p}
    after_top_k = unfiltered[chances(top_p=1.0, min_p=0.0) > 0].sum()
    yield "top-p is measured before top-k renormalises", {"top_p": min(1.0, top_p / after_top_k)}
    after_min_p = chances(top_p=1.0, min_p=0.0)[chances(top_p=1.0) > 0].sum()
    yield "min-p is applied before top-p", {"top_p": top_p * after_min_p if top_p < 1 else 1.0}
    yield "min-p is taken as a probability, not as a share of the largest", {"min_p": min(1, min_p / unfiltered.max())}
    yield "the filters are applied before the temperature", keeping(np.count_nonzero(chances(temperature=1.0)))


class SampleProblem(ArrayProblem):
    AXES: ClassVar = {"tokens": ("row",)}
    STRIDED: ClassVar = ("logits",)

    def __init__(self, case: SampleCase) -> None:
        self.distinct = case.draws * case.prompts
        self.logits = _logits(case, Draws(case.seed, "logits"))
        self.settings = [_settings(case, prompt) for prompt in range(case.prompts)]
        rows = np.arange(self.distinct)
        self.source = np.concatenate([rows, rows[::-1]]) if case.repeated else rows  # the row that each one copies
        super().__init__(case)

    def make(self, case: SampleCase, draws: Draws) -> dict[str, Any]:
        prompt = self.source % case.prompts
        columns: dict[str, Any] = {}
        for name, off in NEUTRAL.items():
            column = np.array([each[name] for each in self.settings], np.int64 if name == "top_k" else np.float32)
            columns[name] = None if name != "temperature" and (column == off).all() else column[prompt]
        return {
            "logits": self.logits[prompt],
            **columns,
            "seeds": draws.integers(1 << 52, 1) + self.source,  # consecutive, as a counter gives them
        }

    @cached_property
    def candidates(self) -> list[Candidates]:
        return [candidates(logits, **settings) for logits, settings in zip(self.logits, self.settings, strict=True)]

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        """The likeliest token stands in for the answer; `used` does the judging."""
        likeliest = self.logits.argmax(axis=1)[self.source % self.case.prompts].astype(np.float64)
        return {"tokens": Expected(likeliest, np.ones_like(likeliest), "int64")}

    def _by_prompt(self, outputs: Outputs) -> np.ndarray:
        return outputs["tokens"][: self.distinct].reshape(-1, self.case.prompts).T

    def used(self, outputs: Outputs, precision: Precision) -> Mapping[str, np.ndarray]:
        shares = [each.used(drawn) for each, drawn in zip(self.candidates, self._by_prompt(outputs), strict=True)]
        differs = (outputs["tokens"] != outputs["tokens"][self.source])[self.distinct :]
        repeats = differs * differs.sum() / max(4, REPEATS_THAT_MAY_DIFFER * self.distinct)
        return {"tokens": np.concatenate([np.transpose(shares).ravel(), repeats])}

    def explain(
        self, outputs: Outputs, wrong: dict[str, np.ndarray], precision: Precision, call: Callable[[Problem], Outputs]
    ) -> str | None:
        row = int(wrong["tokens"].argmax())
        if row >= self.distinct:
            return "the same row and seed give another token elsewhere in the batch: the draw ignores the row's seed"
        prompt = row % self.case.prompts
        own, drawn = self.candidates[prompt], self._by_prompt(outputs)[prompt]
        if len(banned := drawn[~own.allows(drawn)]):
            seen = f"token {banned[0]:.0f} is drawn, which {self._why_banned(prompt, banned[0])}"
        else:
            seen = f"the draws are biased: {own.strayed(drawn.astype(np.int64))[1]}"
        mistake = self.confirmed_mistake(outputs, wrong, precision, call)
        return f"{mistake}; {seen}" if mistake else seen

    def probes(self) -> list[Sketch]:
        many = {"prompts": 17, "draws": 512, "vocab": min(self.case.vocab, 64), "repeated": False}
        return [many, many | {"mixed": True, "temperature": 0.7, "values": "gaussian"}]

    def _why_banned(self, prompt: int, token: float) -> str:
        if not 0 <= token < self.case.vocab:
            return f"is outside the vocabulary of {self.case.vocab}"
        logits, settings = self.logits[prompt], self.settings[prompt]
        if logits[int(token)] == -np.inf:
            return "has a logit of -inf"
        last = np.count_nonzero(self.candidates[prompt].possible)
        cut = "temperature 0 keeps" if settings["temperature"] == 0 else "the filters keep"
        return f"ranks {np.count_nonzero(logits > logits[int(token)]) + 1} where {cut} {last}"

    def fitting_mistakes(self, outputs: Outputs, names: Collection[str], precision: Precision) -> list[str]:
        fits: dict[str, bool] = {}
        for logits, settings, drawn in zip(self.logits, self.settings, self._by_prompt(outputs), strict=True):
            for mistake, changes in _mistakes(logits, settings, self.settings[0]):
                if fits.get(mistake, True):
                    fits[mistake] = bool((candidates(logits, **(settings | changes)).used(drawn) <= 1).all())
        return [mistake for mistake, fit in fits.items() if fit]
