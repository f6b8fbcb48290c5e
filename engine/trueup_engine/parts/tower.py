"""The vision tower of Qwen2-VL and Qwen2.5-VL. The first rank of the attention group holds all of it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trueup_engine.backends import load_backend
from trueup_engine.backends.base import AttentionSpec, Backend, Buffers
from trueup_engine.errors import BadRequest
from trueup_engine.groups import Group
from trueup_engine.images import Image
from trueup_engine.layers import Linear, Pass, summed
from trueup_engine.parts.layer_norm import LayerNorm
from trueup_engine.parts.multimodal import Piece, StepMedia, axial_rope, step_media
from trueup_engine.parts.patches import Packing, Segments
from trueup_engine.step import Step
from trueup_engine.weights import Weights

KEPT_TOKENS = 1 << 15  # of encoded images, for later chunks and later requests
BATCH_TOKENS = 1 << 14  # encoded at once, unless one image has more; the most that the published processors give one
DECLINED = "tower_declined"  # an empty record: another backend than the step's has run the attention
_EPS = 1e-6


@dataclass(frozen=True)
class TowerSpec:
    image_token: int
    video_token: int
    channels: int
    frames: int  # in a patch
    patch: int  # its side, in pixels
    merge: int  # a token's side, in patches
    width: int
    heads: int
    theta: float
    mlp_width: int
    activation: str
    gated: bool  # with RMSNorm, as in Qwen2.5-VL; or else with LayerNorm
    window: int | None  # its side, in tokens
    windowed: tuple[bool, ...]  # for each block

    @property
    def patch_values(self) -> int:
        return self.channels * self.frames * self.patch**2

    def working_values(self, tokens: int) -> int:
        """The most values that are alive while images of so many tokens are encoded, with float32 copies in mind."""
        return tokens * self.merge**2 * (self.patch_values + 4 * self.width + max(16 * self.width, 8 * self.mlp_width))

    def token_grid(self, image: Any) -> tuple[int, int]:
        """Raises `BadRequest` unless it is an `Image` that this tower takes."""
        if not isinstance(image, Image):
            raise BadRequest(f"a prompt's images must be of type trueup_engine.Image, not {type(image).__name__}")
        rows, columns = image.grid
        if rows % self.merge or columns % self.merge:
            raise BadRequest(f"an image has {rows} x {columns} patches, but both must be multiples of {self.merge}")
        if (values := image.patches.shape[1] * (1 if image.levels is None else self.frames)) != self.patch_values:
            raise BadRequest(f"an image has patches of {values} values, but the model takes {self.patch_values}")
        return rows // self.merge, columns // self.merge

    def prepare(self, step: Step, buffers: Buffers) -> StepMedia:
        return step_media(step, buffers)

    def build(self, weights: Weights) -> "ImageRows":
        tower = None if weights.group.rank else Tower(self, replace(weights, group=Group()))
        return ImageRows(tower, partial=weights.group.size > 1)


class _Norm:
    def __init__(self, spec: TowerSpec, weights: Weights, op: str) -> None:
        self.norm = weights.norm(op, spec.width, _EPS) if spec.gated else LayerNorm(weights, op, spec.width, _EPS)

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        return self.norm(x, run) if isinstance(self.norm, LayerNorm) else self.norm(x, None, run)[0]


class _Mlp:
    def __init__(self, weights: Weights, name: str, sizes: tuple[int, int, int], activation: str, gated: bool) -> None:
        self.block, self.activation, self.gated = weights.layer, activation, gated
        self.up = weights.linear(f"{name}_up", [sizes[1]] * (1 + gated), sizes[0], bias=True)
        self.down = weights.linear(f"{name}_down", [sizes[2]], sizes[1], bias=True)
        # Qwen2.5-VL's width is 3420, and cuBLAS's fastest kernels need rows of a multiple of 16 bytes.
        self.padding = -sizes[1] % 8 if isinstance(self.down.weight, Tensor) else 0
        if self.padding:
            self.down.weight = functional.pad(self.down.weight, (0, self.padding))

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        x = self.up(x, run)
        out = (run.ops.gated_activation if self.gated else run.ops.activation)(x=x, activation=self.activation)
        if run.record:
            run.record(self.block, "activation", {"x": x}, {"out": out})
        return self.down(functional.pad(out, (0, self.padding)) if self.padding else out, run)


class TowerBlock:
    def __init__(self, spec: TowerSpec, weights: Weights, index: int) -> None:
        weights, width, pairs = replace(weights, layer=index), spec.width, spec.width // spec.heads // 4
        self.index, self.heads, self.windowed, self.sections = index, spec.heads, spec.windowed[index], (pairs, pairs)
        self.norm1, self.norm2 = (_Norm(spec, weights, op) for op in ("tower_norm1", "tower_norm2"))
        self.qkv = weights.linear("tower_qkv", [3 * width], width, bias=True)
        self.proj = weights.linear("tower_proj", [width], width, bias=True)
        self.mlp = _Mlp(weights, "tower", (width, spec.mlp_width, width), spec.activation, spec.gated)
        inv_freq = [spec.theta ** -(pair / pairs) for pair in range(pairs)] * 2
        self.inv_freq = torch.tensor(inv_freq, dtype=torch.float32, device=weights.storage.device)

    def __call__(self, x: Tensor, attend: Segments, run: Pass) -> Tensor:
        """`run.positions` are [2, patches]: each patch's row and column."""
        x = summed(self.index, "attention_residual", self._attention(x, attend, run), x, run)
        return summed(self.index, "mlp_residual", self.mlp(self.norm2(x, run), run), x, run)

    def _attention(self, x: Tensor, attend: Segments, run: Pass) -> Tensor:
        raw_q, raw_k, v = self.qkv(self.norm1(x, run), run).view(len(x), 3, self.heads, -1).unbind(1)
        q, k = axial_rope(run.ops, raw_q, raw_k, run.positions, self.sections, self.inv_freq)
        out = attend(q, k, v)
        if run.record:
            run.record(self.index, "rope", {"q": raw_q, "k": raw_k, "positions": run.positions.T}, {"q": q, "k": k})
            run.record(self.index, "attention", {"q": q, "k": k, "v": v}, {"out": out})
        return self.proj(out.flatten(1), run)


