"""The traps in torch_npu's conventions, each planted in an Ascend backend that runs on the stand-in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

import torch

from trueup.bring_up.drafts import verify_drafts
from trueup.checking import LEADING
from trueup.detection.kinds import CONVENTION, DROPPED, ORIGIN, PADDING, STALE, STRIDE, TREE, WINDOW
from trueup.engine_faults import EngineFault
from trueup.engine_faults.miscalling import (
    Call,
    Miscalled,
    changing,
    miscalling,
    omitting,
    overlooking,
    subclass,
    updating,
    with_npu,
    without_drafts,
)
from trueup.hardware import device_count
from trueup.harness.judge import Judge
from trueup.harness.session import Session
from trueup.harness.subject import Loaded, Outcome, Subject, Trial
from trueup.harness.worker import Worker
from trueup.results import Finding, Result
from trueup.stand_in.graph import Graph
from trueup_engine import Engine
from trueup_engine.backends import AttentionSpec, Backend, Buffers, Ragged, as_function
from trueup_engine.backends.ascend.atb import AtbBackend, AtbPlan
from trueup_engine.backends.ascend.fused import AscendBackend
from trueup_engine.graphs import HostArguments

FUSED, QLENS, PAGED = "npu_fused_infer_attention_score_v2", "_npu_flash_attention_qlens", "_npu_paged_attention"
DRAFTS = "drafts"  # in place of an operation: the whole model, with graphs


def _always_ragged(self: AscendBackend, spec: AttentionSpec, device: torch.device) -> Call:
    return AscendBackend.options(self, spec, device) | {"input_layout": "TND"}


def _with_uploaded_lengths(self: AtbBackend, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> AtbPlan:
    plan = AtbBackend.plan(self, spec, batch, buffers)
    return replace(plan, context_lens=buffers.upload("lengths", plan.context_lens.numpy()))


class _OneUpdateForAll(Graph):
    def update(self, cpu_update_input: HostArguments) -> None:
        super().update(cpu_update_input[:1])


def _top_left(call: Call) -> Call:
    return call | {"sparse_mode": 2} if (call["sparse_mode"], call["input_layout"]) == (3, "BSND") else call


def _with_single_query_bands() -> Backend:
    library = Miscalled(FUSED, lambda call: call | {"sparse_mode": 4} if "pre_tokens" in call else call, lambda x: x)
    backend = AscendBackend(library, "cpu")
    backend.least_window_queries = 1
    return backend


def _always_masked(call: Call) -> Call:
    template = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    return call | {"sparse_mode": 3, "atten_mask": template} if call.get("atten_mask", 0) is None else call


def _in_place_of_queries(lse: torch.Tensor) -> torch.Tensor:
    return lse.reshape(len(lse), -1, lse.shape[1], 1).transpose(1, 2) if lse.ndim == 4 else lse


def _halved(mask: torch.Tensor) -> torch.Tensor:
    return mask[: len(mask) // 2, : len(mask) // 2].contiguous()


def _sliced(rope: torch.Tensor) -> torch.Tensor:
    return torch.cat([rope, rope], -1)[..., : rope.shape[-1]]


@dataclass(frozen=True)
class Trap(EngineFault):
    backend: Callable[[], Backend]
    group: str = "basics"  # of edge cases, whose leading ones must catch it
    op: str = "attention"
    dtype: str = "bf16"

    def detect(self) -> Result:
        """This prepares the calling process for the CPU, so call it in isolation."""
        result = self._in_engine() if self.op == DRAFTS else self._in_kernel()
        # A limit that the stand-in enforces is meant to be caught by its refusal, unlike any other exception.
        result.findings = [
            replace(each, kind="refusal") if "Refused: (emulated)" in each.summary else each for each in result.findings
        ]
        result.ran = "emulated"
        return result

    def _in_engine(self) -> Result:
        planted = self.backend()

        def engine(path: str, backend: Any, **options: Any) -> Engine:
            return Engine(path, backend=backend if backend == "torch" else planted, **options)

        return verify_drafts(planted.name, "cpu", self.dtype, engine)

    def _in_kernel(self) -> Result:
        result = Result(self.name, suite=self.op, group=self.group, dtype=self.dtype)
        session = Session(worker := _InProcess(self.backend(), self.op), result, [self.dtype], None)
        for case in session.edge_cases(self.dtype)[self.group][:LEADING]:
            session.attempt(case)
        for record in result.records:
            if record.verdict == "fail":
                result.findings.append(Finding(record.note, worker.last_kind, record.case))
        result.conclude()
        return result


class _InProcess(Worker):
    """A planted backend, judged as its honest self would be."""

    def __init__(self, backend: Backend, op: str) -> None:
        self._judge, self.last_kind = Judge(subject := Subject(backend.name, op)), ""
        self._judge.kernel.function = as_function(backend) if op == "attention" else getattr(backend.ops, op)
        super().__init__(subject)

    def _start(self, process: object = None) -> Loaded:
        return self._judge.loaded()

    def run(self, trial: Trial) -> Outcome:
        outcome = self._judge.judge(trial)
        self.last_kind = outcome.kind
        return outcome


def _attention_traps() -> Iterator[Trap]:
    fused = partial(changing, FUSED)
    yield Trap("DefaultScale", DROPPED, "softmax_scale is left at its default of 1.", omitting(FUSED, "softmax_scale"))
    yield Trap("MaskInverted", CONVENTION, "True means visible, as in SDPA.", fused("atten_mask", torch.logical_not))
    yield Trap("MaskCutToSize", CONVENTION, "The mask is not 2048 wide.", fused("atten_mask", _halved))
    yield Trap(
        "TopLeftCausal", ORIGIN, "sparse_mode 2 anchors the mask at the first key.", miscalling(FUSED, _top_left)
    )
    yield Trap("WindowTooLong", WINDOW, "pre_tokens is W, not W - 1.", fused("pre_tokens", lambda n: n + 1), "window")
    yield Trap(
        "WindowLostInDecoding",
        DROPPED,
        "BSND is given one query per request, and ignores the window.",
        _with_single_query_bands,
        "window",
        dtype="fp16",
    )
    yield Trap(
        "TemplateInDecoding",
        CONVENTION,
        "BSND is given the causal template with one query per request.",
        miscalling(FUSED, _always_masked),
        dtype="fp16",
    )
    yield Trap("SoftcapIgnored", DROPPED, "The op has no softcap.", overlooking(softcap=None), "softcap")
    yield Trap(
        "Fp32Queries",
        CONVENTION,
        "The op has no fp32.",
        overlooking(dtype=torch.half, kv_dtype=torch.half),
        dtype="fp32",
    )
    yield Trap(
        "Fp8Cache",
        CONVENTION,
        "An fp8 cache is passed on A2.",
        overlooking(dtype=torch.bfloat16, kv_dtype=torch.bfloat16, has_kv_scales=False),
        dtype="e4m3",
    )
    yield Trap("AnyPageSize", CONVENTION, "Pages of 1 are accepted.", overlooking(page_size=128), "pages")
    yield Trap("AnyHeadsInTnd", CONVENTION, "TND is given heads of 80.", subclass(options=_always_ragged), "heads")
    yield Trap("Int64Table", CONVENTION, "The block table is int64.", fused("block_table", torch.Tensor.long))
    yield Trap(
        "FourAxisCache",
        CONVENTION,
        "The pool is passed with its axis of heads.",
        miscalling(
            FUSED,
            lambda call: call | {x: call[x].unflatten(2, (call["num_key_value_heads"], -1)) for x in ("key", "value")},
        ),
    )
    yield Trap("LeadingZero", CONVENTION, "Query lengths start with 0.", fused("actual_seq_qlen", lambda x: [0, *x]))
    yield Trap(
        "QueryLengthsNotCumulative",
        CONVENTION,
        "TND is given each request's own query length.",
        fused("actual_seq_qlen", lambda x: [b - a for a, b in pairwise([0, *x])] if x == sorted(set(x)) else x),
        "lengths",
    )
    yield Trap(
        "KvLengthsCumulative",
        CONVENTION,
        "KV lengths are cumulative, as without pages.",
        fused("actual_seq_kvlen", lambda x: list(accumulate(x))),
    )
    yield Trap(
        "LseAxesSwapped",
        STRIDE,
        "BSND's LSE is read with queries before heads.",
        miscalling(FUSED, read=lambda results: (results[0], _in_place_of_queries(results[1]))),
        "lse",
        dtype="fp16",
    )
    yield Trap("RopeSliced", STRIDE, "MLA's key_rope is a slice.", fused("key_rope", _sliced), "heads")


def _atb_traps() -> Iterator[Trap]:
    def masking(hidden: float) -> Callable[[], Backend]:
        return changing(QLENS, "mask", lambda mask: torch.full_like(mask, hidden).triu(1))

    def heads_swapped(call: Call) -> Call:
        return call | {"num_heads": call["num_kv_heads"], "num_kv_heads": call["num_heads"]}

    yield Trap("AtbMaskInfiniteInBf16", CONVENTION, "The bf16 mask holds -inf, not 1.", masking(-torch.inf))
    yield Trap("AtbMaskOneInFp16", CONVENTION, "The fp16 mask holds 1, not -inf.", masking(1), dtype="fp16")
    yield Trap("AtbMaskCutToSize", CONVENTION, "The mask is not 128 wide.", changing(QLENS, "mask", _halved))
    yield Trap("AtbWindowIgnored", DROPPED, "The ops have no window.", overlooking(AtbBackend, window=None), "window")
    yield Trap("AtbSinksIgnored", DROPPED, "The ops have no sinks.", overlooking(AtbBackend, has_sinks=False), "sinks")
    yield Trap("AtbHeadsSwapped", CONVENTION, "The two head counts are swapped.", miscalling(PAGED, heads_swapped))
    uploading = subclass(AtbBackend, plan=_with_uploaded_lengths)
    yield Trap(
        "AtbLengthsOnTheDevice", CONVENTION, "context_lens is uploaded, and the op reads it on the host.", uploading
    )
    yield Trap(
        "AtbNewTokenUncounted",
        ORIGIN,
        "context_lens leaves out the new token.",
        changing(PAGED, "context_lens", lambda lengths: lengths - 1),
    )
    yield Trap(
        "AtbLengthsCumulative",
        CONVENTION,
        "seq_len is cumulative.",
        changing(QLENS, "seq_len", lambda lengths: lengths.cumsum(0).int()),
    )


def _other_traps() -> Iterator[Trap]:
    yield Trap(
        "ResidualTakenSecond",
        CONVENTION,
        "npu_add_rms_norm's second result is taken for the residual.",
        miscalling("npu_add_rms_norm", read=lambda results: (results[0], results[2], results[1])),
        "residual",
        "rmsnorm",
    )
    default_eps, default_mode = omitting("npu_rms_norm", "epsilon"), omitting("npu_scatter_pa_kv_cache", "cache_mode")
    yield Trap("DefaultEpsilon", DROPPED, "epsilon is left at 1e-6.", default_eps, "numerics", "rmsnorm")
    up_first = changing("npu_swiglu", "self", lambda x: x.roll(x.shape[-1] // 2, -1))
    yield Trap("SwigluGateSecond", CONVENTION, "The gate is the second half.", up_first, "numerics", "gated_activation")
    yield Trap("DefaultCacheMode", DROPPED, "cache_mode is left at PA_NZ.", default_mode, op="cache_write")


def _graph_traps() -> Iterator[Trap]:
    trap = partial(Trap, op=DRAFTS)

    def renamed(arguments: HostArguments) -> HostArguments:
        return [{"actual_seq_lengths_kv": list(each.values())[-1]} for each in arguments]

    yield trap("UpdateUnderOldName", STALE, "The update names v1's argument, and is ignored.", updating(renamed))
    yield trap("AtbUpdateUnderOldName", STALE, "The same for context_lens.", updating(renamed, AtbBackend))
    yield trap("NoUpdate", STALE, "A graph is replayed without an update.", updating(lambda _: []))
    yield trap(
        "DraftTokensUncounted",
        TREE,
        "The updated KV lengths count one new token per request.",
        updating(lambda arguments: list(map(without_drafts, arguments))),
    )
    yield trap(
        "OneUpdateForAllLayers",
        STALE,
        "Window layers get the lengths of full ones.",
        with_npu(NPUGraph=lambda library: partial(_OneUpdateForAll, library.stream)),
    )
    yield trap(
        "NoAutoDispatch",
        STALE,
        "The capture does not allow updates.",
        with_npu(graph=lambda _: lambda graph, **__: graph.capturing()),
    )
    yield trap(
        "UpdateDuringReplay",
        STALE,
        "An update does not wait for the last replay.",
        with_npu(Event=lambda _: partial(SimpleNamespace, record=int, synchronize=int)),
    )
    yield trap(
        "PaddingSharesASlot",
        PADDING,
        "All padding rows store their keys in one slot.",
        changing("npu_scatter_pa_kv_cache", "slot_mapping", lambda slots: slots.where(slots // 128 != 1, 128)),
    )


_TRAPS = (*_attention_traps(), *_atb_traps(), *_other_traps(), *_graph_traps())
# A machine with an NPU never runs the stand-in.
FAULTS = () if device_count("npu") else tuple(replace(trap, name=f"EmulatedAscend{trap.name}") for trap in _TRAPS)
