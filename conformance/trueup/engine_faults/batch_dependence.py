"""Backends that claim to be deterministic. Their results are accurate, but the last bits depend on the batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trueup.detection.kinds import BATCH
from trueup.determinism import Trial
from trueup.determinism.checking import check
from trueup.engine_faults import EngineFault
from trueup.results import Result
from trueup_engine.backends import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.backends.portable import DeterministicTorchBackend, TorchBackend, TorchPlan
from trueup_engine.ops import invariant


@dataclass(frozen=True)
class BatchFault(EngineFault):
    found_in: str  # what the finding must name
    backend: Callable[[], Backend]
    dtype: str = "fp32"

    def detect(self) -> Result:
        return check(Trial("llama", dtype=self.dtype), backend=self.backend())


def _with_ops(**ops: Any) -> Callable[[], Backend]:
    def make() -> Backend:
        backend = DeterministicTorchBackend()
        backend.ops = replace(backend.ops, **ops)
        return backend

    return make


def _split_if(applies: Callable[[Tensor, Tensor], bool]) -> Callable[[], Backend]:
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not applies(x, weight):
            return invariant.linear(x, weight, bias)
        (x_a, x_b), (weight_a, weight_b) = x.chunk(2, 1), weight.chunk(2, 1)
        return invariant.linear(x_a, weight_a, bias) + invariant.linear(x_b, weight_b)

    return _with_ops(linear=linear)


def _norm_reordered_for_one_row(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Any:
    if residual is None or len(x) > 1:
        return invariant.rmsnorm(x, weight, eps, residual)
    total = x + residual
    return total * weight * (total.square().mean(-1, keepdim=True) + eps).rsqrt(), total


def _norm_rounded_twice_for_one_row(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Any:
    if residual is None or len(x) > 1:
        return invariant.rmsnorm(x, weight, eps, residual)
    normalised, total = invariant.rmsnorm(x, torch.ones_like(weight), eps, residual)
    return normalised * weight, total


def _logprobs_by_batch_size(raw: Tensor, **settings: Any) -> tuple[Tensor, Tensor]:
    tokens = invariant.sample(**settings)
    logprobs = raw.log_softmax(-1) if len(raw) == 1 else raw.softmax(-1).log()
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


def _ordinary_attention_if(applies: Callable[[Ragged, Buffers], bool]) -> Callable[[], Backend]:
    class Faulty(DeterministicTorchBackend):
        def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> TorchPlan:
            planner = TorchBackend() if applies(batch, buffers) else DeterministicTorchBackend()
            return planner.plan(spec, batch, buffers)

    return Faulty


def _extends(batch: Ragged, _: Buffers) -> bool:
    return bool(((batch.q_lens > 1) & (batch.kv_lens > batch.q_lens)).any())


# fmt: off
FAULTS = (
    BatchFault("split-sum-for-few-rows", BATCH, "a projection of at most 8 rows splits its sum in two",
               "layer 0's qkv_proj", _split_if(lambda x, _: len(x) <= 8)),
    BatchFault("split-sum-for-many-rows", BATCH, "the down projection takes another kernel for more than 64 rows",
               "layer 0's down_proj", _split_if(lambda x, weight: len(x) > 64 and weight.shape == (128, 192))),
    BatchFault("norm-fused-for-one-row", BATCH, "for one row, a fused kernel applies a norm's weight first",
               "layer 0's mlp_norm", _with_ops(rmsnorm=_norm_reordered_for_one_row)),
    BatchFault("norm-rounding-order", BATCH, "for one row, a norm rounds before its weight as well as after it",
               "layer 0's mlp_norm", _with_ops(rmsnorm=_norm_rounded_twice_for_one_row), "bf16"),
    BatchFault("decode-kernel-differs", BATCH, "decoding has an attention kernel of its own",
               "layer 0's attention", _ordinary_attention_if(lambda batch, _: batch.q_lens.max() == 1)),
    BatchFault("tiles-follow-the-chunk", BATCH, "attention takes other tiles for queries that follow a prefix",
               "layer 0's attention", _ordinary_attention_if(_extends)),
    BatchFault("graphs-take-other-tiles", BATCH, "attention takes other tiles in a graph",
               "layer 0's attention", _ordinary_attention_if(lambda _, buffers: buffers.static)),
    BatchFault("logprobs-by-batch-size", BATCH, "log-probabilities are computed in another way for several rows",
               "the sampler", _with_ops(fusions={(invariant.sample,): _logprobs_by_batch_size})),
)
# fmt: on
