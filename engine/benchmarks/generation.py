"""Output tokens per second of whole generations, prefill included.

cpu    SmolLM2-135M in float32
gpu    the shape of Qwen3-0.6B or Qwen3-8B, with random bf16 weights

transformers' generate is timed too, if it is installed. docs/performance.md gives the method.
"""

import json
import os
import random
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from _common import command_line, positive, refusals, require_cuda
from attention import ceilings
from safetensors.torch import save_file

from trueup.leftovers import scratch_folder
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
SHAPES: dict[str, dict[str, Any]] = {
    "0.6b": QWEN3_SHAPE,
    "8b": QWEN3_SHAPE
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
    | {"tie_word_embeddings": False},
}

MOST_ERROR = 0.25  # of the logits, relative; unrelated ones are off by 1.4. `trueup verify` is the sharp check

Tokens = list[list[int]]
Workload = tuple[Tokens, list[int], float]  # prompts, output lengths and the temperature


def random_prompts(rng: random.Random, lengths: list[int]) -> Tokens:
    return [[rng.randrange(10, 10000) for _ in range(length)] for length in lengths]


def timed(work: Callable[[], Tokens], clock: Callable[[], float] = time.perf_counter) -> tuple[float, Tokens]:
    start = clock()
    result = work()
    return clock() - start, result


def run_engine(engine: Engine, prompts: Tokens, outputs: list[int], temperature: float = 0.0) -> Tokens:
    params = [SamplingParams(max_tokens=count, temperature=temperature, ignore_eos=True) for count in outputs]
    return [completion.token_ids for completion in engine.generate(prompts, params)]


def timed_engine(
    engine: Engine, workload: Workload, clock: Callable[[], float] = time.perf_counter
) -> tuple[float, Tokens]:
    engine.evict()  # a repeat must not find its prompts cached
    return timed(partial(run_engine, engine, *workload), clock)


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


def cpu(repeats: int, clock: Callable[[], float], deterministic: bool) -> None:
    rng = random.Random(0)
    workloads = {"1 request": [32], "12 requests": [rng.randint(8, 256) for _ in range(12)]}
    with Engine(SMOL, device="cpu", dtype="float32", deterministic=deterministic) as engine:
        peer = load_peer(SMOL, "cpu", torch.float32)
        for name, lengths in workloads.items():
            prompts, count = random_prompts(rng, lengths), 64
            ours, theirs = [], []
            for _ in range(repeats):
                seconds, tokens = timed_engine(engine, (prompts, [count] * len(prompts), 0.0), clock)
                ours.append(count * len(prompts) / seconds)
                if peer:
                    seconds, peer_tokens = timed(partial(run_peer, peer, prompts, count), clock)
                    if tokens != peer_tokens:
                        raise SystemExit(f"{name}: the greedy tokens differ from transformers'")
                    theirs.append(count * len(prompts) / seconds)
            beside = f"{max(theirs):.1f}, {max(ours) / max(theirs):.2f}x" if peer else "is not installed: unchecked"
            print(f"{name}: {max(ours):.1f} tok/s, transformers {beside}")
    print(f"best of {repeats}, {torch.get_num_threads()} threads, load average {os.getloadavg()[0]:.1f}")


def write_qwen3_shape(folder: Path, config: dict[str, Any]) -> None:
    """A shard for each layer, all with the same values. They are still read from separate memory."""
    hidden, width, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    generator = torch.Generator("cuda").manual_seed(0)

    def drawn(*shape: int) -> torch.Tensor:
        return (0.64 / hidden**0.5 * torch.randn(shape, device="cuda", generator=generator)).bfloat16().cpu()

    ones = partial(torch.ones, dtype=torch.bfloat16)
    layer = {
        "self_attn.q_proj": drawn(queries, hidden),
        "self_attn.k_proj": drawn(keys, hidden),
        "self_attn.v_proj": drawn(keys, hidden),
        "self_attn.o_proj": drawn(hidden, queries),
        "mlp.gate_proj": drawn(width, hidden),
        "mlp.up_proj": drawn(width, hidden),
        "mlp.down_proj": drawn(hidden, width),
        "input_layernorm": ones(hidden),
        "post_attention_layernorm": ones(hidden),
        "self_attn.q_norm": ones(head),
        "self_attn.k_norm": ones(head),
    }
    table = drawn(config["vocab_size"], hidden)
    shards = [{"model.embed_tokens.weight": table, "model.norm.weight": ones(hidden)}]
    shards += [] if config["tie_word_embeddings"] else [{"lm_head.weight": table}]
    for index in range(config["num_hidden_layers"]):
        shards.append({f"model.layers.{index}.{name}.weight": tensor for name, tensor in layer.items()})
    files = [folder / f"model-{index}.safetensors" for index in range(len(shards))]
    with ThreadPoolExecutor() as writers:
        list(writers.map(save_file, shards, files))
    places = {name: file.name for shard, file in zip(shards, files, strict=True) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))


