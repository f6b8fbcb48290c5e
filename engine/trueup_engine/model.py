"""A decoder, built from its spec. Nothing in its forward pass waits for the device."""

from dataclasses import replace

import torch
from torch import Tensor

from trueup_engine.errors import BadCheckpoint
from trueup_engine.layers import Attention, Mlp, Pass, Weights
from trueup_engine.mesh import Mesh


class Block:
    def __init__(self, layer: int, weights: Weights) -> None:
        spec, hidden = weights.model.layers[layer], weights.model.hidden_size
        self.attention_norm = weights.norm("attention_norm", hidden)
        self.mixer = Attention(spec.mixer, layer, weights)
        self.mlp_norm = weights.norm("mlp_norm", hidden)
        self.mlp = Mlp(spec.mlp, layer, weights)

    def __call__(self, x: Tensor, residual: Tensor | None, run: Pass) -> tuple[Tensor, Tensor]:
        """The hidden state is x + residual, in and out; the next norm does the addition."""
        x, residual = self.mixer(self.attention_norm, x, residual, run)
        return self.mlp(self.mlp_norm, x, residual, run)


class Model:
    def __init__(self, weights: Weights, mesh: Mesh) -> None:
        spec = self.spec = weights.model
        # Of two tied tensors, safetensors' own `save_model` keeps the head.
        stored = [op for op in ("embedding", "head") if weights.names(op)[0] in weights.files]
        table = "head" if spec.tied_head and stored == ["head"] else "embedding"
        self.embedding = weights.stacked(table, [spec.vocab_size], spec.hidden_size)
        self.blocks = {layer: Block(layer, replace(weights, layer=layer)) for layer in mesh.layers}
        self.final_norm = weights.norm("final_norm", spec.hidden_size)
        self.head = weights.pack(self._read_head(weights))
        weights.files.refuse_surplus()

    def __call__(self, run: Pass) -> Tensor:
        """The normalised last hidden state, [rows, hidden]."""
        x, residual = self.embedding.index_select(0, run.token_ids), None
        if run.record:
            run.record(None, "embedding", {"token_ids": run.token_ids}, {"out": x})
        for block in self.blocks.values():
            x, residual = block(x, residual, run)
        return self.final_norm(x, residual, run)[0]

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
