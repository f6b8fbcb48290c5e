"""Draft models for a tiny checkpoint. Their weights are random, so they guess badly, and every tensor is loud."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from trueup.draws import Draws
from trueup.errors import CannotRun
from trueup.tiny import FAMILIES, draw_tensor
from trueup.tiny.families import tiny_config, tiny_rope
from trueup.tiny.parts import SHARP, Fill, Tensors, attention, linear, mlp, norm, under

EAGLES = ("eagle", "eagle3")


def add_nextn(family: str, folder: Path, seed: int = 0) -> Path:
    """Adds the layer after the last to a checkpoint of `write_tiny`. Its other tensors stay as they are."""
    config, file = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    hidden, depth = config["hidden_size"], config["num_hidden_layers"]
    prefix = f"model.layers.{depth}"
    deeper = FAMILIES[family].tensors(config | {"num_hidden_layers": depth + 1})
    own = norm("enorm", hidden) | norm("hnorm", hidden) | norm("shared_head.norm", hidden)
    fills = {name: fill for name, fill in deeper.items() if name.startswith(f"{prefix}.")}
    _save(file, fills | under(prefix, own | linear("eh_proj", hidden, 2 * hidden)), seed, load_file(file))
    return folder


def write_eagle(kind: str, target: Path, folder: Path, seed: int = 0) -> Path:
    """An EAGLE or EAGLE-3 checkpoint for the model in `target`, under the authors' names."""
    if kind not in EAGLES:
        raise CannotRun(f"unknown tiny draft {kind!r}; choose from {', '.join(EAGLES)}")
    given = json.loads((target / "config.json").read_text())
    given = given.get("text_config", given)
    hidden, vocabulary, depth = given["hidden_size"], given["vocab_size"], given.get("num_hidden_layers", 2)
    sizes = {
        "hidden_size": hidden,
        "vocab_size": vocabulary,
        "num_hidden_layers": 1,
        "head_dim": max(64, given.get("head_dim", 0)),
    }
    config = dict(tiny_config("llama", "LlamaForCausalLM", **sizes, rope_parameters=tiny_rope("default")))
    layer = attention(config, False, False) | mlp(config) | norm("post_attention_layernorm", hidden)
    extra = {}
    if kind == "eagle":
        fills = under("layers.0", layer) | linear("fc", hidden, 2 * hidden, bias=True, gain=SHARP)
        fills |= {"embed_tokens.weight": Fill((vocabulary, hidden), 1.0)}
    else:
        chosen = np.sort(Draws(seed, "d2t").permutations(vocabulary)[: vocabulary * 3 // 4 + 1]).astype(np.int64)
        extra = {"d2t": chosen - np.arange(len(chosen)), "t2d": np.isin(np.arange(vocabulary), chosen)}
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(chosen)}
        if depth < 7:  # too few for the usual three
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, depth - 1, depth - 1]}
        wide = attention({**config, "hidden_size": 2 * hidden}, False, False)
        layer |= {name: fill for name, fill in wide.items() if "o_proj" not in name}
        fills = under("midlayer", layer | norm("input_layernorm", hidden) | norm("hidden_norm", hidden))
        fills |= linear("fc", hidden, 3 * hidden) | norm("norm", hidden)
        fills |= linear("lm_head", len(chosen), hidden, gain=SHARP)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    _save(folder / "model.safetensors", fills, seed, extra)
    return folder


def _save(file: Path, fills: Tensors, seed: int, others: dict[str, np.ndarray]) -> None:
    drawn = {name: np.asarray(draw_tensor(seed, name, fill), np.float32) for name, fill in fills.items()}
    save_file(others | drawn, file, metadata={"format": "pt"})
