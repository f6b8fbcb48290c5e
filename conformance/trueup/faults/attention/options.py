"""Options that are dropped or misused."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from trueup.detection.kinds import BASE_TWO, DROPPED, KV_SCALE
from trueup.faults import planted
from trueup.faults.attention.flash import Call, Flash, Request, State


@planted(DROPPED)
class ScaleIgnored(Flash):
    """The scale is always 1/sqrt(dk)."""

    def prepare(self, call: Call) -> Call:
        return replace(call, scale=call.q.shape[-1] ** -0.5)


@planted(DROPPED)
class SoftcapDroppedInDecode(Flash):
    """A batch of decodes has no softcap."""

    def prepare(self, call: Call) -> Call:
        return replace(call, softcap=None) if call.q_lens.max() == 1 else call


@planted(DROPPED)
class SoftcapBeforeScale(Flash):
    """The cap is applied to the unscaled product."""

    def prepare(self, call: Call) -> Call:
        return replace(call, softcap=call.softcap and call.softcap * call.scale)


@planted(DROPPED)
class WindowDroppedAmongNewTokens(Flash):
    """The window applies to the cached prefix alone."""

    def in_window(self, request: Request, query: Tensor, key: Tensor, window: int) -> Tensor:
        return (key > query - window) | (key >= request.keys - request.new)


@planted(DROPPED)
class SinksDroppedWhenSplit(Flash):
    """The path that merges splits has no sinks."""

    def with_sinks(self, request: Request, state: State) -> State:
        return state if request.keys > self.split else super().with_sinks(request, state)


@planted(DROPPED)
class SinkCountedPerSplit(Flash):
    """Every split adds the sink."""

    def with_sinks(self, request: Request, state: State) -> State:
        for _ in self.splits(request):
            state = super().with_sinks(request, state)
        return state


@planted(DROPPED)
class SinksCapped(Flash):
    """The softcap is applied to the sinks."""

    def prepare(self, call: Call) -> Call:
        return call if call.sinks is None else replace(call, sinks=self.cap(call, call.sinks))


@planted(DROPPED)
class SinksReadInQueryDtype(Flash):
    """The float32 sinks are read as if they had q's dtype."""

    def prepare(self, call: Call) -> Call:
        return call if call.sinks is None else replace(call, sinks=call.sinks.view(call.q.dtype)[: len(call.sinks)])


@planted(DROPPED)
class AlwaysCausal(Flash):
    """causal=False is ignored."""

    def prepare(self, call: Call) -> Call:
        return replace(call, causal=True)


@planted(DROPPED)
class ChunkDroppedWithWindow(Flash):
    """A window takes the place of the chunk."""

    def prepare(self, call: Call) -> Call:
        return replace(call, chunk=None) if call.window else call


@planted(BASE_TWO)
class LseInBase2(Flash):
    """The LSE is returned in base 2."""

    def run(self, call: Call) -> tuple[Tensor, Tensor]:
        out, lse = super().run(call)
        return out, lse / math.log(2)


@planted(BASE_TWO)
class SplitsMergedInWrongBase(Flash):
    """Base-2 LSEs of the splits are merged with exp."""

    def merge(self, states: list[State]) -> State:
        return super().merge([(out, lse / math.log(2)) for out, lse in states])[0], super().merge(states)[1]


@planted(BASE_TWO)
class LseWithoutSink(Flash):
    """The returned LSE leaves out the sink."""

    def with_sinks(self, request: Request, state: State) -> State:
        return super().with_sinks(request, state)[0], state[1]


@planted(KV_SCALE)
class ScalesSwapped(Flash):
    """k_scale and v_scale change places."""

    def prepare(self, call: Call) -> Call:
        return replace(call, k_scale=call.v_scale, v_scale=call.k_scale)


@planted(KV_SCALE)
class FirstHeadsScale(Flash):
    """Every head uses the first head's scales."""

    def dequantise(self, call: Call, stored: Tensor, scale: Tensor | None) -> Tensor:
        return super().dequantise(call, stored, None if scale is None else scale[:1])


@planted(KV_SCALE)
class ScalesOnlyForFp8(Flash):
    """Scales beside a 16-bit cache are ignored."""

    def dequantise(self, call: Call, stored: Tensor, scale: Tensor | None) -> Tensor:
        return super().dequantise(call, stored, scale if stored.element_size() == 1 else None)


@planted(KV_SCALE)
class DequantisedValuesClamped(Flash):
    """An fp8 cache is clamped to 448 after it is scaled."""

    def dequantise(self, call: Call, stored: Tensor, scale: Tensor | None) -> Tensor:
        values = super().dequantise(call, stored, scale)
        return values.clamp(-448, 448) if stored.element_size() == 1 else values


@planted(KV_SCALE)
class E5m2ReadAsE4m3(Flash):
    """Every 8-bit cache is read as e4m3."""

    def dequantise(self, call: Call, stored: Tensor, scale: Tensor | None) -> Tensor:
        return super().dequantise(
            call, stored.view(torch.float8_e4m3fn) if stored.element_size() == 1 else stored, scale
        )


@planted(KV_SCALE)
class WideFp8HeadsTruncated(Flash):
    """With an fp8 cache, channels past 256 are read as 0."""

    def dequantise(self, call: Call, stored: Tensor, scale: Tensor | None) -> Tensor:
        values = super().dequantise(call, stored, scale)
        if stored.element_size() == 1:
            values[..., 256:] = 0
        return values


@planted(DROPPED)
class WindowDroppedInLargeBatches(Flash):
    """The path for more than 128 requests has no window."""

    def prepare(self, call: Call) -> Call:
        return replace(call, window=None) if len(call.q_lens) > 128 else call


@planted(DROPPED)
class TreeDroppedWhenLong(Flash):
    """The path for more than 16,384 keys has no tree mask."""

    def prepare(self, call: Call) -> Call:
        return replace(call, tree_mask=None) if call.kv_lens.max() > 16384 else call


@planted(DROPPED)
class SoftcapDroppedInLargeFp16Batches(Flash):
    """In fp16 alone, the path for more than 64 requests has no softcap."""

    def prepare(self, call: Call) -> Call:
        return replace(call, softcap=None) if call.q.dtype == torch.float16 and len(call.q_lens) > 64 else call


@planted(DROPPED)
class SinksOfAtMost32Heads(Flash):
    """Head 32 reads the sink of head 0."""

    def prepare(self, call: Call) -> Call:
        return call if call.sinks is None else replace(call, sinks=call.sinks[torch.arange(len(call.sinks)) % 32])
