"""What each suite does to an engine. The same prompts recur, so that stale keys and graphs are used if they can be."""

from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

import torch
from safetensors.torch import load_file

from trueup.changes.scene import Scene
from trueup.tiny.adapters import PROJECTIONS, write_adapter
from trueup.violations import Violation
from trueup_engine import BadCheckpoint, EngineError

_LONG, _SHORT = 23, 11  # tokens. One is chunked, each has a lane, and a hit can end at a recurrent snapshot


def adapters(scene: Scene, _: Path) -> None:
    base, seed = scene.weights, scene.seed
    ranks: dict[str, Any] = {
        "rank_pattern": {"k_proj": 20, "down_proj": 1},
        "alpha_pattern": {"o_proj": 3, r"1\.\w+\.v_proj": 9},
    }
    full = write_adapter(base, base / "full", seed)
    uneven = write_adapter(base, base / "uneven", seed + 1, r=4, lora_alpha=6, use_rslora=True, **ranks)
    partial = write_adapter(base, base / "partial", seed + 2, rf"(?!.*\.(0\..*|q_proj$|up_proj$)){PROJECTIONS}")

    scene.ask("a request without an adapter, during which one is loaded", _LONG, outputs=6)
    scene.run(2)
    scene.load("first", full)
    scene.ask("a request under an adapter, whose prompt was cached without one", _LONG, "first", outputs=8)
    scene.run(2)
    scene.load("second", uneven)
    scene.run()
    for words, order in (("a mixed batch", ("second", None, "first")), ("another mix", (None, "first", "second"))):
        for length, adapter in zip((_LONG, _SHORT, _SHORT), order, strict=True):
            scene.ask(f"a request under {f'the {adapter}' if adapter else 'no'} adapter in {words}", length, adapter)
        ended = scene.run()
    if not any(each.cached_tokens for each in ended if len(each.prompt_token_ids) == _SHORT):
        raise Violation("a prompt that was served under an adapter is not found in the cache under the same adapter")
    scene.engine.unload_adapter("first")
    scene.load("first", partial)
    scene.ask("a request under an adapter that has taken another's name and slot", _LONG, "first")
    scene.run()


def updates(scene: Scene, other_weights: Path) -> None:
    engine, first, second = scene.engine, scene.weights, other_weights
    scene.ask("a running request", _LONG, outputs=10)
    scene.run(2)
    with scene.changing(first, "after a refused update"):
        _offer_damaged(scene, load_file(second / "model.safetensors"))
    scene.run(5)
    with scene.changing(second, "after an update from a folder"):
        engine.update_weights(second)
    scene.run()
    scene.ask("a request after an update from a folder", _SHORT)
    scene.run()
    with scene.changing(first, ""):
        engine.update_weights(load_file(first / "model.safetensors", str(engine.device)))
    scene.ask("a request whose prompt was cached before an update from tensors", _LONG)
    scene.run()


def _offer_damaged(scene: Scene, tensors: dict[str, torch.Tensor]) -> None:
    """The damage is in the last layer, and in the last rank's share."""
    layer = len(scene.engine.spec.layers) - 1
    name = max(name for name, each in tensors.items() if f".{layer}." in name and each.dtype == torch.float32)
    tensors[name] = tensors[name].clone()
    tensors[name].view(-1)[-1] = torch.nan
    try:
        scene.engine.update_weights(tensors)
    except BadCheckpoint as error:
        if name not in str(error):
            raise Violation(f"an update with NaN in {name} is refused without that name: {error}") from None
    else:
        raise Violation(f"an update with NaN in {name} is accepted")


def release(scene: Scene, other_weights: Path) -> None:
    engine = scene.engine
    ways: dict[Literal["keep", "offload", "discard"], str] = {
        "keep": "after the pools were released",
        "offload": "after the weights were offloaded",
        "discard": "after the weights were discarded and updated",
    }
    scene.ask("a running request", _LONG, outputs=10)
    for turn, (way, words) in enumerate(ways.items(), 1):
        scene.run(3 * turn - 1)
        with scene.changing(weights := other_weights if way == "discard" else scene.weights, words):
            engine.release_memory(way)
            try:
                engine.step()
            except EngineError:
                pass
            else:
                raise Violation("the engine runs a step while its memory is released")
            if way == "discard":
                engine.update_weights(weights)
            engine.restore_memory()
    scene.run()


HISTORIES = MappingProxyType({"adapters": adapters, "updates": updates, "release": release})
