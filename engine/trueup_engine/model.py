"""One rank's share of a decoder, built from its spec. Nothing in its forward pass waits for the device."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trueup_engine.errors import BadCheckpoint
from trueup_engine.groups import Share
from trueup_engine.layers import Linear, Norm, Normed, Part, Pass, scaled
from trueup_engine.mesh import Mesh
from trueup_engine.ops import Ops
from trueup_engine.parallel.experts import SpreadExperts
from trueup_engine.parts.experts import Mixture
from trueup_engine.weights import Weights


class Block:
    def __init__(self, layer: int, weights: Weights, mesh: Mesh) -> None:
        spec, hidden = weights.model.layers[layer], weights.model.hidden_size
        self.attention_norm = weights.norm("attention_norm", hidden) if spec.mixer else None
        self.mixer = spec.mixer.build(replace(weights, group=mesh.attention)) if spec.mixer else None
        self.mlp_norm = weights.norm("mlp_norm", hidden) if spec.mlp else None
        self.mlp_group = mesh.for_mlp(spec.mlp) if spec.mlp else mesh.dense
        self.mlp: Any = None
        if isinstance(spec.mlp, Mixture) and mesh.peers.size > 1:
            self.mlp = SpreadExperts(
                spec.mlp, replace(weights, group=self.mlp_group), mesh.peers, mesh.layout.redundant
            )
        elif spec.mlp:
            self.mlp = spec.mlp.build(replace(weights, group=self.mlp_group))

    def __call__(self, x: Tensor, residual: Tensor | None, run: Pass) -> tuple[Tensor, Tensor | None]:
        """The hidden state is x + residual, in and out; the next norm does the addition."""
        if self.mixer:
            x, residual = _branch(self.attention_norm, self.mixer, x, residual, run)
        if self.mlp:
            x, residual = _branch(self.mlp_norm, self.mlp, x, residual, run)
        return x, residual


def _branch(norm: Norm | None, part: Part, x: Tensor, residual: Tensor | None, run: Pass) -> tuple[Tensor, Tensor]:
    hidden = Normed(norm, x, residual)
    return part(hidden, run), hidden.total


class Model:
    """Only the first stage has an embedding and a vision tower, and only the last a final norm and a head."""

    taps: tuple[int, ...] = ()  # layers whose outputs a draft model reads

    def __init__(self, weights: Weights, mesh: Mesh) -> None:
        spec = self.spec = weights.model
        self.storage = weights.storage
        self.vocabulary, self.head_share = mesh.attention.share(spec.vocab_size), mesh.head.share(spec.vocab_size)
        # Of two tied tensors, safetensors' own `save_model` keeps the head.
        stored = [op for op in ("embedding", "head") if weights.names(op)[0] in weights.files]
        table = "head" if spec.tied_head and stored == ["head"] else "embedding"
        self.embedding = _table(weights, table, self.vocabulary) if mesh.first else None
        self.tower = spec.vision.build(replace(weights, group=mesh.attention)) if spec.vision and mesh.first else None
        self.blocks = {layer: Block(layer, replace(weights, layer=layer), mesh) for layer in mesh.layers}
        self.final_norm = weights.norm("final_norm", spec.hidden_size) if mesh.last else None
        if mesh.last and not spec.tied_head:
            self.head = weights.linear("head", [self.head_share], spec.hidden_size)
        elif mesh.last:
            shared = self.embedding if self.vocabulary == self.head_share else None
            head = _table(weights, table, self.head_share) if shared is None else shared
            if len(stored) == 2 and not torch.equal(head, _table(weights, "head", self.head_share)):
                name = weights.names("head")[0]
                raise BadCheckpoint(
                    f"config.json has tie_word_embeddings, but tensor {name} differs from the embedding"
                )
            self.head = Linear(None, "head", weights.pack(head), None, [self.head_share])

    def __call__(self, run: Pass) -> Tensor:
        """A single rank's pass. Its result is that of `leave`."""
        x, residual = self.enter(self.embed(run), run)
        tapped = {}
        for layer, block in self.blocks.items():
            x, residual = block(x, residual, run)
            if layer in self.taps and residual is not None:
                tapped[layer] = x + residual
        return self.leave(x, residual, tapped, run)

    def enter(self, x: Tensor, run: Pass) -> tuple[Tensor, Tensor | None]:
        """From the embedding to the first block's input."""
        return scaled(None, "embedding_scale", x, self.spec.embedding_scale, run), None

    def leave(self, x: Tensor, residual: Tensor | None, tapped: Mapping[int, Tensor], run: Pass) -> Tensor:
        """The last hidden state [rows, hidden], normalised if this rank has the norm, and beside it those of `taps`."""
        if not self.final_norm:
            return x if residual is None else x + residual
        hidden = self.final_norm(x, residual, run)[0]
        return torch.cat([hidden, *(tapped[layer] for layer in self.taps)], 1) if self.taps else hidden

    def embed(self, run: Pass) -> Tensor:
        """Zeros for the tokens that another rank holds."""
        assert self.embedding is not None
        share, ids = self.vocabulary, run.token_ids
        if share.whole:
            x = self.embedding.index_select(0, ids)
        else:
            inside = ids.clamp(share.start, share.stop - 1)
            x = self.embedding.index_select(0, inside - share.start).masked_fill_((inside != ids)[:, None], 0)
        if run.record:
            run.record(None, "embedding", {"token_ids": ids}, {"out": x}, partial=not share.whole)
        return self.tower(x, run) if self.tower else x

    def logits(self, hidden: Tensor, ops: Ops, record: Callable[..., None] | None = None) -> Tensor:
        """For this rank's share of the vocabulary."""
        out = self.head.product(hidden, ops)
        if record:
            record(None, "head", {"x": hidden}, {"out": out}, shares=self.head.rows)
        return out if self.spec.logit_scale == 1 else out.float() * self.spec.logit_scale


def _table(weights: Weights, op: str, share: Share) -> Tensor:
    return weights.stacked(op, [share], weights.model.hidden_size)
