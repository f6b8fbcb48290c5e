"""A tiny model's goldens: a checkpoint, a prompt, its greedy continuation and the logits of both."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trueup.budgets.model import RUNS, Formats, envelope, margin
from trueup.draws import Draws
from trueup.goldens.manifest import LOGITS, StoredCase
from trueup.goldens.tensors import Arrays, Golden
from trueup.harness.kernel import contract_errors
from trueup.precision import STANDARD, Precision
from trueup.running.matrix import DTYPES
from trueup.tiny import FAMILIES, write_tiny
from trueup.tiny.families.qwen_vl import NARROW_SETTINGS
from trueup.verifying.choice_log import ChoiceLog
from trueup.verifying.choosing import Chooser, makes_choices
from trueup.verifying.driving import Driver
from trueup.verifying.end_to_end import compare
from trueup.verifying.kinds import emulated_call
from trueup.verifying.places import Places
from trueup.verifying.workload import Transcript
from trueup_engine import Completion, Trace
from trueup_reference import Model, load_model

MADE = (
    "The checkpoint is trueup.tiny's for seed 0, narrowed, with weights that bf16, fp16 and fp32 all hold exactly."
    " The prompt follows from the raw bits of PCG64. Logits and greedy tokens are trueup_reference's, in float64."
    " Budgets are the envelope of trueup.budgets.model."
)
PROMPT_TOKENS, NEW_TOKENS = 30, 6  # decoding crosses into a third page of 16
CHECKPOINT_FILES = ("config.json", "model.safetensors")
_NARROW = {"hidden_size": 64, "intermediate_size": 96}  # so that every family fits the folder
# For models with experts, which have many more matrices.
_NARROWER = {"intermediate_size": 32, "intermediate_size_mlp": 32, "moe_intermediate_size": 16, "q_lora_rank": 32}
_NARROWER |= {"shared_expert_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}
_NARROWER |= {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}


def make_golden(family: str, scratch: Path) -> tuple[Golden, dict[str, bytes]]:
    """With the checkpoint's files."""
    config = FAMILIES[family].config
    sizes = _NARROW | (_NARROWER if any("experts" in key for key in config) else {})
    narrowed: dict[str, Any] = {name: size for name, size in sizes.items() if config.get(name)}
    narrowed |= NARROW_SETTINGS.get(family, {})
    model = load_model(write_tiny(family, scratch, dtype="bfloat16", **narrowed))
    tokens = Draws(0, "golden prompt").integers(model.decoder.vocabulary, PROMPT_TOKENS)
    for _ in range(NEW_TOKENS):
        tokens = np.append(tokens, model.logits(tokens)[-1].argmax())
    about = f"{PROMPT_TOKENS} tokens of prompt and {NEW_TOKENS} greedy ones"
    golden = Golden(
        StoredCase(family, about, LOGITS, list(DTYPES)),
        {"prompt": tokens[:PROMPT_TOKENS]},
        {"logits": model.logits(tokens[:-1]), "greedy": tokens[PROMPT_TOKENS:]},
        model_budgets(model, tokens[:-1], DTYPES, STANDARD),
    )
    return golden, {name: (scratch / name).read_bytes() for name in CHECKPOINT_FILES}


def fed_tokens(golden: Golden) -> np.ndarray:
    return np.concatenate([golden.inputs["prompt"], golden.answers["greedy"][:-1]])


class _Noise:
    """In place of a NumPy generator, whose distributions may change."""

    def __init__(self, run: int) -> None:
        self._draws = Draws(run, "golden rounding")

    def random(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        return self._draws.uniform(*shape).astype(dtype)


def model_budgets(model: Model, tokens: np.ndarray, dtypes: Iterable[str], precision: Precision) -> Arrays:
    """[positions] for each dtype, and under "together" the limit for the first 1, 2, ... positions as a whole.

    They hold while an engine makes the reference's discrete choices.
    """
    chooser = Chooser(Transcript("the golden", tokens.tolist(), np.empty(0), len(tokens)))
    exact = model.logits(tokens, chooser.exact)
    budgets = {"together": np.array([margin(count + 1) / margin(1) for count in range(len(tokens))])}
    for dtype in dtypes:
        formats = Formats.named(dtype, precision)
        noises: list[Any] = [_Noise(run) for run in range(RUNS)]
        roundings = [partial(emulated_call, formats=formats, random=noise) for noise in noises]
        runs = [model.logits(tokens, partial(chooser.emulated, *each)) for each in enumerate(roundings)]
        budgets[dtype] = margin(1) * envelope(rms(np.array(runs) - exact))
    return {name: budget.astype(np.float32) for name, budget in budgets.items()}


def with_other_choices(driver: Driver, dtype: str, completion: Completion) -> tuple[float, str] | None:
    """The share of the budget and a finding, for a greedy run whose discrete choices are not the reference's.

    No stored answer fits such a run. Its choices come from a traced twin, and are checked and replayed.
    """
    model, log, prompt = load_model(driver.model), ChoiceLog(), completion.prompt_token_ids
    if completion.finish_reason == "error" or not makes_choices(model):
        return None
    with driver.open(dtype, None) as engine, contract_errors():
        engine.trace, formats, places = Trace(log), driver.formats(engine), Places(model, engine.spec)
        (twin,) = engine.generate([prompt], max_tokens=NEW_TOKENS, temperature=0.0, ignore_eos=True, logits_from=0)
    assert completion.logits is not None and twin.logits is not None
    run = Transcript("the golden", prompt + completion.token_ids[:-1], completion.logits.numpy(), len(prompt))
    decoded = run.logits[len(prompt) - 1 :]
    if (decoded[np.arange(len(decoded)), completion.token_ids] < decoded.max(axis=1)).any():
        return None
    [request] = log.requests
    comparison = compare(
        "", model, [log.attached(run, request, {request: prompt + twin.token_ids}, places)], formats, 0
    )
    if not comparison.choices.replaced:
        return None
    if comparison.findings() and not np.array_equal(twin.logits, run.logits):  # the twin may have chosen otherwise
        comparison = compare("", model, [run], formats, 0)
    used = max(record.used or 0.0 for record in comparison.records())
    return used, "".join(finding.summary.removesuffix(".") for finding in comparison.findings())


def rms(values: np.ndarray) -> np.ndarray:
    """Over the last axis. NaN counts as infinite."""
    return np.nan_to_num(np.sqrt(np.mean(np.square(values), axis=-1)), nan=np.inf, posinf=np.inf)
