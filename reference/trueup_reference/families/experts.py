"""The keys by which configs describe a mixture of experts."""

from dataclasses import replace
from typing import Any

from trueup_reference.config import Config
from trueup_reference.families.decoder import ACTIVATION_NAMES, mlp
from trueup_reference.parts.core import GatedMLP
from trueup_reference.parts.experts import Experts, Router

MOST_EXPERTS = 4096


def spelling(config: Config, *keys: str) -> str:
    """Whichever of these names for one setting the config uses. Give none of them a default in `Family.defaults`."""
    first, *others = [key for key in keys if config.get(key) is not None] or keys[:1]
    for key in others:
        config.require(key, config.get(key) == config.get(first), f"the same value as {first}")
    return first


def expert_count(config: Config) -> int:
    key = spelling(config, "num_experts", "n_routed_experts", "num_local_experts")
    config.require(key, config.count(key) <= MOST_EXPERTS, f"at most {MOST_EXPERTS}")
    return config.count(key)


def router(config: Config, name: str = "mlp.gate", renormalise: bool = False, **others: Any) -> Router:
    """`renormalise` stands if the config does not say. `others` are fields of `Router`."""
    count, key = (
        expert_count(config),
        spelling(config, "num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
    )
    config.require(key, config.count(key) <= count, f"at most the {count} experts")
    renormalise = config.flag(spelling(config, "norm_topk_prob", "moe_renormalize"), renormalise)
    return Router(name, config.count("hidden_size"), count, config.count(key), renormalise=renormalise, **others)


def grouped_router(
    config: Config,
    name: str = "mlp.gate",
    scoring: str = "sigmoid",
    method: str = "noaux_tc",
    renormalise: bool = True,
    scale: float = 1.0,
    groups: tuple[int, int] = (1, 1),  # how many there are, and how many are kept
    choice_bias: str = "e_score_correction_bias",
) -> Router:
    """DeepSeek's router, as others have taken it up. The arguments after `name` stand if the config does not say."""
    key = spelling(config, "scoring_func", "score_function", "moe_router_activation_func")
    scoring = config.choice(key, {"softmax": "softmax", "sigmoid": "sigmoid"}, scoring)
    group_top = config.choice("topk_method", {"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2}, method)
    scale = config.number("routed_scaling_factor", scale)
    plain = router(config, name, renormalise, scoring=scoring, scale=scale)
    plain = replace(plain, choice_bias=choice_bias if group_top == 2 else None)
    if not group_top or not config.flag("use_grouped_topk", True):
        return plain
    key = spelling(config, "n_group", "num_expert_group")
    count, kept = config.count(key, groups[0]), config.count("topk_group", groups[1])
    size, rest = divmod(plain.experts, count)
    config.require(key, not rest and size >= group_top, f"equal groups of at least {group_top} experts")
    config.require(
        "topk_group", kept <= count and kept * size >= plain.top_k, f"groups that hold {plain.top_k} experts"
    )
    return replace(plain, groups=count, top_groups=kept, group_top=group_top)


def experts(config: Config, name: str = "mlp.experts", width: str = "moe_intermediate_size", **others: Any) -> Experts:
    """`width` is a key. `others` are fields of `Experts`."""
    if "activation" not in others:
        others["activation"] = config.choice("hidden_act", ACTIVATION_NAMES)
    return Experts(name, expert_count(config), config.count("hidden_size"), config.count(width), **others)


def shared_mlp(config: Config, width: int, module: str = "mlp.shared_experts") -> GatedMLP | None:
    return mlp(config, module=module, width=width, prefix="shared_") if width else None


def qwen_is_sparse(config: Config, layer: int) -> bool:
    dense = config.get("mlp_only_layers", [])
    config.require(
        "mlp_only_layers", isinstance(dense, list) and all(type(n) is int for n in dense), "a list of layers"
    )
    return layer not in dense and (layer + 1) % config.count("decoder_sparse_step", 1) == 0
