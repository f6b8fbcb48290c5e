import math
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from queue import SimpleQueue

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from trueup.tiny import write_tiny
from trueup_engine import BadOption, DecodeEngine, Engine, PrefillEngine, Unsupported
from trueup_engine.disaggregation.link import GONE, PREFILL, Letter, Link

SMALL = {"device": "cpu", "pool_tokens": 512}
DRAWN = {"max_tokens": 6, "temperature": 0.8, "seed": 1, "ignore_eos": True}


@contextmanager
def serving(folder, **options):
    stop = threading.Event()
    with PrefillEngine(folder, **SMALL | options) as engine:
        thread = threading.Thread(target=engine.serve, args=(stop,))
        thread.start()
        try:
            yield engine
        finally:
            stop.set()
            thread.join()


def held(engine):
    return sum(pool.held for pool in engine.stats().pools.values())


def test_in_deterministic_mode_the_bits_are_those_of_one_engine(tiny, prompts):
    folder, asked = tiny["qwen2"], prompts(70, 17, 1, 33)
    with Engine(folder, deterministic=True, **SMALL) as plain:
        expected = plain.generate(asked, **DRAWN)
    with (
        serving(folder, deterministic=True, page_size=8) as first,
        DecodeEngine(folder, prefill=first.address, deterministic=True, handover_tokens=40, **SMALL) as second,
    ):
        done = second.generate(asked, **DRAWN)
        assert second.handed_over == 69 + 16 + 32
        assert [(each.token_ids, each.logprobs) for each in done] == [(e.token_ids, e.logprobs) for e in expected]


def test_drafts_aborts_refusals_and_several_callers(tiny, prompts):
    folder, [long, short] = tiny["llama"], prompts(90, 10)
    with Engine(folder, **SMALL) as plain:
        [expected] = plain.generate([short * 3], max_tokens=8)
    with serving(folder, pool_tokens=64) as first, ExitStack() as stack:
        one, other = (
            stack.enter_context(DecodeEngine(folder, prefill=first.address, speculate=speculate, **SMALL))
            for speculate in (None, "ngram")
        )
        assert one.abort(one.submit(short)).finish_reason == "abort"
        refused, served = one.generate([long, short * 3], max_tokens=8)
        assert refused.finish_reason == "error" and "can never fit" in refused.problem
        assert served.token_ids == other.generate([short * 3], max_tokens=8)[0].token_ids == expected.token_ids
        assert not one.busy and held(one) == 0
        with pytest.raises(Unsupported, match="no longer match"):
            one.update_weights(folder)
        with pytest.raises(Unsupported, match="cannot discard"):
            one.release_memory("discard")
        one.release_memory("offload")
        one.restore_memory()
        assert one.generate([short * 3], max_tokens=8)[0].token_ids == expected.token_ids


def test_engines_that_differ_are_refused_with_the_reason(tiny, tmp_path):
    changed = write_tiny("llama", tmp_path / "weights")
    tensors = load_file(changed / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1
    save_file(tensors, changed / "model.safetensors")
    with PrefillEngine(tiny["llama"], **SMALL) as first:
        for folder, options, reason in (
            (changed, {}, "tensor model.layers.1.mlp.up_proj.weight"),
            (tiny["llama"], {"kv_dtype": "fp8"}, "kv_dtype is torch.float8_e4m3fn here and torch.float32 there"),
            (write_tiny("llama", tmp_path / "config", rms_norm_eps=0.5), {}, "rms_norm_eps is 0.5 here"),
        ):
            with pytest.raises(BadOption, match=reason):
                DecodeEngine(folder, prefill=first.address, **SMALL | options)


def test_bad_options(tiny):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        with pytest.raises(BadOption, match="refused"):
            DecodeEngine(tiny["llama"], prefill=taken.getsockname(), **SMALL)
        taken.listen()
        with pytest.raises(BadOption, match="cannot listen"):
            PrefillEngine(tiny["llama"], port=taken.getsockname()[1], **SMALL)
    for options, reason in (
        ({"host": "0.0.0.0"}, "one address"),
        ({"split_layers": 1}, "split_layers"),
        ({"handover_timeout": 0}, "seconds"),
    ):
        with pytest.raises(BadOption, match=reason):
            PrefillEngine(tiny["llama"], **SMALL | options)
    with pytest.raises(BadOption, match="a pair"):
        DecodeEngine(tiny["llama"], prefill="localhost:80")


def test_it_listens_on_loopback_and_survives_nonsense(tiny, prompts):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    before = listening()
    with serving(tiny["llama"]) as first, DecodeEngine(tiny["llama"], prefill=first.address, **SMALL) as second:
        assert {address.ip for address in listening() - before} == {"127.0.0.1"}
        for fields in ({"id": None}, {"id": math.inf}, {"id": 0, "payload": torch.zeros(1, dtype=torch.uint8)}):
            second.link.send("ask", **fields)
            while second.link:
                second.read_letters(0.1)
            assert second.generate(prompts(40), **DRAWN)[0].finish_reason == "length"
            second.evict()


def test_a_port_that_accepts_and_says_nothing_is_given_up(tiny):
    """A frozen prefill engine looks like this to the next call."""
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(BadOption, match=r"silent for 0\.2 s"):
        DecodeEngine(tiny["llama"], prefill=mute.getsockname(), handover_timeout=0.2, **SMALL)


def test_a_link_that_is_cut_ends_though_the_peer_talks_on():
    class Talkative(Link):
        def _send(self, *_):
            pass

        def _receive(self, _):
            return Letter(self, {"kind": ""}, torch.empty(0))

    inbox = SimpleQueue()
    link = Talkative(lambda: None, PREFILL, 0.1, inbox, 0)
    link.cut("nonsense")
    assert inbox.get(timeout=30).header["kind"] == GONE and link.failure == "nonsense"


@pytest.mark.parametrize(("fate", "words"), [("SIGKILL", "has closed"), ("SIGSTOP", "silent for 3 s")])
def test_a_peer_that_dies_or_stalls_in_mid_transfer_fails_only_that_request(tiny, prompts, fate, words):
    program, [early, late] = Path(__file__).parent / "programs" / "prefill_engine.py", prompts(20, 40)
    with subprocess.Popen([sys.executable, program, tiny["qwen2"], fate], stdout=subprocess.PIPE) as peer:
        try:
            address = "127.0.0.1", int(peer.stdout.readline())
            with DecodeEngine(tiny["qwen2"], prefill=address, handover_timeout=3, **SMALL) as engine:
                running = engine.stream(early, max_tokens=30, ignore_eos=True)
                next(running)
                [failed] = engine.generate([late])
                assert failed.finish_reason == "error" and words in failed.problem
                assert list(running)[-1].completion.finish_reason == "length"
                assert held(engine) == 0
                engine.check_integrity()
        finally:
            peer.kill()
