"""The operations that carry state, in steps, each of which a fault or an honest variation replaces."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


class Carried:
    def each_request(self, rows: Sequence[Tensor], state: Tensor, *requests: Tensor) -> Tensor:
        """`requests` are the lengths, the read slots and the write slots. The result is shaped like the first input."""
        lengths, read, write = (each.tolist() for each in requests)
        lengths, out = self.lengths(lengths, len(rows[0])), rows[0].new_zeros(rows[0].shape, dtype=torch.float32)
        for end, length, source, target in zip(accumulate(lengths), lengths, read, write, strict=True):
            if length:
                own = slice(end - length, end)
                out[own], last = self.run(self.start(state, source, target, length), *(each[own] for each in rows))
                self.finish(state, source, target, last)
        return out

    def lengths(self, given: list[int], rows: int) -> list[int]:
        return given

    def start(self, state: Tensor, source: int, target: int, length: int) -> Tensor:
        return state[source]

    def run(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def finish(self, state: Tensor, source: int, target: int, last: Tensor) -> None:
        state[target] = last


class Stepwise(Carried):
    """`run` takes v, q, k, the decay's logarithm and the gain, all [tokens, heads, width]. Only v is not float32."""

    corrects: bool

    def spread(self, keys: Tensor, heads: int) -> Tensor:
        return keys.float().repeat_interleave(heads // keys.shape[1], 1)

    def softplus(self, x: Tensor) -> Tensor:
        return torch.nn.functional.softplus(x)

    def run(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outs = []
        for v, q, k, log_decay, gain in zip(*inputs, strict=True):
            state = state * log_decay.exp()[:, None]
            written = gain * (v - (state * k[:, None]).sum(-1) if self.corrects else v)
            state = state + written[..., None] * k[:, None]
            outs.append((state * q[:, None]).sum(-1))
        return torch.stack(outs), state


class Chunked(Stepwise):
    """As on tensor cores: every operand of a matrix product is rounded to the dtype."""

    size = 64

    def run(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outs = []
        for chunk in zip(*(each.transpose(0, 1).split(self.size, 1) for each in inputs), strict=True):
            out, state = self.chunk(state, *chunk)
            outs.append(out.transpose(0, 1))
        return torch.cat(outs), state

    def between(self, running: Tensor) -> Tensor:
        """[heads, reader, writer, 1 or dk]."""
        return (running[:, :, None] - running[:, None]).clamp(max=0).exp()

    def solved(self, lower: Tensor) -> Tensor:
        identity = torch.eye(lower.shape[1], device=lower.device).expand_as(lower)
        return torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)

    def chunk(
        self, state: Tensor, v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, gain: Tensor
    ) -> tuple[Tensor, Tensor]:
        def rounded(x: Tensor) -> Tensor:
            return x.to(v.dtype).float()

        def overlaps(readers: Tensor) -> Tensor:
            if between.shape[-1] == 1:
                return (readers @ k.mT * between[..., 0]).tril()
            return torch.einsum("hik,hjk,hijk->hij", readers, k, between).tril()

        q, k, running, held = rounded(q), rounded(k), log_decay.cumsum(1), rounded(state).mT
        between, kept, written = self.between(running), running.exp(), rounded(gain * v)
        if self.corrects:
            inverse = rounded(self.solved(overlaps(rounded(gain * k))))
            written = rounded(rounded(inverse @ written) - rounded(inverse @ rounded(gain * k * kept)) @ held)
        out = rounded(q * kept) @ held + rounded(overlaps(q)) @ written
        return out, state * kept[:, -1:] + written.mT @ rounded(k * between[:, -1])
