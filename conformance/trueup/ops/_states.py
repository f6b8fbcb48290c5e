"""Problems with a pool of states, every slot of which starts dirty."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import copy
from dataclasses import replace
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.core import FLUSHED, Expected
from trueup.budgets.scans import expected_scan
from trueup.contract import Outputs, Problem
from trueup.draws import Draws
from trueup.large_pools import PooledProblem
from trueup.ops._cases import Sketch
from trueup.ops._problems import ArrayProblem, Variant, stored
from trueup.ops._sequences import REQUESTS, ScanCase, SequenceCase
from trueup.precision import Precision
from trueup_reference.recurrences import Scan

Under = Callable[..., Mapping[str, Expected]]


class StateProblem(ArrayProblem, PooledProblem):
    """`STRIDED` names the inputs that have a row for each token. In a huge pool the slots in use are the last."""

    written: ClassVar = ("state",)
    POOLS: ClassVar = written

    def __init__(self, case: SequenceCase) -> None:
        super().__init__(case)
        self.page_elements = self.inputs["state"][0].size
        self.first_page = (1 << 31) // self.page_elements + 1 if case.pool == "huge" else 0

    @abstractmethod
    def tensors(self, case: Any, rows: int, draws: Draws) -> dict[str, Any]:
        """The operation's own inputs, and `state`."""

    @abstractmethod
    def one_request(self, state: np.ndarray, precision: Precision, **inputs: Any) -> tuple[Expected, Expected]:
        """Its output and its last state."""

    def make(self, case: SequenceCase, draws: Draws) -> dict[str, Any]:
        lengths = np.array(case.lengths, np.int32)
        read, write = draws.permutations(case.slot_count)[1:].reshape(2, -1).astype(np.int32)
        read = {"apart": read, "in_place": write, "forked": np.full_like(read, read[0])}[case.slots]
        # A request without rows may keep its state or copy it, which here is the same.
        requests = {"q_lens": lengths, "read_slots": np.where(lengths, read, write), "write_slots": write}
        return self.tensors(case, int(lengths.sum()), draws) | requests | {"single_tokens": case.tokens <= 1}

    def arguments(self, device: str) -> dict[str, Any]:
        arguments = super().arguments(device)
        if self.first_page:
            arguments["state"] = self.pool(arguments["state"], device)
            arguments |= {name: arguments[name] + self.first_page for name in ("read_slots", "write_slots")}
        return arguments

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        pool, lengths, read, write = (inputs[name] for name in REQUESTS)
        own = {name: value for name, value in inputs.items() if name not in (*REQUESTS, "single_tokens")}
        state, spread, outs = pool.astype(np.float64), np.full(pool.shape, FLUSHED), []
        for end, length, source, target in zip(accumulate(lengths), lengths, read, write, strict=True):
            rows = {name: own[name][end - length : end] for name in self.STRIDED}
            out, last = self.one_request(pool[source].astype(np.float64), precision, **own | rows)
            outs.append(out)
            if length:
                state[target], spread[target] = last.value, last.spread
        value, error = (np.concatenate([getattr(out, name) for out in outs]) for name in ("value", "spread"))
        return {"out": Expected(value, error, self.dtype), "state": Expected(state, spread, last.dtype)}

    def locate(self, output: str, index: tuple[int, ...]) -> str:
        if output == "state":
            return super().locate(output, (self.first_page + index[0], *index[1:]))
        ends = self.inputs["q_lens"].cumsum()
        request = int(np.searchsorted(ends, index[0], "right"))
        token = index[0] - ends[request] + self.inputs["q_lens"][request]
        return f"{super().locate(output, index)}, which is token {token} of request {request}"

    def explain(
        self, outputs: Outputs, wrong: dict[str, np.ndarray], precision: Precision, call: Callable[[Problem], Outputs]
    ) -> str | None:
        if self.first_page:
            low = copy(self)
            low.first_page = 0
            if not low.wrong(call(low), precision):
                return "an index overflows with state offsets past 2^31 elements: a small pool passes"
        if "state" in wrong:
            state, before = outputs["state"], self.inputs["state"].astype(np.float64)
            slots = np.flatnonzero(wrong["state"].reshape(len(state), -1).any(axis=1))
            if len(stray := np.setdiff1d(slots, self.inputs["write_slots"])):
                whose = (
                    "that a request only reads" if stray[0] in self.inputs["read_slots"] else "that no request names"
                )
                return f"the state changes in slot {self.first_page + stray[0]}, one {whose}"
            if np.array_equal(state[slots], before[slots]):
                return "a request's last state is never written"
            for narrow in ("bf16", "fp16") if self.inputs["state"].itemsize == 4 else ():
                if 0 < np.abs(state[slots]).max() < np.inf and np.array_equal(
                    stored(state[slots], narrow), state[slots]
                ):
                    return f"the state is rounded to {narrow}"
        if mistake := self.confirmed_mistake(outputs, wrong, precision, call):
            return mistake
        notes = super().explain(outputs, wrong, precision, call), self._shortest_failure(precision, call)
        return "; ".join(filter(None, notes)) or None

    def _shortest_failure(self, precision: Precision, call: Callable[[Problem], Outputs]) -> str | None:
        """Where it is past one token, it points to a chunk's edge or to the kernel for prompts."""

        def fails(tokens: int) -> bool:
            shorter = type(self)(replace(self.case, tokens=tokens))
            return not shorter.passes(call(shorter), precision)

        if self.case.values != "gaussian" or fails(1):  # other inputs fail where their odd token happens to be
            return None
        first = bisect_left(range(self.case.tokens), True, lo=2, key=fails)
        return f"it passes with tokens={first - 1} and fails with {first}"

    def variants(self, under: Under) -> Iterator[Variant]:
        pool, lengths, read, write = (self.inputs[name] for name in REQUESTS)

        def starting_from_zeros(slots: np.ndarray) -> Mapping[str, Expected]:
            return under(state=np.where(np.isin(np.arange(len(pool)), slots), 0, pool.T.astype(np.float64)).T)

        yield "each request starts from the slot that it should write, not the one to read", under(read_slots=write)
        if lengths.max() > 1:
            words = "a request of several tokens is taken for a new one: it starts from zeros, not from its slot"
            yield words, {"out": starting_from_zeros(read[lengths > 1])["out"]}
        yield "the state that a request starts from is ignored", {"out": starting_from_zeros(read)["out"]}
        if lengths.sum() == len(lengths):
            yield "each request is taken to have one token", {"out": under(q_lens=np.ones_like(lengths))["out"]}

    def fitting_mistakes(self, outputs: Outputs, names: Collection[str], precision: Precision) -> list[str]:
        """The output tells mistakes apart, if it is wrong at all."""
        return super().fitting_mistakes(outputs, ["out"] if "out" in names else names, precision)


