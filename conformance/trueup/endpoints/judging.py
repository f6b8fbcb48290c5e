"""From a checkpoint and a URL to a result."""

import shlex
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trueup.budgets.foreign import ALTERNATIVES, normaliser_allowance
from trueup.budgets.model import Formats
from trueup.endpoints.checkpoints import TEXT, Checkpoint
from trueup.endpoints.client import Client
from trueup.endpoints.dialects import APIS, Dialect, api_named, model_card
from trueup.endpoints.measuring import measure
from trueup.endpoints.probes import CACHED, PREFILL, ROOM, Material, Prober, Reading
from trueup.endpoints.verdicts import Diagnosis, Verdict
from trueup.errors import CannotRun
from trueup.reproducers import with_reproducer
from trueup.results import Record, Result
from trueup.typed import as_typed, require_arguments
from trueup.verifying.foreign import formats_of, label_of, replayed, stored_path
from trueup.verifying.plan import TINY
from trueup.verifying.rounded import rounded_model
from trueup.verifying.w8a8 import undeclared
from trueup.verifying.workload import LEAST_TOKENS
from trueup_reference import ModelError

MOST_TOKENS = 32_768


@dataclass(frozen=True)
class Plan:
    model: str
    endpoint: str
    dtype: str | None = None  # the checkpoint's
    kv_dtype: str | None = None
    precision: str = ""
    api: str | None = None  # a key of `APIS`; by default the server says what it is
    served_model: str | None = None
    alternatives: int = ALTERNATIVES
    page_size: int | None = None
    tokens: int = 520  # past llama.cpp's batches of 512
    seed: int = 0
    timeout: float = 300.0

    def command(self) -> str:
        changed = (each.name for each in fields(self)[1:] if getattr(self, each.name) != each.default)
        options = (word for name in changed for word in (f"--{name.replace('_', '-')}", str(getattr(self, name))))
        return shlex.join(["trueup", "verify", self.model, *options])


def verify_endpoint(
    model: str | Path,
    endpoint: str,
    *,
    failures: Path | None = Path("trueup-failures"),
    on_stage: Callable[[str], None] = lambda _: None,
    **options: Any,
) -> Result:
    """Judges the server at `endpoint` against the checkpoint. `options` are the fields of `Plan`."""
    require_arguments(Plan, given := as_typed({"model": model, "endpoint": endpoint, **options}), "verify_endpoint")
    plan, start = Plan(**given), time.monotonic()
    result = Result(plan.model, suite="endpoint", hardware="server")
    try:
        _check(plan)
        client = Client(endpoint, plan.timeout)
        plan, result.target = replace(plan, endpoint=client.url), f"{plan.model} at {client.url}"
        _judge(plan, client, result, on_stage)
    except (CannotRun, ModelError) as error:
        result.notes += [each.summary for each in result.findings]
        result.verdict, result.reason, result.findings = "error", str(error), []
    result.seconds = round(time.monotonic() - start, 2)
    result.conclude()
    if result.findings and failures:
        stored = replace(plan, model=stored_path(plan.model))
        result.findings = with_reproducer(
            result.findings, failures, "endpoint", {"plan": asdict(stored)}, plan.command()
        )
    return result


def replay_endpoint(plan: dict[str, Any], in_process: bool) -> int:
    require_arguments(Plan, plan, "the reproducer's plan is damaged")
    return replayed(verify_endpoint(**plan, failures=None))


def _check(plan: Plan) -> None:
    if plan.model.startswith(TINY):
        raise CannotRun("a server needs the checkpoint too: write it with `trueup tiny FAMILY DIR`, and give DIR")
    if plan.api is not None and not api_named(plan.api):
        raise CannotRun(f"unknown API {plan.api!r}; choose from {', '.join(APIS)}")
    if not (LEAST_TOKENS <= plan.tokens <= MOST_TOKENS and 1 <= plan.alternatives <= ALTERNATIVES):
        raise CannotRun(
            f"tokens must be from {LEAST_TOKENS} to {MOST_TOKENS}, and alternatives from 1 to {ALTERNATIVES}"
        )
    if plan.seed < 0 or not 0 < plan.timeout <= 86_400:
        raise CannotRun("the seed must not be negative, and the timeout must be above 0 and at most 86400")