class Tower:
    def __init__(self, spec: TowerSpec, weights: Weights) -> None:
        self.spec, self.storage = spec, weights.storage
        [name], merged = weights.names("patch_embedding"), spec.width * spec.merge**2
        kernel = weights.files.read(name, (spec.width, spec.channels, spec.frames, spec.patch, spec.patch))
        self.embedding = Linear(None, "patch_embedding", weights.pack(kernel.flatten(1)), None)
        self.blocks = [TowerBlock(spec, weights, index) for index in range(len(spec.windowed))]
        self.norm = _Norm(spec, weights, "merger_norm")
        self.merger = _Mlp(weights, "merger", (merged, merged, weights.model.hidden_size), "gelu", gated=False)
        head_dim, plain = spec.width // spec.heads, replace(self.storage, kv_dtype=self.storage.dtype)
        self.attention = plain.attention(spec.heads, spec.heads, head_dim, head_dim, head_dim**-0.5, causal=False)
        self._backends: dict[Backend, Backend] = {}

    def __call__(self, first_rows: Mapping[Image, int], run: Pass) -> tuple[Tensor, ...]:
        """Each image's [tokens, hidden]. The trace files an image's operations under its first row in the step."""
        spec, storage, images = self.spec, self.storage, list(first_rows)
        if run.backend not in self._backends:
            self._backends[run.backend] = _able(run.backend, self.attention)
        if run.record and self._backends[run.backend] is not run.backend:
            run.record(None, DECLINED, {}, {})
        packing = Packing(images, spec.merge, spec.window)
        lengths = {False: packing.image_lengths, True: packing.window_lengths}
        kinds = {block.windowed for block in self.blocks}
        segments = {kind: Segments(lengths[kind], self.attention, self._backends[run.backend]) for kind in kinds}
        record = run.record and packing.recorder([run.record.at(row) for row in first_rows.values()])
        run = replace(run, positions=Buffers(storage.device).upload("positions", packing.positions), record=record)
        patches = torch.cat([image.values(spec.frames, storage.dtype, storage.device) for image in images])
        x = self.embedding(packing.pack(patches), run)
        for block in self.blocks:
            x = block(x, segments[block.windowed], run)
        return packing.unpack(self.merger(self.norm(x, run).reshape(len(packing.order), -1), run))


def _able(backend: Backend, spec: AttentionSpec) -> Backend:
    if not (reasons := backend.unsupported(spec)):
        return backend
    spare = load_backend("triton" if spec.device.type == "cuda" else "torch")
    spare = load_backend("torch") if spare.unsupported(spec) else spare
    logging.getLogger("trueup_engine").warning(
        f"backend {backend.name} declines the vision tower, so {spare.name} runs its attention: {'; '.join(reasons)}"
    )
    return spare


def _batches(pieces: Sequence[Piece], spec: TowerSpec) -> Iterator[dict[Image, int]]:
    """Of images, each with its first row in the step. A few rows of a step can stand for a large image."""
    batch, patches = dict[Image, int](), 0
    for piece in pieces:
        patches += len(piece.image.patches)
        if batch and patches > BATCH_TOKENS * spec.merge**2:
            yield batch
            batch, patches = {}, len(piece.image.patches)
        batch[piece.image] = piece.rows.start
    if batch:
        yield batch


class ImageRows:
    """Puts the tower's results in the place of their placeholders. Ranks without the tower put zeros."""

    def __init__(self, tower: Tower | None, partial: bool) -> None:
        self.tower, self.partial = tower, partial
        self.kept: dict[str, Tensor] = {}  # by digest, the most recently used last

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        pieces = run.media.pieces
        if pieces and self.tower:
            self._encode(self.tower, pieces, run)
        for piece in pieces:
            x[piece.rows] = self.kept[piece.image.digest][piece.tokens] if self.tower else 0
        if run.record:
            run.record(None, "image_rows", {}, {"out": x}, partial=self.partial)
        return x

    def _encode(self, tower: Tower, pieces: Sequence[Piece], run: Pass) -> None:
        wanted = {piece.image.digest: piece for piece in pieces}
        for new in _batches([piece for digest, piece in wanted.items() if digest not in self.kept], tower.spec):
            self.kept |= {image.digest: rows.clone() for image, rows in zip(new, tower(new, run), strict=True)}
        for digest in wanted:
            self.kept[digest] = self.kept.pop(digest)
        excess = sum(map(len, self.kept.values())) - KEPT_TOKENS
        while excess > 0 and (oldest := next(iter(self.kept))) not in wanted:
            excess -= len(self.kept.pop(oldest))
