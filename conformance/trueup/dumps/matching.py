"""Which of a dump's tensors is the input or the result of which call of the reference."""

from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from trueup.budgets.foreign import LEAST_CHANNELS
from trueup.dumps.passes import CHOICE, INPUT, LAYER, LOGITS, Dump
from trueup_reference import Call, Model
from trueup_reference.parts.core import Residual

Key = tuple[int | None, str]  # a layer, and a name within it

_FUSED = MappingProxyType(
    {
        "qkv_proj": ("q_proj", "k_proj", "v_proj"),
        "gate_up_proj": ("gate_proj", "up_proj"),
        "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    }
)
_MLP_BLOCKS = ("mlp", "feed_forward", "block_sparse_moe")
_MODULE_KINDS = ("embedding", "linear", "rmsnorm", "layer_norm", "gated_norm")


@dataclass(frozen=True)
class Match:
    name: str  # in the dump
    tensor: Tensor  # [rows, values], for the last tokens
    factor: float = 1.0

    def values(self, columns: slice | None = None) -> np.ndarray:
        return self.tensor[:, columns or slice(None)].detach().to(torch.float64).numpy() * self.factor


class Matcher:
    """Only a layer's index and the names within it count, as engines wrap a model in different modules."""

    def __init__(self, model: Model, dump: Dump) -> None:
        self._decoder, self._shapes = model.decoder, model.decoder.shapes()
        self._matches = {
            _key(name): Match(name, each)
            for name, each in dump.tensors.items()
            if "vis" not in name and (each.shape[1] >= LEAST_CHANNELS or name.endswith(CHOICE))
        }
        layers = enumerate(self._decoder.layers)
        residuals = [(layer, each) for layer, parts in layers for each in parts if isinstance(each, Residual)]
        norms = [*((layer, each.norm.name) for layer, each in residuals[1:]), _key(self._decoder.norm.name)]
        self._sums: dict[Key, list[Key]] = {}  # the names under which each addition's result may be
        for (layer, part), (next_layer, norm) in zip(residuals, norms, strict=True):
            self._sums[layer, part.name] = [(next_layer, norm + INPUT)]
            if next_layer != layer:
                self._sums[layer, part.name].insert(0, (layer, ""))

    def input(self, call: Call) -> Match | None:
        """Its `x`. A norm's is the result of the addition before it."""
        if call.kind == "linear" and call.columns is None:
            return self._first([(call.layer, call.name + INPUT)])
        return self._first([(call.layer, each) for each in _MLP_BLOCKS]) if call.name == "mlp_residual" else None

    def result(self, call: Call) -> Match | None:
        if call.columns is not None:
            logits = self._first([(None, LOGITS)])
            return self._first([_key(call.name)]) or (
                logits and Match(logits.name, logits.tensor, 1 / self._decoder.logit_scale)
            )
        if call.kind == "add":
            return self._first(self._sums.get((call.layer, call.name), []))
        if call.kind == "attention":
            return self._first([(call.layer, "self_attn.attn")])
        if call.kind not in _MODULE_KINDS:
            return None
        return self._first([_key(call.name) if call.layer is None else (call.layer, call.name)]) or self._part_of_fused(
            call
        )

    def choice(self, call: Call) -> Match | None:
        own = (each for (layer, name), each in self._matches.items() if layer == call.layer and name.endswith(CHOICE))
        return next((each for each in own if ("indexer" in each.name) == (call.kind == "index_topk")), None)

    def _first(self, keys: list[Key]) -> Match | None:
        return next((self._matches[key] for key in keys if key in self._matches), None)

    def _part_of_fused(self, call: Call) -> Match | None:
        owner, _, leaf = call.name.rpartition(".")
        for fused, parts in _FUSED.items():
            if leaf in parts and (match := self._first([(call.layer, f"{owner}.{fused}")])):
                prefix = self._decoder.layer_prefix.format(call.layer) + owner
                widths = [self._shapes.get(f"{prefix}.{part}.weight", (0,))[0] for part in parts]
                if sum(widths) == match.tensor.shape[1]:
                    return Match(f"{leaf} in {match.name}", match.tensor.split(widths, 1)[parts.index(leaf)])
                return match
        return None


def _key(name: str) -> Key:
    if found := LAYER.search(name):
        return int(found[1]), name[found.end() :]
    return None, name.rpartition(".")[2]
