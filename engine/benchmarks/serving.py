"""`trueup serve` under load, on loopback.

soak      Many clients for minutes, some of whom leave early. Counts lost replies and leaked pages, and watches memory.
overhead  Output tokens per second over HTTP, against `Engine.generate` on the same prompts.

The status is 1 if a target is missed.
"""

import argparse
import asyncio
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp
import orjson
from prometheus_client.parser import text_string_to_metric_families

from trueup.leftovers import if_killed, scratch_folder

MOST_OVERHEAD = 0.10
MOST_GROWTH = 0.02  # of resident memory, from the second quarter of a soak to the last
_PATIENCE = aiohttp.ClientTimeout(total=300)


@contextmanager
def server(model: str, *flags: str) -> Iterator[str]:
    command = [sys.executable, "-m", "trueup", "serve", model, "--port", "0", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "TRUEUP_API_KEY"}
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process,
        if_killed("kill", str(process.pid)),
    ):
        try:
            assert process.stdout
            if not (line := process.stdout.readline()):
                sys.exit(2)
            yield line.split()[-1].removesuffix("/v1")
        finally:
            process.terminate()
    if process.returncode:  # it recounts its pages as it ends
        sys.exit(f"the server ended with status {process.returncode}")


def connect(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=_PATIENCE)


async def scrape(session: aiohttp.ClientSession) -> Counter[str]:
    """Each metric summed over its samples, and also as NAME.LABEL for each value of a label."""
    async with session.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    totals: Any = Counter()
    for sample in (sample for family in families for sample in family.samples):
        for name in (sample.name, *(f"{sample.name}.{label}" for label in sample.labels.values())):
            totals[name] += sample.value
    return totals


async def soak_request(session: aiohttp.ClientSession, rng: random.Random, leaves: bool) -> str:
    """What became of one request. A reply counts only if it is complete and answers this very prompt."""
    text = f"Shared opening {rng.randrange(8)}, é中😀. " * rng.randrange(3) + rng.randbytes(rng.randrange(4, 24)).hex()
    chat, streamed = rng.random() < 0.5, rng.random() < 0.7
    length = 2000 if leaves else rng.randrange(1, 64)
    body: dict[str, Any] = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    body |= {"max_tokens": length, "ignore_eos": True, "return_token_ids": True, "stream": streamed}
    try:
        async with asyncio.timeout(rng.uniform(0, 3) if leaves else None):
            async with session.post("/v1/chat/completions" if chat else "/v1/completions", json=body) as response:
                raw = await response.read()
    except TimeoutError:
        return "left" if leaves else "lost: timeout"
    except aiohttp.ClientError as error:
        return f"lost: {type(error).__name__}"
    if response.status != 200 or (streamed and not raw.endswith(b"data: [DONE]\n\n")):
        return f"lost: status {response.status}"
    chunks = [orjson.loads(line[6:]) for line in raw.split(b"\n\n")[:-2]] if streamed else [orjson.loads(raw)]
    choices = [chunk["choices"][0] for chunk in chunks]
    heard = bytes(token for token in (chunks if chat else choices)[0]["prompt_token_ids"] if token < 256)
    tokens = sum(len(choice.get("token_ids", ())) for choice in choices)
    whole = tokens == length and choices[-1]["finish_reason"] == "length" and text.encode() in heard
    return "answered" if whole else "lost: wrong reply"


