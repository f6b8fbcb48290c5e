"""What speculation gains, and what it costs.

cpu    n-grams with SmolLM2-135M in float32: a request that copies its prompt, and two in which little or nothing holds
gpu    a verify step of 4 tokens against a decode step, in the shape of Qwen3-0.6B with random bf16 weights

docs/speculation.md gives the method.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from generation import QWEN3_SHAPE, SMOL, random_prompts, write_qwen3_shape

from trueup_engine import Draft, Engine, EngineError, Proposer
from trueup_engine.request import Request
from trueup_engine.speculation.ngram import Ngram

CODE = """\
def read_orders(path, currency="EUR"):
    orders = []
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            if row["currency"] != currency:
                continue
            quantity, price = int(row["quantity"]), float(row["price"])
            if quantity <= 0:
                raise ValueError(f"order {row['id']} has no items")
            orders.append({"id": row["id"], "customer": row["customer"].strip(), "total": quantity * price})
    orders.sort(key=lambda order: order["total"], reverse=True)
    return orders
"""
COPY = f"Rename the function to load_orders, and show the whole code again.\n\n```python\n{CODE}```"
STORY = "Write a story about a lighthouse keeper."
CONTEXT, STEPS, WARM_UP = 512, 60, 8


class NeverRight(Ngram):
    """It finds its matches, and then spoils them."""

    def propose(self, request: Request) -> Draft:
        draft = super().propose(request)
        return Draft((0,) * len(draft), draft.parents)


class Fixed(Proposer):
    draft = Draft.of()

    def propose(self, request: Request) -> Draft:
        return self.draft


def race(engines: Sequence[Engine], text: str, clock: Callable[[], float], **settings: Any) -> list[float]:
    """Seconds for the whole request. Whichever engine is behind takes the next step, so all meet the same load."""
    seconds, outputs = [0.0] * len(engines), [list[int]() for _ in engines]
    for engine in engines:
        engine.evict()
        engine.submit(engine.chat_prompt([{"role": "user", "content": text}]), ignore_eos=True, **settings)
    while busy := [index for index, engine in enumerate(engines) if engine.busy]:
        index, start = min(busy, key=lambda each: len(outputs[each])), clock()
        outputs[index] += [update.token.token_id for update in engines[index].step() if update.token]
        seconds[index] += clock() - start
    if any(each != outputs[0] for each in outputs):
        raise SystemExit("the tokens differ from those of plain decoding")
    return seconds


def cpu(tokens: int, clock: Callable[[], float]) -> None:
    plain = Engine(SMOL, "cpu", "fp32", pool_tokens=2048)
    drafting = Engine(SMOL, "cpu", "fp32", pool_tokens=2048, speculate="ngram", draft_tokens=tokens)
    assert drafting.speculator
    race([plain, drafting], STORY, clock, max_tokens=2, temperature=0)
    for name, proposer, text, temperature in (
        ("copying code", Ngram, COPY, 0.0),
        ("a sampled story", Ngram, STORY, 0.8),
        ("every guess wrong", NeverRight, COPY, 0.0),
    ):
        drafting.speculator.proposer, before = proposer(tokens, 1), drafting.stats()
        without, with_drafts = race([plain, drafting], text, clock, max_tokens=160, temperature=temperature, seed=0)
        accepted, proposed = drafting.stats().accepted - before.accepted, drafting.stats().proposed - before.proposed
        print(
            f"{name}: {without / with_drafts:.2f}x of {160 / without:.1f} tok/s, {accepted} of {proposed} guesses held"
        )
    print(f"{torch.get_num_threads()} threads, load average {os.getloadavg()[0]:.1f}")


def step_seconds(engine: Engine, prompts: list[list[int]]) -> tuple[float, list[list[int]]]:
    """The median step, as `Engine.step` takes it, and the tokens drawn."""
    ids = [engine.submit(prompt, max_tokens=4 * STEPS, ignore_eos=True, temperature=0) for prompt in prompts]
    while engine.stats().waiting:
        engine.step()
    times = []
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UP:]), [done.token_ids for key in ids if (done := engine.abort(key))]


def steps(folder: str, device: str, batches: Sequence[int]) -> None:
    proposer = Fixed()
    options: dict[str, Any] = {"speculate": proposer, "draft_tokens": 3, "graphs": True}
    with Engine(folder, device, "bf16", pool_tokens=max(batches) * 2 * CONTEXT, **options) as engine:
        for batch in batches:
            prompts, seconds, firsts = random_prompts(random.Random(0), [CONTEXT] * batch), [], []
            for draft, ahead in ((Draft.of(), True), (Draft.of(), False), (Draft.of([1, 2, 3]), True)):
                proposer.draft = draft
                # `engine.overlap = False` would also take the sampler out of its graph, and so flatter the verify step.
                with nullcontext() if ahead else patch.object(engine.scheduler, "foresee", lambda _: None):
                    median, outputs = step_seconds(engine, prompts)
                seconds.append(median)
                firsts.append([each[:2] for each in outputs])
            decode, alone, verify = (1e6 * each for each in seconds)
            print(
                f"{batch} requests: verify {verify:.0f} µs; decode {decode:.0f} µs ({verify / decode:.2f}x), or"
                f" {alone:.0f} µs without its head start ({verify / alone:.2f}x)",
                flush=True,
            )
            # Random weights have many near-ties, so only most requests need agree.
            if batch > 4 and 2 * sum(one == other for one, other in zip(firsts[0], firsts[2], strict=True)) < batch:
                raise SystemExit("most requests draw other tokens than without drafts")


def main() -> None:
    parser = argparse.ArgumentParser(
        "trueup bench speculation", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--draft-tokens", type=int, default=4, help="for cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for cpu: on a busy machine, with OMP_NUM_THREADS=1")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 64], help="for gpu: the sizes of the batch")
    arguments = parser.parse_args()
    if not all(1 <= count <= 200 for count in arguments.requests):
        parser.error("--requests must be from 1 to 200")
    if arguments.device == "gpu" and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    try:
        if arguments.device == "cpu":
            cpu(arguments.draft_tokens, time.process_time if arguments.cpu_time else time.perf_counter)
            return
        with tempfile.TemporaryDirectory() as folder:
            write_qwen3_shape(Path(folder), QWEN3_SHAPE)
            print(torch.cuda.get_device_name())
            steps(folder, "cuda", arguments.requests)
    except (EngineError, torch.OutOfMemoryError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