class ScanProblem(StateProblem):
    AXES: ClassVar = {"out": ("row", "head", "channel"), "state": ("slot", "head", "value channel", "key channel")}

    @abstractmethod
    def scan(self, **inputs: Any) -> Scan: ...

    def one_request(self, state: np.ndarray, precision: Precision, **inputs: Any) -> tuple[Expected, Expected]:
        return expected_scan(self.scan(**inputs), state, dtype=self.dtype, precision=precision)

    def shared_tensors(self, case: ScanCase, rows: int, gates: tuple[int, ...], draws: Draws) -> dict[str, Any]:
        """q, k, v, a, A_log, dt_bias and the state. `gates` is the shape of a row of a."""
        q, k = draws.normal(2, rows, case.key_heads, case.dk) * 2 ** (2 * draws.uniform(2, rows, case.key_heads, 1) - 1)
        a, A_log = draws.normal(rows, *gates), 3 * draws.uniform(case.heads) - 3
        dt_bias = -1 - 2 * draws.uniform(*gates)
        match case.values:
            case "faint":
                dt_bias -= 6
            case "abrupt":  # past where a softplus, or the inverse of a decay, overflows float32
                a, A_log = np.where(draws.uniform(*a.shape) < 0.03, 100, a), A_log / 6 + 0.5
            case "repeated":
                q, k, A_log = k[:1] + q / 4, k[:1] + k / 16, A_log - 3
            case "small":
                q, k = q * 1e-3 / case.dk**0.5, k * 1e-3 / case.dk**0.5
        by_token = {"q": q, "k": k, "v": draws.normal(rows, case.heads, case.dv), "a": a}
        return {name: stored(each, case.dtype) for name, each in by_token.items()} | {
            "A_log": A_log.astype(np.float32),
            "dt_bias": dt_bias.astype(np.float32),
            "state": draws.normal(case.slot_count, case.heads, case.dv, case.dk),
        }

    def probes(self) -> list[Sketch]:
        return [{"key_heads": 2, "group": 2}]

    def variants(self, under: Under) -> Iterator[Variant]:
        yield from super().variants(under)
        A_log, state = self.inputs["A_log"], self.inputs["state"]
        yield "dt_bias is ignored", under(dt_bias=0 * self.inputs["dt_bias"])
        yield "the state never decays", under(A_log=np.full_like(A_log, -np.inf))
        if state.shape[2] == state.shape[3]:
            yield "the state is read as [dk, dv], not [dv, dk]", {"out": under(state=state.mT)["out"]}
        tiled = np.arange(self.case.heads) % self.case.key_heads
        keys = {name: self.inputs[name][:, tiled] for name in self.STRIDED if name in ("q", "k", "B", "C")}
        yield "head h uses key head h % key_heads, not h // (heads // key_heads)", under(**keys)
