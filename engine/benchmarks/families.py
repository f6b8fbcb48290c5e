"""Decode with a model of any family, beside transformers under each of its settings.

The model is a shape with random bf16 weights. Each contender has a process and a copy of its own, so that they compile
side by side; they are timed one at a time. docs/reference/experts.md gives the method.
"""

import json
import multiprocessing
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from multiprocessing.managers import SyncManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from _common import command_line, positive
from generation import MOST_ERROR, Tokens, random_prompts, timed, timed_engine

from trueup.leftovers import end_with_parent, scratch_folder
from trueup_engine import Engine

SHAPES = {
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
    }
}
OURS = "trueup"
# transformers' implementation of experts. "+static" adds a static cache, and so torch.compile with CUDA graphs.
PEERS = ("eager", "grouped_mm", "batched_mm", "eager+static", "grouped_mm+static", "batched_mm+static")
PROMPT = 32


class Trial(NamedTuple):
    config: dict[str, Any]
    device: str
    prompts: Tokens
    outputs: int
    repeats: int
    turn: Any  # a lock


def random_model(trial: Trial, experts: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(trial.device):
        config = AutoConfig.for_model(**trial.config)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation=experts).eval()


def best_rate(trial: Trial, run: Callable[[], tuple[float, Tokens]]) -> float:
    run()  # compiles
    with trial.turn:
        runs = [run() for _ in range(trial.repeats)]
    return max(sum(map(len, tokens)) / seconds for seconds, tokens in runs)


def theirs(trial: Trial, setting: str) -> float:
    experts, _, cache = setting.partition("+")
    model, ids = random_model(trial, experts), torch.tensor(trial.prompts, device=trial.device)
    options = {"max_new_tokens": trial.outputs, "do_sample": False, "eos_token_id": None}
    generate = partial(model.generate, ids, **options, cache_implementation=cache or None)
    return best_rate(trial, partial(timed, lambda: generate()[:, PROMPT:].tolist()))


def ours(trial: Trial) -> float:
    model, requests = random_model(trial, "eager"), len(trial.prompts)
    with torch.no_grad():
        right = model(torch.tensor(trial.prompts[:1], device=trial.device)).logits[0].float().cpu()
    with scratch_folder() as folder:
        model.save_pretrained(folder)
        del model
        torch.cuda.empty_cache()
        with Engine(folder, trial.device, "bf16", pool_tokens=requests * (PROMPT + trial.outputs + 64)) as engine:
            [logits] = engine.logits(trial.prompts[:1])
            # The median, because rounding sends a few tokens to other experts.
            if not (error := ((logits - right).norm(dim=1) / right.norm(dim=1)).median()) < MOST_ERROR:
                raise ArithmeticError(f"the logits differ from transformers' by {error:.0%}")
            return best_rate(trial, partial(timed_engine, engine, (trial.prompts, [trial.outputs] * requests, 0.0)))


@contextmanager
def children_killed_if_interrupted() -> Iterator[None]:
    """A pool would wait for them to finish."""
    try:
        yield
    except KeyboardInterrupt:
        for child in multiprocessing.active_children():
            child.kill()
        raise


def compare(trial: Trial, peers: list[str]) -> dict[str, float]:
    rates = {}
    pool = ProcessPoolExecutor(1 + len(peers), multiprocessing.get_context("spawn"), initializer=end_with_parent)
    with pool, children_killed_if_interrupted():
        names = {pool.submit(ours, trial): OURS} | {pool.submit(theirs, trial, peer): peer for peer in peers}
        for done in as_completed(names):
            if error := done.exception():
                print(f"{names[done]} failed: {type(error).__name__}: {str(error)[:300]}", flush=True)
            else:
                rates[names[done]] = done.result()
                print(f"{names[done]}: {done.result():.1f} tok/s (best of {trial.repeats})", flush=True)
    return rates


def main() -> None:
    parser = command_line("families", __doc__)
    parser.add_argument("shape", help=f"a config.json, or one of: {', '.join(SHAPES)}")
    parser.add_argument("--layers", type=positive, help="in place of num_hidden_layers")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["eager", "grouped_mm", "batched_mm+static"])
    parser.add_argument("--requests", type=positive, default=1)
    parser.add_argument(
        "--outputs", type=positive, default=256, help=f"tokens for each request, after {PROMPT} of prompt"
    )
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    given = parser.parse_args()
    if not find_spec("transformers") or (given.device == "cuda" and not torch.cuda.is_available()):
        parser.error("this benchmark needs transformers, and a CUDA device or --device cpu")
    try:
        config = SHAPES.get(given.shape.lower()) or json.loads(Path(given.shape).read_bytes())
        config = config | {"num_hidden_layers": given.layers} if given.layers else config
        prompts = random_prompts(random.Random(0), [PROMPT] * given.requests)
        prompts = [[token % config["vocab_size"] for token in prompt] for prompt in prompts]
    except (OSError, ValueError, TypeError, KeyError) as error:
        parser.error(f"{given.shape} is neither a known shape nor a model's config.json: {error!r}")
    manager = SyncManager()
    manager.start(end_with_parent)
    with manager:
        rates = compare(Trial(config, given.device, prompts, given.outputs, given.repeats, manager.Lock()), given.peers)
    if OURS not in rates:
        raise SystemExit(1)
    if best := max(rates.keys() - {OURS}, key=rates.__getitem__, default=None):
        print(f"{rates[OURS] / rates[best]:.2f}x transformers at its best setting, {best}")


if __name__ == "__main__":
    main()
