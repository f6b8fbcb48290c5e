"""One rank's share of a draft model. It runs as the target does, on the target's page table with caches of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup_engine import pools
from trueup_engine.backends.base import Backend, Buffers
from trueup_engine.checkpoint import TensorFiles
from trueup_engine.errors import BadCheckpoint
from trueup_engine.groups import Size
from trueup_engine.layers import Linear, Pass
from trueup_engine.mesh import Mesh
from trueup_engine.model import Block, Model
from trueup_engine.ops import Ops
from trueup_engine.runner import Runner, StepBuffers
from trueup_engine.spec import PartSpec
from trueup_engine.speculation.heads import HeadSpec
from trueup_engine.step import Step
from trueup_engine.weights import Weights


class _EagleWeights(Weights):
    def norm(self, op: str, width: int, eps: float | None = None) -> Any:
        """Its attention takes the joined row as it is."""
        return None if op == "attention_norm" else super().norm(op, width, eps)


class _Eagle3Weights(_EagleWeights):
    def linear(self, op: str, rows: Sequence[Size], columns: Size, *, bias: bool = False) -> Linear:
        return super().linear(op, rows, 2 * self.model.hidden_size if op == "qkv_proj" else columns, bias=bias)


class DraftModel(Model):
    """Its pass gives the features for the next level. The embedding and head that it lacks are the target's."""

    def __init__(self, head: HeadSpec, files: TensorFiles, pack: Any, target: Model, mesh: Mesh) -> None:
        self.spec, self.storage, self.kind = head.model, target.storage, head.kind
        hidden, third = self.spec.hidden_size, head.kind == "eagle3"
        reader = {"nextn": Weights, "eagle": _EagleWeights, "eagle3": _Eagle3Weights}[head.kind]
        weights = reader(files, self.spec, self.storage, pack, layer=head.layer)

        def brings(op: str, kind: str = "weight") -> bool:
            return head.kind != "nextn" and weights.names(op, kind)[0] in files

        self.vocabulary, self.tower = target.vocabulary, None
        own_table = brings("embedding")
        self.embedding = weights.stacked("embedding", [self.vocabulary], hidden) if own_table else target.embedding
        self.norms = [weights.norm(op, hidden) for op in ("token_norm", "feature_norm") if head.kind != "eagle"]
        width = hidden * (len(head.taps) or 2)
        self.join_proj = weights.linear("join_proj", [hidden], width, bias=brings("join_proj", "bias"))
        self.blocks = {head.layer: Block(head.layer, weights, mesh)}
        self.final_norm = weights.norm("final_norm", hidden) if head.kind == "nextn" else None
        self.head_norm = weights.norm("final_norm", hidden) if third else None
        shares = [mesh.head.share(self.spec.vocab_size)]
        self.head = weights.linear("head", shares, hidden) if third or brings("head") else target.head
        self.token_ids = _token_ids(files, self.spec.vocab_size, target.spec.vocab_size)

    def features(self, tapped: Tensor, ops: Ops) -> Tensor:
        """[rows, hidden], from what it reads of the target."""
        return self.join_proj.product(tapped, ops) if self.kind == "eagle3" else tapped

    def enter(self, x: Tensor, run: Pass) -> tuple[Tensor, Tensor | None]:
        assert run.features is not None
        halves = [x, run.features]
        if self.norms:
            halves = [norm(half, None, run)[0] for norm, half in zip(self.norms, halves, strict=True)]
        joined = torch.cat(halves, 1)
        return (joined, run.features) if self.kind == "eagle3" else (self.join_proj(joined, run), None)

    def logits(self, hidden: Tensor, ops: Ops, record: Any = None) -> Tensor:
        if norm := self.head_norm:
            hidden = ops.rmsnorm(x=hidden, weight=norm.weight, eps=norm.eps)
        return super().logits(hidden, ops, record)


def _token_ids(files: TensorFiles, count: int, vocabulary: int) -> Tensor:
    """The target's token for each of its logits. `d2t` holds the differences."""
    ids = torch.arange(count, device=files.device)
    files.skip(["t2d"])
    if "d2t" in files or count != vocabulary:
        ids += files.raw("d2t", [count], ("I64", "I32"))
    if not 0 <= ids.min() <= ids.max() < vocabulary or len(ids.unique()) < count:
        raise BadCheckpoint(f"the draft's tensor d2t must lead to distinct tokens within a vocabulary of {vocabulary}")
    return ids


class DraftRunner(Runner):
    """A step's `sources` index its bank: the features of the target's last step, and then of each draft step since."""

    model: DraftModel

    def __init__(
        self, model: DraftModel, mixers: Mapping[int, PartSpec], backends: tuple[Backend, Backend], sizes: pools.Sizes
    ) -> None:
        super().__init__(model, mixers, backends, sizes)
        self.bank = torch.empty(0)

    def restart(self, tapped: Tensor) -> None:
        """A graph's results do not last, so they are copied."""
        if len(tapped):
            tapped = self.model.features(tapped.contiguous(), self.prefill_backend.ops)
        self.bank = tapped[:, : self.model.spec.hidden_size].clone()

    def append(self, first: int, features: Tensor) -> None:
        self.bank = torch.cat([self.bank[:first], features])

    def prepare(self, step: Step, buffers: StepBuffers) -> Pass:
        assert step.sources is not None
        features = buffers.inputs.scratch("features", (step.rows, self.bank.shape[1]), self.bank.dtype)
        if len(self.bank):
            torch.index_select(self.bank, 0, Buffers(self.device).upload("sources", step.sources), out=features)
        else:  # an idle lane's padding
            features.zero_()
        return replace(super().prepare(step, buffers), features=features)

    def likeliest(self, logits: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The target's ids and their log-probabilities, each [rows, count]."""
        logprobs, columns = logits.log_softmax(-1).topk(min(count, logits.shape[1]))
        return self.model.token_ids[columns].cpu().numpy(), np.nan_to_num(logprobs.cpu().numpy(), nan=-np.inf)
