"""What speculation gains, and what it costs.

cpu    n-grams with SmolLM2-135M in float32: a request that copies its prompt, and two in which little or nothing holds
gpu    a verify step of 4 tokens against a decode step, in the shape of Qwen3-0.6B with random bf16 weights

docs/reference/speculation.md gives the method.
"""

import os
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from _common import command_line, positive, refusals, require_cuda
from generation import QWEN3_SHAPE, SMOL, random_prompts, write_qwen3_shape

from trueup.leftovers import scratch_folder
from trueup_engine import Engine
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
CONTEXT, STEPS, WARM_UP, GUESSES = 512, 60, 8, 3


class NeverRight(Ngram):
    """It finds its matches, and then spoils them."""

    def continuation(self, request: Request, count: int) -> Sequence[int]:
        return [0] * len(super().continuation(request, count))


class Tireless(NeverRight):
    """It does not wait after a useless draft."""

    def verified(self, request: Request, accepted: int) -> None:
        pass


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


def echoing(folder: Path, device: str, requests: int, **options: Any) -> Engine:
    """With so large an embedding, which is also the head, greedy decoding repeats the prompt's last token."""
    engine = Engine(folder, device, "bf16", pool_tokens=requests * 2 * CONTEXT, graphs=True, **options)
    assert engine.runner.model.embedding is not None
    engine.runner.model.embedding.mul_(1024)
    return engine


def step_micros(engine: Engine, requests: int, gained: int) -> float:
    """The median step, as `Engine.step` takes it. Each must give every request `gained` tokens.

    The prompts are shorter by what the guesses add, so that the middle step always has the same context.
    """
    length = CONTEXT - (gained - 1) * (WARM_UP + STEPS // 2)
    prompts = [prompt + prompt[-1:] * 4 for prompt in random_prompts(random.Random(0), [length - 4] * requests)]
    ids = [engine.submit(prompt, max_tokens=CONTEXT, ignore_eos=True, temperature=0) for prompt in prompts]
    while engine.stats().waiting:
        engine.step()
    for _ in range(WARM_UP):
        engine.step()
    times, tokens, proposed = [], 0, engine.stats().proposed
    for _ in range(STEPS):
        start = time.perf_counter()
        tokens += len(engine.step())
        times.append(time.perf_counter() - start)
    guesses = GUESSES * requests * STEPS * bool(engine.speculator)
    if tokens != gained * requests * STEPS or engine.stats().proposed - proposed != guesses:
        raise SystemExit("the steps did not verify and accept as many guesses as they should")
    for prompt, done in zip(prompts, map(engine.abort, ids), strict=True):
        if not done or set(done.token_ids) != {prompt[-1]}:
            raise SystemExit("a request drew other tokens than its prompt's last")
    engine.evict()
    return 1e6 * statistics.median(times)


def steps(folder: Path, device: str, batches: Sequence[int], repeats: int) -> None:
    def best(engine: Engine, requests: int, gained: int) -> float:
        return min(step_micros(engine, requests, gained) for _ in range(repeats))

    with echoing(folder, device, max(batches)) as engine:
        decoding = [best(engine, batch, 1) for batch in batches]
    with echoing(folder, device, max(batches), speculate="ngram", draft_tokens=GUESSES) as engine:
        assert engine.speculator
        for batch, decode in zip(batches, decoding, strict=True):
            print(f"{batch} requests: decode {decode:.0f} µs")
            for name, proposer, gained, ahead in (
                ("every guess holds", Ngram, GUESSES + 1, True),
                ("none holds", Tireless, 1, True),
                ("none holds, without a head start", Tireless, 1, False),
            ):
                engine.speculator.proposer = proposer(GUESSES, 1)
                # `engine.overlap = False` would also take the sampler out of its graph.
                with nullcontext() if ahead else patch.object(engine.scheduler, "foresee", lambda *_, **__: None):
                    verify = best(engine, batch, gained)
                print(f"  verify, {name}: {verify:.0f} µs, {verify / decode:.2f}x", flush=True)


def main() -> None:
    parser = command_line("speculation", __doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--draft-tokens", type=int, default=4, help="for cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for cpu: on a busy machine, with OMP_NUM_THREADS=1")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 64], help="for gpu: the sizes of the batch")
    parser.add_argument("--repeats", type=positive, default=3, help="for gpu")
    arguments = parser.parse_args()
    if not all(1 <= count <= 200 for count in arguments.requests):
        parser.error("--requests must be from 1 to 200")
    if arguments.device == "gpu":
        require_cuda(parser)
    with refusals(parser):
        if arguments.device == "cpu":
            cpu(arguments.draft_tokens, time.process_time if arguments.cpu_time else time.perf_counter)
            return
        with scratch_folder() as folder:
            write_qwen3_shape(folder, QWEN3_SHAPE)
            print(torch.cuda.get_device_name())
            steps(folder, "cuda", arguments.requests, arguments.repeats)


if __name__ == "__main__":
    main()
