"""Throughput with LoRA adapters, as a share of the base model's; and the times of an update and of a release.

cpu    SmolLM2-135M in float32
gpu    the shape of Qwen3-0.6B or Qwen3-8B, with random bf16 weights

Every request has an adapter, and each adapter has all seven projections. docs/reference/benchmarks.md gives the method.
"""

import argparse
import json
import os
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from _common import command_line, positive, refusals, require_cuda, seconds
from generation import SHAPES, SMOL, Workload, gpu_workloads, random_prompts, write_qwen3_shape
from safetensors import safe_open
from safetensors.torch import save_file

from trueup.leftovers import scratch_folder
from trueup_engine import Engine, SamplingParams

MOST_ERROR = 0.25  # relative to what the adapters change; the suite `adapters` is the sharp check


def write_adapter(model: Path, folder: Path, rank: int, seed: int) -> Path:
    """Projections of one shape get the same values. They are still read from separate memory."""
    torch.manual_seed(seed)
    drawn: dict[tuple[int, int], torch.Tensor] = {}
    tensors = {}
    for file in model.glob("model*.safetensors"):
        shard = safe_open(file, "pt")
        for name in (name for name in shard.keys() if name.endswith("_proj.weight")):  # noqa: SIM118 (not a dict)
            outputs, inputs = shard.get_slice(name).get_shape()
            for which, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                if shape not in drawn:
                    drawn[shape] = (torch.randn(shape) * 0.4 / shape[1] ** 0.5).bfloat16()
                tensors[f"base_model.model.{name.removesuffix('weight')}lora_{which}.weight"] = drawn[shape].clone()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def merged(engine: Engine, adapter: Path) -> dict[str, torch.Tensor]:
    model, device = engine.folder, str(engine.device)
    factors, tensors = safe_open(adapter / "adapter_model.safetensors", "pt", device), {}
    for shard in (safe_open(file, "pt", device) for file in model.glob("model*.safetensors")):
        for name in shard.keys():  # noqa: SIM118 (not a dict)
            tensors[name] = weight = shard.get_tensor(name)
            if name.endswith("_proj.weight"):
                stem = f"base_model.model.{name.removesuffix('weight')}lora_"
                down, up = (factors.get_tensor(f"{stem}{which}.weight").to(engine.dtype) for which in "AB")
                tensors[name] = weight.to(engine.dtype).addmm(up, down)
    return tensors


def run(engine: Engine, workload: Workload, names: Sequence[str | None]) -> None:
    prompts, outputs, temperature = workload
    engine.evict()
    each = [names[index % len(names)] for index in range(len(prompts))]
    asked = zip(outputs, each, strict=True)
    engine.generate(prompts, [SamplingParams(n, temperature, ignore_eos=True, adapter=name) for n, name in asked])


def check(engine: Engine, adapter: Path, clock: Callable[[], float]) -> None:
    """The first adapter's logits, decoded among the others, against those of an update to the merged weights."""
    [prompt] = random_prompts(random.Random(1), [40])
    params = [SamplingParams(6, ignore_eos=True, logits_from=39, adapter=name) for name in engine.adapters]
    done = engine.generate([prompt] * len(params), params)[0]
    [base] = engine.logits([fed := prompt + done.token_ids[:-1]])
    tensors = merged(engine, adapter)
    print(f"update from tensors: {seconds(partial(engine.update_weights, tensors), clock):.2f} s")
    [right] = engine.logits([fed])
    if not (error := float((done.logits - right[39:]).norm() / (base - right)[39:].norm())) < MOST_ERROR:
        raise SystemExit(f"the logits are wrong, by {error:.0%} of the adapter's effect")
    print(f"logits within {error:.1%} of the adapter's effect")
    print(f"update from a folder: {seconds(partial(engine.update_weights, engine.folder), clock):.2f} s")


def measure(
    model: str, scratch: Path, workloads: dict[str, Workload], given: argparse.Namespace, **options: Any
) -> None:
    clock = time.process_time if given.cpu_time else time.perf_counter
    room = max(sum(map(len, prompts)) + sum(outputs) + 16 * len(prompts) for prompts, outputs, _ in workloads.values())
    with Engine(model, pool_tokens=room, **options) as engine:
        for index in range(given.adapters):
            folder = write_adapter(engine.folder, scratch / str(index), given.rank, index)
            took = seconds(partial(engine.load_adapter, str(index), folder), clock)
        print(f"loading the last adapter: {took:.2f} s")
        check(engine, scratch / "0", clock)
        for name, workload in workloads.items():
            runs = [partial(run, engine, workload, names) for names in ([None], engine.adapters)]
            times = [[seconds(each, clock) for each in runs] for _ in range(given.repeats)]
            base, adapted = (sum(workload[1]) / min(each) for each in zip(*times, strict=True))
            print(f"{name}: {base:.1f} tok/s, with {given.adapters} adapters {adapted:.1f}: {adapted / base:.0%}")
        for way in ("keep", "offload"):
            out, back = (seconds(each, clock) for each in (partial(engine.release_memory, way), engine.restore_memory))
            print(f"release_memory({way!r}): {out:.2f} s, restore_memory: {back:.2f} s")
    print(f"rank {given.rank}, best of {given.repeats}, load average {os.getloadavg()[0]:.1f}")


def main() -> None:
    parser = command_line("adapters", __doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--adapters", type=positive, default=8)
    parser.add_argument("--rank", type=positive, default=16)
    parser.add_argument("--repeats", type=positive, default=2, help="on a GPU, the first also compiles and captures")
    parser.add_argument("--shape", type=str.lower, choices=list(SHAPES), default="0.6b", help="for gpu")
    parser.add_argument("--requests", type=positive, nargs="+", default=[32], help="the sizes of the batches")
    parser.add_argument("--cpu-time", action="store_true", help="for cpu: on a busy machine, with OMP_NUM_THREADS=1")
    given = parser.parse_args()
    if given.device == "gpu":
        require_cuda(parser)
    with refusals(parser), scratch_folder() as folder:
        if given.device == "cpu":
            prompts = {count: random_prompts(random.Random(0), [32] * count) for count in given.requests}
            workloads = {f"batch of {count}": (own, [32] * count, 0.0) for count, own in prompts.items()}
            measure(SMOL, folder, workloads, given, device="cpu")
        else:
            write_qwen3_shape(folder, SHAPES[given.shape])
            workloads = {key: each for count in given.requests for key, each in gpu_workloads(count).items()}
            measure(str(folder), folder, workloads, given, device="cuda", dtype="bf16")


if __name__ == "__main__":
    main()
