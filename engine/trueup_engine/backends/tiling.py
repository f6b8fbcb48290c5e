"""Tile shapes for the attention kernel. They were tuned on an H100, so nothing is tuned at start-up."""

from dataclasses import dataclass

import torch

from trueup_engine.backends.base import AttentionSpec


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int = 4
    stages: int = 2
    programs: int = 1  # how many programs to aim for on each multiprocessor, by splitting keys
    least_keys: int = 256  # in one split
    swapped: bool = False
    mode: int = 0


@dataclass(frozen=True)
class Chip:
    multiprocessors: int
    shared_bytes: int  # for one program

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def power_of_two(at_least: int) -> int:
    """Tensor cores take no side shorter than 16."""
    return max(16, 1 << (at_least - 1).bit_length())


def key_channels(dk: int) -> tuple[int, int]:
    """Two powers of two that cover a key with little waste, such as 512 + 64; the second may be 0."""
    whole = power_of_two(dk)
    rest = power_of_two(dk - whole // 2)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def operand_dtype(spec: AttentionSpec) -> torch.dtype:
    """A type that holds both queries and keys exactly."""
    return spec.dtype if spec.kv_dtype.itemsize == 1 else torch.promote_types(spec.dtype, spec.kv_dtype)


def gpu_tilings(spec: AttentionSpec, chip: Chip) -> tuple[Tiling, Tiling]:
    """For requests with few rows, which are bound by memory, and for the rest."""
    width = max(sum(key_channels(spec.dk)), power_of_two(spec.dv))
    if operand_dtype(spec) == torch.float32 or width > 256:
        return Tiling(16, 16, programs=2), Tiling(16, 16, programs=2)
    return Tiling(16, 64, programs=4), Tiling(128 if width <= 128 else 64, 64, 8 if width <= 128 else 4)


def interpreter_tiling(spec: AttentionSpec, rows: int, keys: int) -> Tiling:
    """Each step of the interpreter costs milliseconds, so one tile covers a small request."""
    rows = min(power_of_two(rows), 256)
    keys = min(power_of_two(keys), max(16, (1 << 17) // power_of_two(max(spec.dk, spec.dv, rows))), 1024)
    return Tiling(rows, keys, programs=4 * spec.kv_heads, least_keys=2 * keys)
