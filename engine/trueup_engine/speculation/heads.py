"""What a draft model computes: one decoder layer, whose row i joins the target's features at i and token i + 1."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from trueup_engine.errors import BadCheckpoint, BadOption
from trueup_engine.families.config import Config
from trueup_engine.families.decoder import LAYER, WEIGHT_NAMES
from trueup_engine.families.dense import FAMILIES
from trueup_engine.spec import ModelSpec

NEXTN_FAMILIES = ("deepseek_v3", "deepseek_v32", "glm4_moe")
_NEXTN_NAMES = MappingProxyType(
    {"token_norm": "enorm", "feature_norm": "hnorm", "join_proj": "eh_proj", "final_norm": "shared_head.norm"}
)
_EAGLE_NAMES = MappingProxyType(
    {
        "embedding": "embed_tokens",
        "token_norm": "midlayer.input_layernorm",
        "feature_norm": "midlayer.hidden_norm",
        "join_proj": "fc",
        "final_norm": "norm",
    }
)
_LEAST_LAYERS = 7  # for EAGLE-3's usual three to differ


@dataclass(frozen=True)
class HeadSpec:
    kind: Literal["nextn", "eagle", "eagle3"]
    model: ModelSpec  # the target's layers and then its own, with its own names and the vocabulary of its logits
    taps: tuple[int, ...] = ()  # the layers whose outputs it reads; without any, it reads the last hidden state

    @property
    def layer(self) -> int:
        return len(self.model.layers) - 1


@dataclass(frozen=True)
class HeadSource:
    """It travels to each rank. With neither field, it is the target's own NextN layer."""

    folder: Path | None = None
    config: Mapping[str, Any] | None = None

    def read(self, target: ModelSpec) -> HeadSpec:
        try:
            return _nextn(target) if self.config is None else _eagle(Config(self.config), target)
        except BadCheckpoint as error:
            raise BadCheckpoint(f"in the draft checkpoint, {error}") from None


def _nextn(target: ModelSpec) -> HeadSpec:
    if target.family not in NEXTN_FAMILIES:
        raise BadOption(f"speculate=nextn is implemented for {', '.join(NEXTN_FAMILIES)}, not for {target.family}")
    if not target.unused:
        raise BadOption("speculate=nextn needs a draft layer, but config.json has num_nextn_predict_layers = 0")
    names = {**target.weight_names, **{op: (LAYER + name,) for op, name in _NEXTN_NAMES.items()}}
    return HeadSpec("nextn", replace(target, layers=(*target.layers, target.layers[-1]), weight_names=names))


def _eagle(config: Config, target: ModelSpec) -> HeadSpec:
    """Its config is that of a Llama or Qwen2 with one layer."""
    if (family := config.get("model_type", str)) not in ("llama", "qwen2"):
        raise config.invalid("model_type", "an EAGLE draft is a llama or a qwen2")
    if config.positive("num_hidden_layers") != 1:
        raise config.invalid("num_hidden_layers", "an EAGLE draft has one layer")
    own = FAMILIES[family].read(config)
    for key in ("hidden_size", "vocab_size"):
        if getattr(own, key) != getattr(target, key):
            raise config.invalid(key, f"the target model has {getattr(target, key)}")
    if config.positive("target_hidden_size", int, own.hidden_size) != own.hidden_size:
        raise config.invalid("target_hidden_size", f"the target model has {own.hidden_size}")
    for key in ("bias", "qkv_bias"):  # the tensors say the same, and are checked
        config.get(key, bool, None)
    for leftover in ("sliding_window", "max_window_layers"):
        config.get(leftover, int, None)
    third = "draft_vocab_size" in config or any(
        "eagle3" in str(a).lower() for a in config.get("architectures", list, [])
    )
    taps = _taps(config.section("eagle_config"), len(target.layers)) if third else ()
    vocabulary = config.positive("draft_vocab_size", int, own.vocab_size, most=own.vocab_size)
    config.refuse_unread_maths()
    if (mixer := own.layers[0].mixer) and mixer.state and mixer.state.retention.span:
        raise config.invalid("use_sliding_window", "a draft with a window is not implemented")
    prefix = "midlayer." if third else "layers.0."
    names = {op: tuple(name.replace(LAYER, prefix) for name in each) for op, each in WEIGHT_NAMES.items()}
    names |= {op: (name,) for op, name in _EAGLE_NAMES.items()}
    model = replace(own, layers=(*target.layers, *own.layers), weight_names=names, vocab_size=vocabulary)
    return HeadSpec("eagle3" if third else "eagle", model, taps)


def _taps(section: Config, depth: int) -> tuple[int, ...]:
    key = "eagle_aux_hidden_state_layer_ids"
    for usual in ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"):
        if not section.get(usual, bool, True):
            raise section.invalid(usual, "only the usual EAGLE-3 is implemented")
    taps = section.get(key, list, [1, depth // 2 - 1, depth - 4] if depth >= _LEAST_LAYERS else [])
    if not taps or any(type(layer) is not int or not 0 <= layer < depth for layer in taps):
        raise section.invalid(key, f"it must list some of the target's {depth} layers")
    section.refuse_unread_maths()
    return tuple(taps)
