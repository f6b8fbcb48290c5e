"""The keys by which configs describe a mixture of experts, and the names of its tensors."""

from dataclasses import replace
from types import MappingProxyType
from typing import Any

from trueup_engine.families.config import Config
from trueup_engine.families.decoder import LAYER, read_activation, read_depth
from trueup_engine.parts.experts import ExpertMlp, Routing
from trueup_engine.parts.mlp import GatedMlp

MOST_EXPERTS = 4096
_GROUP_TOPS = MappingProxyType({"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2})


def expert_names(
    block: str = LAYER + "mlp",
    router: str = "gate",
    projections: tuple[str, ...] | None = ("gate_proj", "up_proj", "down_proj"),  # None if the experts are fused
    choice_bias: str = "e_score_correction_bias",
    shared: str = "shared_experts",
) -> dict[str, tuple[str, ...]]:
    """To be joined to a family's other weight names."""
    prefix = f"{block}.experts.{{expert}}." if projections else f"{block}.experts."
    *ups, down = (prefix + name for name in projections or ("gate_up_proj", "down_proj"))
    return {
        "router": (f"{block}.{router}",),
        "choice_bias": (f"{block}.{router}.{choice_bias}",),
        "experts_up": tuple(ups),
        "experts_down": (down,),
        "shared_gate_up_proj": (f"{block}.{shared}.gate_proj", f"{block}.{shared}.up_proj"),
        "shared_down_proj": (f"{block}.{shared}.down_proj",),
        "shared_gate": (f"{block}.shared_expert_gate",),
    }


def read_routing(config: Config, renormalise: bool = False, **others: Any) -> Routing:
    """`renormalise` stands if the config does not say. `others` are fields of `Routing`."""
    experts = config.positive(
        config.spelling("num_experts", "n_routed_experts", "num_local_experts"), most=MOST_EXPERTS
    )
    key = config.spelling("num_experts_per_tok", "num_experts_per_token", "experts_per_token")
    renormalise = config.get(config.spelling("norm_topk_prob", "moe_renormalize"), bool, renormalise)
    return Routing(experts, config.positive(key, most=experts), renormalise=renormalise, **others)


def read_grouped_routing(
    config: Config,
    scoring: str = "sigmoid",
    method: str = "noaux_tc",
    renormalise: bool = True,
    scale: float = 1.0,
    groups: tuple[int, int] = (1, 1),  # how many there are, and how many are kept
) -> Routing:
    """DeepSeek's router, as others have taken it up. The arguments stand if the config does not say."""
    key = config.spelling("scoring_func", "score_function", "moe_router_activation_func")
    if (scoring := config.get(key, str, scoring)) not in ("softmax", "sigmoid"):
        raise config.invalid(key, "the scores implemented are softmax and sigmoid")
    if (group_top := _GROUP_TOPS.get(config.get("topk_method", str, method))) is None:
        raise config.invalid("topk_method", f"the methods implemented are {', '.join(_GROUP_TOPS)}")
    scale = float(config.positive("routed_scaling_factor", float, scale))
    routing = read_routing(config, renormalise, scoring=scoring, scale=scale, choice_bias=group_top == 2)
    key = config.spelling("n_group", "num_expert_group")
    count, kept = config.positive(key, int, groups[0]), config.positive("topk_group", int, groups[1])
    if not config.get("use_grouped_topk", bool, True) or not group_top:
        return routing
    size, rest = divmod(routing.experts, count)
    if rest or size < group_top:
        raise config.invalid(
            key, f"it must split the {routing.experts} experts into equal groups of {group_top} or more"
        )
    if kept > count or kept * size < routing.top_k:
        raise config.invalid("topk_group", f"it must be at most {count}, and leave {routing.top_k} experts to choose")
    return replace(routing, groups=count, top_groups=kept, group_top=group_top)


def read_expert(config: Config, width: str = "moe_intermediate_size", **others: Any) -> ExpertMlp:
    """`width` is a key. `others` are fields of `ExpertMlp`."""
    if "activation" not in others:
        others["activation"] = read_activation(config)
    return ExpertMlp(config.positive(width), **others)


def shared_mlp(config: Config, width: int) -> GatedMlp | None:
    return GatedMlp(width, read_activation(config), prefix="shared_") if width else None


def read_qwen_sparse(config: Config) -> list[bool]:
    """Whether each layer has experts."""
    dense, step = config.get("mlp_only_layers", list, []), config.positive("decoder_sparse_step", int, 1)
    if any(type(layer) is not int for layer in dense):
        raise config.invalid("mlp_only_layers", "it must list layers by their number")
    return [layer not in dense and (layer + 1) % step == 0 for layer in range(read_depth(config))]
