"""Tile shapes for the attention kernel. They were tuned on an H100, so nothing is tuned at start-up."""

from dataclasses import dataclass, replace
from functools import cache

import torch

from trueup_engine import powers
from trueup_engine.backends.base import AttentionSpec


@dataclass(frozen=True)
class Chip:
    multiprocessors: int
    shared_bytes: int  # for one program

    @staticmethod
    @cache
    def of(device: torch.device) -> "Chip":
        properties = torch.cuda.get_device_properties(device)
        return Chip(properties.multi_processor_count, properties.shared_memory_per_block_optin)  # type: ignore[attr-defined]

    def holds(self, spec: AttentionSpec) -> bool:
        """Whether 16 queries fit beside 16 keys or values, and their scores."""
        return 16 * (spec.dk + max(spec.dk, spec.dv) + 64) * operand_dtype(spec).itemsize <= self.shared_bytes


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    part: int = 128  # the most channels in one matrix product
    warps: int = 4
    stages: int = 3  # the page table takes half of them
    registers: int | None = None
    programs: int = 1  # how many one multiprocessor runs at once
    least_keys: int = 256  # in one split; a multiple of `keys`
    # Triton divides chained products among warps by rows alone, so with fewer than 16 rows for each warp, it would
    # compute them twice. Summing the parts' products apart breaks the chain.
    apart: bool = False
    # If set, each run of so many positions is summed alone and the sums are joined in order, whichever programs do it.
    segment: int = 0
    # Products with values that are still under way hold registers. Short of those, ptxas waits after every instruction.
    waits: bool = False
    # Triton loads a block only once the last is done. With no second program to fill that gap, keys are prefetched.
    ahead: bool = False

    @property
    def step(self) -> int:
        """Keys are split at multiples of this."""
        return self.segment or self.keys

    def fitted(self, spec: AttentionSpec, chip: Chip, v_in_k: bool) -> "Tiling":
        """With as many keys per block as shared memory holds. The work items stay valid."""
        dk, dv = (_padded_width(width, self.part) for width in (spec.dk, spec.dv))
        operand, stored = operand_dtype(spec).itemsize, spec.kv_dtype.itemsize
        buffers = (self.stages - 1) // 2 + (self.rows >= 64 and operand == 2)  # wgmma holds one more
        per_key = buffers * (dk if v_in_k else dk + dv) * stored + self.rows * operand + 16
        if stored != operand and self.rows >= 64:
            per_key += (dk + dv) * operand
        keys = (chip.shared_bytes - self.rows * dk * operand) // per_key
        if keys >= self.keys:
            return self
        return replace(self, keys=1 << keys.bit_length() - 1) if keys >= 16 else replace(self, keys=16, stages=1)


def power_of_two(at_least: int) -> int:
    """Tensor cores take no side shorter than 16."""
    return powers.power_of_two(at_least, 16)


def _padded_width(width: int, part: int) -> int:
    whole = (width - 1) // part * part
    return whole + power_of_two(width - whole)


def operand_dtype(spec: AttentionSpec) -> torch.dtype:
    """A type that holds queries and keys. fp8 widens fastest to float16, and bfloat16 queries are scaled to fit."""
    if spec.kv_dtype.itemsize == 1:
        return torch.float32 if spec.dtype == torch.float32 else torch.float16
    return torch.promote_types(spec.dtype, spec.kv_dtype)


@cache
def gpu_tilings(spec: AttentionSpec, chip: Chip) -> tuple[Tiling, Tiling]:
    """A narrow one for requests with few rows, which are bound by memory, and a wide one for the rest."""
    width = max(spec.dk, spec.dv)
    if operand_dtype(spec) == torch.float32:  # no tensor cores, so small tiles lose nothing
        only = Tiling(16, 32 if width <= 128 else 16, part=32, warps=4 if width <= 128 else 8, programs=2)
        return only, only

    fp8 = spec.kv_dtype.itemsize == 1
    if width <= 128:
        narrow = Tiling(16, 64, part=128 if fp8 else 64, warps=2 if fp8 else 4, programs=4, least_keys=64)
        if not fp8 and 64 < width < 128:  # unbounded, its thin last part takes so many that only two programs fit
            narrow = replace(narrow, registers=168)
    else:
        narrow = Tiling(16, 32 if fp8 else 64, part=128 if width <= 256 else 64, least_keys=64)
        narrow = replace(narrow, programs=3 if width <= 256 else 2)

    if width <= 128 and not (fp8 or spec.has_tree_mask or spec.softcap):
        # The register limit makes room for a second program, whose products overlap this one's softmax.
        wide = Tiling(128, 64, part=64, warps=8, stages=5 if width <= 64 else 3, registers=128, programs=2)
        wide = replace(wide, waits=width > 96)
    elif width <= 128 and fp8:
        wide = Tiling(64, 64, programs=2)
    elif width <= 256:
        wide = Tiling(128, 32 if width > 128 and (fp8 or spec.has_tree_mask) else 64, warps=8)
    else:
        wide = Tiling(64, 32 if fp8 or spec.has_tree_mask else 64, warps=8, apart=True, ahead=True)
    while wide.rows > 16 and (wide.rows * spec.dk * 2 > chip.shared_bytes / 3 or wide.rows * spec.dv > 1 << 15):
        wide = replace(wide, rows=wide.rows // 2)
    return narrow, wide


@cache
def invariant_tiling(spec: AttentionSpec, chip: Chip | None) -> Tiling:
    """One for every batch, so that the same instructions compute a row wherever it stands."""
    if chip is None:
        return replace(interpreter_tiling(spec, 64, 128), least_keys=256, segment=256)
    narrow, tiling = gpu_tilings(spec, chip)
    if spec.kv_dtype.itemsize == 1:  # wide tiles widen it through shared memory, which would halve the rate of decoding
        tiling = narrow
    elif tiling.rows > 64:  # the least that Hopper's fastest products take; decoding stays bound by memory
        programs = 2 if max(spec.dk, spec.dv) <= 128 else 1
        tiling = replace(tiling, rows=64, warps=4, registers=None, programs=programs, waits=False)
    return replace(tiling, least_keys=512, segment=512)


def interpreter_tiling(spec: AttentionSpec, rows: int, keys: int) -> Tiling:
    """Each step of the interpreter costs milliseconds, so one tile covers a small request."""
    rows = min(power_of_two(rows), 256)
    keys = min(power_of_two(keys), (1 << 17) // power_of_two(max(spec.dk, spec.dv, rows)), 1024)
    return Tiling(rows, keys, part=512, programs=4 * spec.kv_heads, least_keys=2 * keys)
