"""Sampled output has the target's distribution, under a draft that knows nothing.

The vocabulary is so small that the reference gives the probability p of every beginning of an output. By Chernoff's
bound, a frequency f among n samples has n KL(f, p) > t with a chance below 2 exp(-t). With t = log(2 cells / rate), an
honest engine fails some cell with a chance below that rate. Its float32 rounding moves no p by more than about 1e-5.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

import numpy as np

from trueup.results import Finding, Record
from trueup.speculating import Trial
from trueup.tiny import write_tiny
from trueup.verifying.drafts import Judged
from trueup.verifying.driving import Driver
from trueup.verifying.plan import Plan
from trueup_engine import Draft, Engine, Proposer, SamplingParams
from trueup_engine.request import Request
from trueup_reference import Model, load_model

FALSE_ALARMS = 1e-6
VOCABULARY, LENGTH, TEMPERATURE = 4, 3, 2.0
PENALTY = 2.0  # for frequency, in a second sample: a node must count the guesses before it
_PROMPT = [1]
_CASE = "distribution"


class _Poor(Proposer):
    def propose(self, request: Request) -> Draft:
        return Draft.of([0, 1], [2, 2], [0, 3])


def check(trial: Trial, folder: Path, make_engine: Callable[..., Engine]) -> Iterator[Judged]:
    write_tiny(trial.family, folder, trial.seed, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    driver = Driver.of(Plan(str(folder), trial.device, backend=trial.backend), folder, make_engine)
    options = {"speculate": _Poor(), "draft_tokens": 5, "draft_branches": trial.branches, "step_tokens": 1024}
    with driver.open(trial.dtype, None, **options, max_requests=128, pool_tokens=128 * driver.page_size) as engine:
        seeds = range(trial.seed % 2**32 * trial.size, (trial.seed % 2**32 + 1) * trial.size)
        samples = {0.0: _sample(engine, seeds, 0.0), PENALTY: _sample(engine, seeds, PENALTY)}
        stats = engine.stats()
    model, findings, most_used = load_model(folder), [], 0.0
    for penalty, outputs in samples.items():
        counts, size = Counter(each[:length] for each in outputs for length in range(1, LENGTH + 1)), len(outputs)
        chances = _chances(model, penalty)
        limit = math.log(2 * len(samples) * len(chances) / FALSE_ALARMS)
        used = {start: size * _divergence(counts[start] / size, p) / limit for start, p in chances.items()}
        worst = max(used, key=used.__getitem__)
        most_used = max(most_used, used[worst])
        if used[worst] > 1:
            findings.append(
                f"Sampling with drafts{' and a penalty' * bool(penalty)} is biased: {counts[worst] / size:.1%} of "
                f"{size:,} outputs begin with {list(worst)}, where the model gives that {chances[worst]:.1%}."
            )
    if not 0 < stats.accepted < stats.proposed:
        findings.append(f"{stats.accepted} of {stats.proposed} poor guesses were accepted.")
    count = sum(map(len, samples.values()))
    note = f"{count:,} samples, {stats.accepted:,} of {stats.proposed:,} guesses accepted; an honest engine fails"
    records = [Record(_CASE, "fail" if findings else "pass", most_used)]
    yield records, [Finding(each, case=_CASE) for each in findings], f"{note} with a chance below {FALSE_ALARMS:g}"


def _sample(engine: Engine, seeds: range, penalty: float) -> list[tuple[int, ...]]:
    params = [SamplingParams(LENGTH, TEMPERATURE, frequency_penalty=penalty, ignore_eos=True, seed=n) for n in seeds]
    return [tuple(each.token_ids) for each in engine.generate([_PROMPT] * len(seeds), params)]


def _chances(model: Model, penalty: float) -> dict[tuple[int, ...], float]:
    stems = list(product(range(VOCABULARY), repeat=LENGTH - 1))
    chances: dict[tuple[int, ...], float] = {}
    for stem, logits in zip(stems, model.logits_of_each([[*_PROMPT, *s] for s in stems]), strict=True):
        for length, row in enumerate(logits):
            repeats = np.array([stem[:length].count(token) for token in range(VOCABULARY)])
            weights = np.exp((row - penalty * repeats) / TEMPERATURE)
            for token, share in enumerate(weights / weights.sum()):
                chances[(*stem[:length], token)] = chances.get(stem[:length], 1.0) * float(share)
    return chances


def _divergence(frequency: float, chance: float) -> float:
    return sum(f * math.log(f / p) for f, p in ((frequency, chance), (1 - frequency, 1 - chance)) if f)
