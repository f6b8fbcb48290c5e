"""The tensors of a mixture of experts, named within its block. Put them `under("mlp", ...)`."""

from math import sqrt

from trueup.tiny.parts import Config, Fill, Tensors, linear


def expert_count(config: Config) -> int:
    return next(config[key] for key in ("num_experts", "n_routed_experts", "num_local_experts") if key in config)


def router(config: Config, name: str = "gate", bias: bool = False, choice_bias: str | None = None) -> Tensors:
    """The choice bias is as large as the gaps between scores, and so far below zero that most merits are negative."""
    count = expert_count(config)
    choice = {f"{name}.{choice_bias}": Fill((count,), 0.15, mean=-0.75)} if choice_bias else {}
    return linear(name, count, config["hidden_size"], bias) | choice


def expert(
    config: Config, name: str, width: int, projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> Tensors:
    """One MLP, such as a shared expert."""
    *ups, down = projections
    tensors = linear(f"{name}.{down}", config["hidden_size"], width)
    for up in ups:
        tensors |= linear(f"{name}.{up}", width, config["hidden_size"])
    return tensors


def separate_experts(
    config: Config, width: int, projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> Tensors:
    each = (expert(config, f"experts.{index}", width, projections) for index in range(expert_count(config)))
    return {name: fill for tensors in each for name, fill in tensors.items()}


def fused_experts(config: Config, width: int, bias: bool = False, gain: float = 1.0) -> Tensors:
    """`gain` is of the first projection, to reach a clamp."""
    count, hidden = expert_count(config), config["hidden_size"]
    tensors = {
        "gate_up_proj": Fill((count, hidden, 2 * width), gain / sqrt(hidden)),
        "down_proj": Fill((count, width, hidden), 1 / (gain**2 * sqrt(width))),
    }
    if bias:
        tensors |= {"gate_up_proj_bias": Fill((count, 2 * width), 0.3), "down_proj_bias": Fill((count, hidden), 0.3)}
    return {f"experts.{name}": fill for name, fill in tensors.items()}