async def soak(url: str, clients: int, seconds: float) -> bool:
    outcomes: Counter[str] = Counter()
    memory, started = [], time.monotonic()

    async def client(seed: int) -> None:
        rng = random.Random(seed)
        while time.monotonic() < started + seconds:
            outcome = await soak_request(session, rng, leaves=rng.random() < 0.1)
            outcomes[outcome] += 1

    async with connect(url) as session:
        crowd = asyncio.gather(*map(client, range(clients)))
        for sample in range(1, 21):
            await asyncio.sleep(started + seconds * sample / 20 - time.monotonic())
            now = await scrape(session)
            memory.append(now["process_resident_memory_bytes"] / 2**20)
            print(f"{time.monotonic() - started:5.0f} s {memory[-1]:7.1f} MiB {dict(outcomes)}", flush=True)
        await crowd
        await asyncio.sleep(1)  # for the last disconnects to reach the engine
        end = await scrape(session)
    lost = sum(count for outcome, count in outcomes.items() if outcome.startswith("lost"))
    early, late = statistics.median(memory[5:10]), statistics.median(memory[15:])
    print(f"{outcomes['answered']} answered, {outcomes['left']} left early, {lost} lost")
    print(f"{end['trueup_choices_total.abort']:.0f} aborted, {end['trueup_preemptions']:.0f} preemptions")
    print(f"at the end: {end['trueup_pages.held']:.0f} pages held, {end['trueup_sequences']:.0f} choices open")
    print(f"memory: {early:.1f} MiB in the second quarter, {late:.1f} MiB in the last")
    leaked = end["trueup_pages.held"] or end["trueup_sequences"]
    return bool(outcomes["answered"]) and not lost and not leaked and late <= early * (1 + MOST_GROWTH)


async def over_http(url: str, prompts: list[list[int]], tokens: int) -> tuple[float, float, float]:
    """Wall-clock seconds, CPU seconds of the server's HTTP thread, and those of the whole server."""

    async def ask(prompt: list[int]) -> None:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        async with session.post("/v1/completions", json=body | {"stream_options": {"include_usage": True}}) as response:
            response.raise_for_status()
            usage = orjson.loads((await response.read()).split(b"\n\n")[-3][6:])["usage"]
        assert usage["completion_tokens"] == tokens

    async with connect(url) as session:
        before, started = await scrape(session), time.perf_counter()
        await asyncio.gather(*map(ask, prompts))
        seconds, spent = time.perf_counter() - started, await scrape(session) - before
    return seconds, spent["trueup_http_cpu_seconds"], spent["process_cpu_seconds_total"]


def overhead(model: str, clients: int, tokens: int, repeats: int) -> bool:
    from trueup_engine import Engine

    rng, offline, served = random.Random(0), [], []
    pool = clients * (tokens + 96)
    with server(model, "--pool-tokens", str(pool)) as url, Engine(model, pool_tokens=pool) as engine:
        for repeat in range(repeats + 1):  # the first warms both up
            length = tokens if repeat else 2
            prompts = [rng.choices(range(engine.spec.vocab_size), k=rng.randrange(8, 64)) for _ in range(clients)]
            started = time.perf_counter()
            engine.generate(prompts, max_tokens=length, ignore_eos=True)
            offline.append(time.perf_counter() - started)
            served.append(asyncio.run(over_http(url, prompts, length)))
    ratio = statistics.median(alone / http[0] for alone, http in zip(offline[1:], served[1:], strict=True))
    seconds, http_cpu, server_cpu = map(sum, zip(*served[1:], strict=True))
    total = clients * tokens * repeats
    print(f"offline {total / sum(offline[1:]):.1f} tokens/s, streamed over HTTP {total / seconds:.1f} tokens/s")
    print(f"HTTP costs {1 - ratio:.1%} of the throughput (median of {repeats}; target under {MOST_OVERHEAD:.0%})")
    print(f"HTTP thread: {http_cpu / server_cpu:.2%} of the server's CPU time, {http_cpu / total * 1e6:.0f} us a token")
    return 1 - ratio < MOST_OVERHEAD


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    long = modes.add_parser("soak")
    long.add_argument("--clients", type=int, default=256)
    long.add_argument("--seconds", type=float, default=300)
    short = modes.add_parser("overhead")
    short.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    short.add_argument("--clients", type=int, default=16)
    short.add_argument("--tokens", type=int, default=32, help="of output, per request")
    short.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.mode == "overhead":
        met = overhead(arguments.model, arguments.clients, arguments.tokens, arguments.repeats)
    else:
        from trueup.tiny import write_tiny

        # A pool small enough to fill early, and to force evictions and preemptions.
        flags = "--device", "cpu", "--pool-tokens", str(max(4096, 40 * arguments.clients))
        with scratch_folder() as folder, server(str(write_tiny("qwen2", folder)), *flags) as url:
            met = asyncio.run(soak(url, arguments.clients, arguments.seconds))
    print(f"{'met' if met else 'MISSED'}; load average {os.getloadavg()[0]:.1f}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
