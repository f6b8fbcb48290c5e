"""Output tokens per second of whole generations, prefill included.

python engine/benchmarks/generation.py cpu    SmolLM2-135M in float32, against transformers' generate
python engine/benchmarks/generation.py gpu    Qwen3-0.6B's shape with random bf16 weights
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from trueup_engine import Engine, SamplingParams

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


def cpu(repeats: int, clock: Callable[[], float]) -> None:
    from transformers import AutoModelForCausalLM

    peer = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)

    def run_peer(prompts: Tokens, count: int) -> Tokens:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        done = peer.generate(ids, attention_mask=ids != 0, max_new_tokens=count, do_sample=False, eos_token_id=None)
        return done[:, width:].tolist()

    rng = random.Random(0)
    workloads = {"1 request": [32], "12 requests": [rng.randint(8, 256) for _ in range(12)]}
    with Engine(SMOL, device="cpu", dtype="float32") as engine:
        for name, lengths in workloads.items():
            prompts, count = random_prompts(rng, lengths), 64
            ours, theirs = [], []
            for _ in range(repeats):
                seconds, tokens = timed(partial(run_engine, engine, prompts, [count] * len(prompts)), clock)
                peer_seconds, peer_tokens = timed(partial(run_peer, prompts, count), clock)
                if tokens != peer_tokens:
                    raise SystemExit(f"{name}: the greedy tokens differ from transformers'")
                ours.append(count * len(prompts) / seconds)
                theirs.append(count * len(prompts) / peer_seconds)
            print(f"{name}: {max(ours):.1f} tok/s, transformers {max(theirs):.1f}, {max(ours) / max(theirs):.2f}x")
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


def gpu(repeats: int, kv_dtype: str | None) -> None:
    rng = random.Random(0)
    prompts = random_prompts(rng, [rng.randint(100, 1024) for _ in range(256)])
    workloads = {
        "single": (random_prompts(rng, [128]), [256], 0.0),
        "batch": (prompts, [rng.randint(100, 1024) for _ in prompts], 0.6),
    }
    with tempfile.TemporaryDirectory() as folder:
        write_qwen3_shape(Path(folder))
        with Engine(folder, device="cuda", dtype="bf16", kv_dtype=kv_dtype) as engine:
            for name, (prompts, outputs, temperature) in workloads.items():
                work = partial(run_engine, engine, prompts, outputs, temperature)
                rates = [sum(outputs) / timed(work)[0] for _ in range(repeats)]
                print(f"{name}: {max(rates):.0f} tok/s; {rates[0]:.0f} at first, with compilation and capture")
    print(f"best of {repeats}, {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kv-dtype", help="for gpu")
    parser.add_argument("--cpu-time", action="store_true", help="for cpu: on a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        cpu(arguments.repeats, time.process_time if arguments.cpu_time else time.perf_counter)
    else:
        gpu(arguments.repeats, arguments.kv_dtype)
