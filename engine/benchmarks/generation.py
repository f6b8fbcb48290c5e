"""Output tokens per second of whole generations, prefill included.

cpu    SmolLM2-135M in float32
gpu    Qwen3-0.6B's shape with random bf16 weights

transformers' generate is timed too, if it is installed. docs/performance.md gives the method.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from attention import ceilings
from safetensors.torch import save_file

from trueup_engine import Engine, EngineError, SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3_SHAPE = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}

MOST_ERROR = 0.25  # of the logits, relative; unrelated ones are off by 1.4. `trueup verify` is the sharp check

Tokens = list[list[int]]


def random_prompts(rng: random.Random, lengths: list[int]) -> Tokens:
    return [[rng.randrange(10, 10000) for _ in range(length)] for length in lengths]


def timed(work: Callable[[], Tokens], clock: Callable[[], float] = time.perf_counter) -> tuple[float, Tokens]:
    start = clock()
    result = work()
    return clock() - start, result


def run_engine(engine: Engine, prompts: Tokens, outputs: list[int], temperature: float = 0.0) -> Tokens:
    engine.evict()  # a repeat must not find its prompts cached
    params = [SamplingParams(max_tokens=count, temperature=temperature, ignore_eos=True) for count in outputs]
    return [completion.token_ids for completion in engine.generate(prompts, params)]


def load_peer(path: str, device: str, dtype: torch.dtype) -> Any:
    """None if transformers is not installed."""
    if not find_spec("transformers"):
        return None
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path, dtype=dtype).to(device)


def run_peer(peer: Any, prompts: Tokens, count: int) -> Tokens:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=peer.device)
    done = peer.generate(ids, attention_mask=ids != 0, max_new_tokens=count, do_sample=False, eos_token_id=None)
    return done[:, width:].tolist()


def cpu(repeats: int, clock: Callable[[], float]) -> None:
    rng = random.Random(0)
    workloads = {"1 request": [32], "12 requests": [rng.randint(8, 256) for _ in range(12)]}
    with Engine(SMOL, device="cpu", dtype="float32") as engine:
        peer = load_peer(SMOL, "cpu", torch.float32)
        for name, lengths in workloads.items():
            prompts, count = random_prompts(rng, lengths), 64
            ours, theirs = [], []
            for _ in range(repeats):
                seconds, tokens = timed(partial(run_engine, engine, prompts, [count] * len(prompts)), clock)
                ours.append(count * len(prompts) / seconds)
                if peer:
                    seconds, peer_tokens = timed(partial(run_peer, peer, prompts, count), clock)
                    if tokens != peer_tokens:
                        raise SystemExit(f"{name}: the greedy tokens differ from transformers'")
                    theirs.append(count * len(prompts) / seconds)
            beside = f"{max(theirs):.1f}, {max(ours) / max(theirs):.2f}x" if peer else "is not installed: unchecked"
            print(f"{name}: {max(ours):.1f} tok/s, transformers {beside}")
    print(f"best of {repeats}, {torch.get_num_threads()} threads, load average {os.getloadavg()[0]:.1f}")


def write_qwen3_shape(folder: Path) -> None:
    matrices = {
        "self_attn.q_proj": (2048, 1024),
        "self_attn.k_proj": (1024, 1024),
        "self_attn.v_proj": (1024, 1024),
        "self_attn.o_proj": (1024, 2048),
        "mlp.gate_proj": (3072, 1024),
        "mlp.up_proj": (3072, 1024),
        "mlp.down_proj": (1024, 3072),
    }
    norms = {
        "input_layernorm": 1024,
        "post_attention_layernorm": 1024,
        "self_attn.q_norm": 128,
        "self_attn.k_norm": 128,
    }
    draw = partial(torch.randn, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    tensors = {"embed_tokens": 0.02 * draw(151936, 1024), "norm": torch.ones(1024)}
    for layer in range(28):
        tensors |= {f"layers.{layer}.{name}": 0.02 * draw(shape) for name, shape in matrices.items()}
        tensors |= {f"layers.{layer}.{name}": torch.ones(width) for name, width in norms.items()}
    stored = {f"model.{name}.weight": tensor.bfloat16().cpu() for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(QWEN3_SHAPE))


def logit_error(engine: Engine, prompts: Tokens) -> float:
    """The worst relative error of a row, decoded alone and in a batch, against the torch backend in float32."""
    settings: dict[str, Any] = {"max_tokens": 8, "ignore_eos": True, "temperature": 0.6, "seed": 0, "logits_from": 90}
    completions = engine.generate(prompts[:1], **settings) + engine.generate(prompts, **settings)
    with Engine(engine.folder, engine.device, "fp32", backend="torch", pool_tokens=8192) as plain:
        expected = plain.logits([each.prompt_token_ids + each.token_ids[:-1] for each in completions])
    right, ours = torch.cat([logits[90:] for logits in expected]), torch.cat([each.logits for each in completions])
    return float(((ours - right).norm(dim=1) / right.norm(dim=1)).max())


def least_bytes(engine: Engine, prompts: Tokens, outputs: list[int]) -> int:
    """What decoding must read: all the weights in each step, and a request's keys and values for each of its tokens."""
    per_key = sum(2 * layer.mixer.kv_heads * layer.mixer.head_dim for layer in engine.spec.layers)
    keys = sum(sum(range(len(prompt) + 1, len(prompt) + count)) for prompt, count in zip(prompts, outputs, strict=True))
    weights = (engine.folder / "model.safetensors").stat().st_size
    return weights * max(outputs) + keys * per_key * engine.kv_dtype.itemsize