def _judge(plan: Plan, client: Client, result: Result, on_stage: Callable[[str], None]) -> None:
    on_stage("asking the server for its model")
    card, api = model_card(client, plan.model, plan.served_model)
    served, api = repr(client.quote(card["id"])), api_named(plan.api or "") or api
    on_stage("reading the checkpoint")
    checkpoint = Checkpoint.read(plan.model)
    formats = _formats(plan, checkpoint)
    model_in = partial(rounded_model, Path(plan.model))
    model, dialect = model_in(formats.dtype), APIS[api](client, checkpoint.tokenizer, plan.alternatives, card)
    vocabulary = model.decoder.vocabulary
    if dialect.vocabulary not in (None, vocabulary):
        raise CannotRun(
            f"the server has {dialect.vocabulary:,} tokens and the checkpoint {vocabulary:,}, so it serves another"
            f" model or tokenizer; it calls its model {served}"
        )

    material = _material(plan, checkpoint, dialect, vocabulary)
    result.dtype = label_of(formats)
    result.precision = tuple(sorted(formats.precision))
    result.notes.append(f"the server calls it {served}; {api} API, prompts of up to {material.longest:,} tokens")
    on_stage("probing the tokenizer")
    if checkpoint.tokenizer and (ids := dialect.tokenize(TEXT)) is not None:
        result.findings += filter(None, [checkpoint.misreading(ids)])
        tokenizer = Record("tokenizer", "fail" if result.findings else "pass")
    else:
        why = "the server does not show its token ids" if checkpoint.tokenizer else "there is no tokenizer.json"
        tokenizer = Record("tokenizer", "declined", note=f"the tokenizer was not checked: {why}")
    prober = Prober(dialect, material, on_stage)
    readings = [each for each in prober.readings() if each.scores]
    if not any(each.probe == PREFILL for each in readings):
        raise CannotRun("the server names no token in a way that can be read, so nothing can be judged")

    on_stage(f"running the reference, exactly and with the rounding of {formats}")
    verdict = Verdict(measure(model, readings, formats, plan.seed), formats)
    result.ran, result.records = "device", verdict.records()
    if result.cases or result.findings:  # the tokenizer alone makes no pass
        result.records.append(tokenizer)
    result.notes += [*verdict.sensitivity(), *_gaps(checkpoint, material, readings, prober.scores_prompts)]
    on_stage("looking for a cause")
    bos = checkpoint.bos if checkpoint.bos in range(vocabulary) else None
    finding = verdict.finding(Diagnosis(model_in, formats, bos, served))
    if not finding and not dialect.constrained and (finding := verdict.wrong_choice(material.usable)):
        result.records.append(Record(finding.case, "fail"))
    result.findings[:0] = filter(None, [finding])
    result.notes += undeclared(model, formats) if finding else []


def _formats(plan: Plan, checkpoint: Checkpoint) -> Formats:
    """The "auto" of vLLM and SGLang stands for the default here too."""
    dtype, kv_dtype = (None if str(each).lower() == "auto" else each for each in (plan.dtype, plan.kv_dtype))
    if not (dtype := dtype or checkpoint.dtype):
        raise CannotRun("config.json names no dtype, so --dtype must say what the server computes in")
    return formats_of(str(dtype), kv_dtype, plan.precision)


def _material(plan: Plan, checkpoint: Checkpoint, dialect: Dialect, vocabulary: int) -> Material:
    contexts = filter(None, (dialect.context, checkpoint.count("max_position_embeddings")))
    longest = min([plan.tokens, *(context - ROOM for context in contexts)])
    if longest < LEAST_TOKENS:
        raise CannotRun(f"a context of {longest + ROOM} tokens is too short: the probes need {LEAST_TOKENS + ROOM}")
    spans = (*checkpoint.spans.values(), *filter(None, [plan.page_size]))
    return Material(vocabulary, checkpoint.ordinary_tokens(vocabulary), checkpoint.encode, longest, spans, plan.seed)


def _gaps(checkpoint: Checkpoint, material: Material, readings: list[Reading], scores_prompts: bool) -> list[str]:
    """What the probes did not reach."""
    gaps = [
        f"no prompt fills the {key} of {span:,}; --tokens makes one longer"
        for key, span in checkpoint.spans.items()
        if span >= material.longest
    ]
    if not any(each.cached for each in readings if each.probe == CACHED):
        gaps.append("the server reported no prefix hit, so the cached prefix probe may have run cold")
    if not scores_prompts:
        gaps.append("the server scores no prompts, so prefill was judged only at the end of each")
    if np.median([len(scores) for each in readings for scores in each.scores.values()]) <= 2:
        allowance = normaliser_allowance(material.vocabulary)
        gaps.append(f"with so few alternatives, a further {allowance:.2g} may pass as the error of a float32 softmax")
    return gaps
