"""A decoder, built from its spec. Nothing in its forward pass waits for the device."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from trueup_engine.errors import BadCheckpoint
from trueup_engine.layers import Norm, Normed, Part, Pass, scaled
from trueup_engine.mesh import Mesh
from trueup_engine.ops import Ops
from trueup_engine.weights import Weights


class Block:
    def __init__(self, layer: int, weights: Weights) -> None:
        spec, hidden = weights.model.layers[layer], weights.model.hidden_size
        self.attention_norm = weights.norm("attention_norm", hidden) if spec.mixer else None
        self.mixer = spec.mixer.build(weights) if spec.mixer else None
        self.mlp_norm = weights.norm("mlp_norm", hidden) if spec.mlp else None
        self.mlp = spec.mlp.build(weights) if spec.mlp else None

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
    def __init__(self, weights: Weights, mesh: Mesh) -> None:
        spec = self.spec = weights.model
        self.storage = weights.storage
        # Of two tied tensors, safetensors' own `save_model` keeps the head.
        stored = [op for op in ("embedding", "head") if weights.names(op)[0] in weights.files]
        table = "head" if spec.tied_head and stored == ["head"] else "embedding"
        self.embedding = weights.stacked(table, [spec.vocab_size], spec.hidden_size)
        self.blocks = {layer: Block(layer, replace(weights, layer=layer)) for layer in mesh.layers}
        self.final_norm = weights.norm("final_norm", spec.hidden_size)
        self.head = weights.pack(self._read_head(weights))
        weights.files.refuse_surplus(spec.unused)

    def __call__(self, run: Pass) -> Tensor:
        """The normalised last hidden state, [rows, hidden]."""
        x, residual = self.embedding.index_select(0, run.token_ids), None
        if run.record:
            run.record(None, "embedding", {"token_ids": run.token_ids}, {"out": x})
        x = scaled(None, "embedding_scale", x, self.spec.embedding_scale, run)
        for block in self.blocks.values():
            x, residual = block(x, residual, run)
        return self.final_norm(x, residual, run)[0]

    def logits(self, hidden: Tensor, ops: Ops, record: Callable[..., None] | None = None) -> Tensor:
        out = ops.linear(x=hidden, weight=self.head, bias=None)
        if record:
            record(None, "head", {"x": hidden}, {"out": out})
        return out if self.spec.logit_scale == 1 else out.float() * self.spec.logit_scale

    def _read_head(self, weights: Weights) -> Tensor:
        name = weights.names("head")[0]
        if self.spec.tied_head and name not in weights.files:
            return self.embedding
        head = weights.stacked("head", [self.spec.vocab_size], self.spec.hidden_size)
        if not self.spec.tied_head:
            return head
        if not torch.equal(head, self.embedding):
            raise BadCheckpoint(f"config.json has tie_word_embeddings, but tensor {name} differs from the embedding")
        return self.embedding