def gpu_workloads() -> dict[str, tuple[Tokens, list[int], float]]:
    """Prompts, output lengths and the temperature."""
    rng = random.Random(0)
    prompts = random_prompts(rng, [rng.randint(100, 1024) for _ in range(256)])
    return {
        "1 request": (random_prompts(rng, [128]), [256], 0.0),
        "256 requests": (prompts, [rng.randint(100, 1024) for _ in prompts], 0.6),
    }


def gpu(repeats: int, kv_dtype: str | None) -> None:
    workloads = gpu_workloads()
    with tempfile.TemporaryDirectory() as folder:
        write_qwen3_shape(Path(folder))
        room = sum(map(len, workloads["256 requests"][0])) + sum(workloads["256 requests"][1]) + 256 * 16
        with Engine(folder, device="cuda", dtype="bf16", kv_dtype=kv_dtype, pool_tokens=room) as engine:
            error = logit_error(engine, random_prompts(random.Random(1), [100, 128, 111]))
            if not error < MOST_ERROR:
                raise SystemExit(f"the logits are wrong: relative error {error:.2g}")
            bandwidth = ceilings()[0] * 1e6
            print(f"{torch.cuda.get_device_name()}: copy {bandwidth / 1e9:.0f} GB/s; logits within {error:.1%}")
            for name, (prompts, outputs, temperature) in workloads.items():
                work = partial(run_engine, engine, prompts, outputs, temperature)
                rates = [sum(outputs) / timed(work)[0] for _ in range(repeats)]
                limit = sum(outputs) * bandwidth / least_bytes(engine, prompts, outputs)
                print(
                    f"{name}: {max(rates):.0f} tok/s (best of {repeats}), {max(rates) / limit:.0%} of the limit of "
                    f"{limit:.0f}; {rates[0]:.0f} at first, with compilation and capture"
                )
        if peer := load_peer(folder, "cuda", torch.bfloat16):
            prompts, [count], _ = workloads["1 request"]
            run_peer(peer, prompts, 2)
            print(f"1 request, transformers: {count / timed(partial(run_peer, peer, prompts, count))[0]:.0f} tok/s")


def main() -> None:
    parser = argparse.ArgumentParser(
        "trueup bench generation", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kv-dtype", help="for gpu")
    parser.add_argument("--cpu-time", action="store_true", help="for cpu: on a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.device == "gpu" and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    try:
        if arguments.device == "cpu":
            cpu(arguments.repeats, time.process_time if arguments.cpu_time else time.perf_counter)
        else:
            gpu(arguments.repeats, arguments.kv_dtype)
    except EngineError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