def logit_error(engine: Engine, prompts: Tokens) -> float:
    """The worst relative error of a row, decoded alone and in a batch, against the torch backend in float32."""
    settings: dict[str, Any] = {"max_tokens": 8, "ignore_eos": True, "temperature": 0.6, "seed": 0, "logits_from": 90}
    completions = engine.generate(prompts[:1], **settings) + engine.generate(prompts, **settings)
    with Engine(engine.folder, engine.device, "fp32", backend="torch", pool_tokens=8192) as plain:
        expected = plain.logits([each.prompt_token_ids + each.token_ids[:-1] for each in completions])
    right = torch.cat([logits[90:] for logits in expected])
    ours = torch.cat([each.logits for each in completions if each.logits is not None])
    return float(((ours - right).norm(dim=1) / right.norm(dim=1)).max())


def least_bytes(engine: Engine, prompts: Tokens, outputs: list[int]) -> int:
    """What decoding must read: all the weights in each step, and a request's keys and values for each of its tokens."""
    per_key = sum(cache[0, 0].nbytes for caches in engine.runner.caches.values() for cache in caches)
    keys = sum(sum(range(len(prompt) + 1, len(prompt) + count)) for prompt, count in zip(prompts, outputs, strict=True))
    weights = sum(file.stat().st_size for file in engine.folder.glob("*.safetensors"))
    if not engine.spec.tied_head:  # only a few rows of the embedding are read
        weights -= engine.spec.vocab_size * engine.spec.hidden_size * engine.dtype.itemsize
    return weights * max(outputs) + keys * per_key


def gpu_workloads(requests: int) -> dict[str, Workload]:
    """For 256 requests, this order of draws gives the lengths that nano-vllm and mini-sglang are timed on."""
    rng = random.Random(0)
    prompts = [[rng.randint(0, 10000) for _ in range(rng.randint(100, 1024))] for _ in range(requests)]
    batch = prompts, [rng.randint(100, 1024) for _ in prompts], 0.6
    return {"1 request": (random_prompts(rng, [128]), [256], 0.0), f"batch of {requests}": batch}


def start_engine(folder: str, workloads: Collection[Workload], **options: Any) -> Engine:
    """An engine with just enough room, whose logits are checked and whose kernels are compiled."""
    room = max(sum(map(len, prompts)) + sum(outputs) + 16 * len(prompts) for prompts, outputs, _ in workloads)
    start = time.perf_counter()
    engine = Engine(folder, device="cuda", dtype="bf16", pool_tokens=room, **options)
    loaded = time.perf_counter()
    run_engine(engine, random_prompts(random.Random(1), [128]), [2])
    print(f"start-up: {loaded - start:.1f} s to load, and {time.perf_counter() - loaded:.1f} s to the second token")
    error = logit_error(engine, random_prompts(random.Random(1), [100, 128, 111]))
    if not error < MOST_ERROR:
        raise SystemExit(f"the logits are wrong: relative error {error:.2g}")
    print(f"logits within {error:.1%}")
    for prompts, outputs, temperature in workloads:  # the batch shrinks through its graphs, with a long request in it
        longest, brief = [10] * (max(map(len, prompts)) + max(outputs) // 2), [count // 10 for count in outputs]
        run_engine(engine, [longest, *prompts[1:]], [max(brief) + 2, *brief[1:]], temperature)
    return engine


def time_engine(engine: Engine, workloads: dict[str, Workload], repeats: int) -> None:
    bandwidth = ceilings()[0] * 1e6
    print(f"{torch.cuda.get_device_name()}: copy {bandwidth / 1e9:.0f} GB/s")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    for name, (prompts, outputs, temperature) in workloads.items():
        rate = sum(outputs) / min(timed_engine(engine, (prompts, outputs, temperature))[0] for _ in range(repeats))
        limit = sum(outputs) * bandwidth / least_bytes(engine, prompts, outputs)
        print(f"{name}: {rate:.0f} tok/s (best of {repeats}), {rate / limit:.0%} of the limit of {limit:.0f}")
    print(f"memory: {resting / 1e9:.1f} GB at rest, {torch.cuda.max_memory_reserved() / 1e9:.1f} GB at the peak")


def gpu(repeats: int, shape: str, requests: int, **options: Any) -> None:
    workloads = gpu_workloads(requests)
    with scratch_folder() as folder:
        write_qwen3_shape(folder, SHAPES[shape])
        with start_engine(str(folder), workloads.values(), **options) as engine:
            time_engine(engine, workloads, repeats)
        if peer := load_peer(str(folder), "cuda", torch.bfloat16):
            prompts, [count], _ = workloads["1 request"]
            run_peer(peer, prompts, 2)
            print(f"1 request, transformers: {count / timed(partial(run_peer, peer, prompts, count))[0]:.0f} tok/s")


def main() -> None:
    parser = command_line("generation", __doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--deterministic", action="store_true", help="in the engine's deterministic mode")
    parser.add_argument("--kv-dtype", help="for gpu")
    parser.add_argument("--shape", type=str.lower, choices=list(SHAPES), default="0.6b", help="for gpu")
    parser.add_argument("--requests", type=positive, default=256, help="for gpu: the size of the batch")
    parser.add_argument("--cpu-time", action="store_true", help="for cpu: on a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    if arguments.device == "gpu":
        require_cuda(parser)
    with refusals(parser):
        if arguments.device == "cpu":
            clock = time.process_time if arguments.cpu_time else time.perf_counter
            cpu(arguments.repeats, clock, arguments.deterministic)
        else:
            options = {"kv_dtype": arguments.kv_dtype, "deterministic": arguments.deterministic}
            gpu(arguments.repeats, arguments.shape, arguments.requests, **options)


if __name__ == "__main__":
    main()
