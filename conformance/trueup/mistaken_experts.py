"""Known mistakes in mixtures of experts, in words and as changed arguments of the reference."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trueup_reference.parts.experts import PerExpert, Stack, expert_choice, router_scores
from trueup_reference.rounding import round_to

Mistakes = Iterator[tuple[str, dict[str, Any]]]


def _other_scoring(given: Mapping[str, Any]) -> Mistakes:
    other = "sigmoid" if given["scoring"] == "softmax" else "softmax"
    yield f"the scores are a {other}, not a {given['scoring']}", {"scoring": other}


def _zeroing_bias(given: Mapping[str, Any]) -> np.ndarray:
    """[tokens, experts]: the given bias within the top groups, and minus the score elsewhere."""
    logits, scoring, bias = given["logits"], given["scoring"], given.get("bias")
    experts, groups, top_groups = logits.shape[1], given["groups"], given["top_groups"]
    allowed = expert_choice(
        logits, experts // groups * top_groups, scoring, bias, groups, top_groups, given["group_top"]
    )
    inside = (allowed[..., None] == np.arange(experts)).any(1)
    return np.where(inside, 0 if bias is None else bias, -router_scores(logits, scoring))


def of_choice(given: Mapping[str, Any]) -> Mistakes:
    if (bias := given.get("bias")) is not None:
        yield "the choice ignores the bias", {"bias": None}
        yield "the bias is added to the logits, not to the scores", {"bias": None, "logits": given["logits"] + bias}
        yield "the bias is rounded to bf16", {"bias": round_to(bias, "bf16")}
        yield from _other_scoring(given)
    for count in (each for each in (64, 128, 256) if each < given["logits"].shape[1]):
        unseen = np.where(np.arange(given["logits"].shape[1]) < count, 0, -1e3)
        yield f"only the first {count} experts are searched", {"bias": unseen if bias is None else unseen + bias}
    if given["top_groups"] < given["groups"]:
        yield "the choice ignores the groups", {"groups": 1, "top_groups": 1}
        zeroed = {"bias": _zeroing_bias(given), "groups": 1, "top_groups": 1}
        yield "experts outside the top groups get the merit 0, which beats a negative one", zeroed
        for count, words in ((1, "its best expert"), (2, "its two best experts")):
            yield f"a group is scored by {words}", {"group_top": count}
        yield "a group is scored by all its experts", {"group_top": given["logits"].shape[1] // given["groups"]}


def of_weights(given: Mapping[str, Any]) -> Mistakes:
    renormalise = given["renormalise"]
    yield f"the weights are {'not ' if renormalise else 'wrongly '}renormalised", {"renormalise": not renormalise}
    yield "the routed scale is missing", {"scale": 1.0}
    yield "the routed scale is applied twice", {"scale": given["scale"] ** 2}
    yield from _other_scoring(given)


def _rows_of(stack: Stack | None, rows: np.ndarray) -> Stack | None:
    return None if stack is None else PerExpert(len(stack), lambda expert: stack[expert][rows])


def of_experts(given: Mapping[str, Any]) -> Mistakes:
    ids, weights, up, activation = given["ids"], given["weights"], given["up"], given["activation"]
    count, early, top_k = len(up), given["weigh_input"], ids.shape[1]
    sides = ("output, not its input", "input, not its output")
    yield f"the weight multiplies an expert's {sides[not early]}", {"weigh_input": not early}
    yield "the weights are not applied", {"weights": np.ones_like(weights)}
    yield "the weights are applied twice", {"weights": weights**2}
    yield "a token's last expert is left out", {"ids": np.where(np.arange(top_k) < top_k - 1, ids, -1)}
    yield "the weights are not in the order of the ids", {"ids": np.sort(ids)}
    if (ids < 0).any():
        yield "an id of -1 is taken for expert 0", {"ids": ids.clip(0)}
        yield "an id of -1 is taken for the last expert", {"ids": ids % count}
    for shift in (1, -1):
        yield "each id leads to its neighbour's tensors", {"ids": np.where(ids < 0, ids, (ids + shift) % count)}
    for ranks in (each for each in (2, 4, 8) if count % each == 0):
        dealt = np.where(ids < 0, ids, ids % ranks * (count // ranks) + ids // ranks)
        yield f"experts that lie in {ranks} runs are looked up as if dealt out in turn", {"ids": dealt}
    for name in ("up_bias", "down_bias"):
        if given.get(name) is not None:
            yield f"{name} is missing", {name: None}
    if activation == "clamped_swiglu":
        yield "the activation is not clamped", {"limit": np.inf}
        yield "the gate's sigmoid lacks the factor alpha", {"alpha": 1.0}
    if activation != "relu2":
        rows = np.arange(len(up[0]))
        for words, order in (
            ("the gate and what it multiplies are swapped", np.roll(rows, len(rows) // 2)),
            ("the gate's rows are taken to alternate with the others", np.concatenate([rows[0::2], rows[1::2]])),
        ):
            yield words, {"up": _rows_of(up, order), "up_bias": _rows_of(given.get("up_bias"), order)}
        for other in ("silu", "gelu_tanh"):
            yield f"it computes {other}, not {activation}", {"activation": other}
