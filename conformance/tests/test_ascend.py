"""The Ascend backends beyond what `pytest -m npu` covers, and the stand-in itself. All of it is emulated."""

import json
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from trueup import stand_in
from trueup.bring_up.probes import PROBES
from trueup.cli import build_app
from trueup.detection.planted import all_faults
from trueup.detection.scores import ENGINE, Fault
from trueup.engine_faults import ascend
from trueup.errors import CannotRun
from trueup.hardware import device_count
from trueup.harness.isolation import Isolated
from trueup.stand_in._kernel import Refused
from trueup.stand_in.graph import Graph
from trueup.stand_in.library import StandIn
from trueup.tiny import write_tiny
from trueup_engine import BadOption, Engine
from trueup_engine.backends import AttentionSpec, Buffers, Ragged, load_backend
from trueup_engine.backends.ascend.atb import AtbBackend
from trueup_engine.backends.ascend.fused import AscendBackend
from trueup_engine.mesh import TRANSPORTS

pytestmark = pytest.mark.skipif(device_count("npu") > 0, reason="the stand-in is not used beside an NPU")

CPU, BF16 = torch.device("cpu"), torch.bfloat16
FUSED = "npu_fused_infer_attention_score_v2"
SPEC = AttentionSpec(4, 2, 128, 128, 128, BF16, BF16, CPU, scale=0.1)


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    """Its second layer has a window."""
    return write_tiny("qwen2", tmp_path_factory.mktemp("qwen2"))


def trueup(*arguments):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)))
    return result.exit_code, " ".join(result.output.split())


def test_calls_bind_to_the_real_schemas_and_meta_kernels(pytestconfig):
    downloaded = sorted((pytestconfig.rootpath / ".tox" / "wheels").glob("torch_npu-*.whl"))
    if not (wheel := os.environ.get("TORCH_NPU_WHEEL") or (downloaded and downloaded[-1])):
        pytest.skip("no torch-npu wheel: run tox, or set TORCH_NPU_WHEEL")
    program = Path(__file__).parent / "programs" / "bind_to_torch_npu.py"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, program, wheel], capture_output=True, text=True, env=environment, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("bound")


@pytest.fixture(scope="module")
def process():
    with closing(Isolated()) as isolated:
        yield isolated


@pytest.mark.parametrize("name", [fault.name for fault in ascend.FAULTS])
def test_each_trap_is_caught(name, process):
    fault = Fault(name, ENGINE, "", "", ascend.__name__)
    result = process.call("trueup.detection.planted:detect_in_engine", fault, timeout=300)
    assert (result.verdict, result.ran) == ("fail", "emulated")
    assert result.findings[0].kind in ("value", "shape", "refusal"), result.findings[0].summary


def test_the_traps_are_among_the_planted_faults():
    assert {fault.name for fault in ascend.FAULTS} <= {fault.name for fault in all_faults()}


def attend(backend, spec, batch, buffers, tensors):
    plan = backend.plan(spec, batch, buffers)
    return plan, backend.run(plan, *tensors)[0]


def assert_like_torch(out, spec, batch, tensors):
    """Values are marks of 0 or 1 and weights are equal, so a wrong key moves an output by a whole share."""
    live = batch.q_lens.sum()
    _, expected = attend(load_backend("torch"), spec, batch, Buffers(CPU), tensors)
    assert torch.equal(out[:live], expected[:live])


def marked(spec, batch):
    marks = torch.rand(
        batch.pool_pages, spec.page_size, spec.kv_heads, spec.dk, generator=torch.Generator().manual_seed(0)
    )
    cache = marks.round().to(BF16)
    return torch.zeros(batch.tokens, spec.q_heads, spec.dk, dtype=BF16), cache, cache[..., : spec.dv].contiguous()


@pytest.mark.parametrize("kind", [AscendBackend, AtbBackend])
@pytest.mark.parametrize("size", [128, 64])
def test_a_graph_replays_padded_drafts_of_other_lengths(kind, size):
    library, spec = StandIn(), replace(SPEC, dk=size, dv=size, window=9 if kind is AscendBackend else None)
    backend, buffers, graph = kind(library, "cpu"), Buffers(CPU, static=True), None
    table = np.int32([[2, 3], [5, 4], [6, 7], [0, 0]])
    steps = [([4, 4, 4, 0], [9, 130, 4, 0]), ([2, 0, 0, 0], [256, 0, 0, 0]), ([1, 3, 0, 0], [140, 129, 0, 0])]
    for q_lens, kv_lens in steps:
        batch = Ragged(np.int32(q_lens), np.int32(kv_lens), table, 16, pool_pages=8)
        plan = backend.plan(spec, batch, buffers)
        if graph is None:
            tensors = marked(spec, batch)
            graph = backend.graphs(CPU).capture(lambda plan=plan, tensors=tensors: backend.run(plan, *tensors)[0])
        assert_like_torch(graph(backend.host_arguments(plan)), spec, batch, tensors)
    assert library.stream.replays == len(steps)


@pytest.mark.parametrize("kind", [AscendBackend, AtbBackend])
def test_mla_is_not_replayed_and_takes_any_number_of_heads(kind):
    backend, spec = kind(StandIn(), "cpu"), replace(SPEC, q_heads=12, kv_heads=1, dk=576, dv=512)
    batch = Ragged(np.int32([3, 0]), np.int32([130, 0]), np.int32([[2, 1], [0, 0]]), 8, pool_pages=3)
    plan, out = attend(backend, spec, batch, Buffers(CPU, static=True), tensors := marked(spec, batch))
    assert backend.host_arguments(plan) is None
    assert_like_torch(out, spec, batch, tensors)


@pytest.mark.parametrize("size", [128, 64])
def test_requests_that_share_more_pages_than_the_pool_has_are_split(size):
    library, spec = StandIn(), replace(SPEC, dk=size, dv=size)
    backend = AscendBackend(library, "cpu")
    batch = Ragged(np.int32([1] * 3), np.int32([200, 140, 256]), np.int32([[0, 1], [0, 2], [0, 3]]), 3, pool_pages=4)
    plan, out = attend(backend, spec, batch, Buffers(CPU, static=True), tensors := marked(spec, batch))
    assert (backend.host_arguments(plan), library.calls[FUSED]) == (None, 2)
    assert_like_torch(out, spec, batch, tensors)
    with pytest.raises(Refused, match="6 pages together"):
        attend(backend, spec, replace(batch, pool_pages=None), Buffers(CPU), tensors)


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        (AtbBackend(StandIn(nnal=False), "cpu"), "NNAL"),
        (AtbBackend(StandIn(chip=260), "cpu"), "950"),
        (AscendBackend(StandIn(chip=200), "cpu"), "310P"),
        (AscendBackend(StandIn(chip=240), "cpu"), "310B"),
        (AscendBackend(StandIn()), "not on cpu"),
    ],
)
def test_what_a_machine_lacks_is_a_reason(backend, words):
    assert words in "".join(backend.unsupported(SPEC))


@pytest.mark.parametrize("chip", [220, 225, 250, 256, 260])
def test_later_chips_are_served_and_no_atb_op_is_tried_on_950(chip):
    library = StandIn(chip=chip)
    assert not AscendBackend(library, "cpu").unsupported(SPEC)
    assert bool(AtbBackend(library, "cpu").unsupported(SPEC)) == (chip == 260) == (not library.calls)


def test_pages_copied_from_a_huge_pool_stay_under_the_ops_limit():
    table = np.arange(100_000, dtype=np.int32).reshape(100, -1)
    batch = Ragged(np.ones(100, np.int32), np.full(100, 128_000, np.int32), table, 100, pool_pages=table.size)
    copies = [len(call.pages) for call in AscendBackend(StandIn(), "cpu").plan(SPEC, batch, Buffers(CPU)).calls]
    assert sum(copies) == table.size and max(copies) * 128 * 2 * 128 < 2**31


@pytest.mark.parametrize("kind", [AscendBackend, AtbBackend])
@pytest.mark.parametrize("new", [1, 3])
def test_only_lengths_stay_on_the_host(kind, new):
    """The stand-in cannot tell the host from the device, so here the device is `meta`."""
    on_host = set()

    class Noting(StandIn):
        def call(self, name, keywords):
            on_host.update(key for key, value in keywords.items() if torch.is_tensor(value) and value.is_cpu)
            return keywords["query"], None

    meta = torch.device("meta")
    batch = Ragged(np.int32([new]), np.int32([9]), np.int32([[1]]), new, pool_pages=2)
    tensors = [tensor.to(meta) for tensor in marked(SPEC, batch)]
    attend(kind(Noting(), "meta"), replace(SPEC, device=meta), batch, Buffers(meta), tensors)
    lengths = {"context_lens", "seq_len"} if new > 1 else {"context_lens"}
    assert on_host == (lengths if kind is AtbBackend else set())


def test_the_engine_prefers_pages_of_128_and_replays_attention_from_graphs(qwen2):
    library = StandIn()
    with Engine(qwen2, "cpu", "bf16", backend=AscendBackend(library, "cpu"), graphs=True) as engine:
        engine.generate([[1, 2, 3]], max_tokens=6, ignore_eos=True)
        assert (engine.runner.caches[0][0].shape[1], engine.fallbacks) == (128, {})
    # Two layers, for the prompt and for the step before the capture.
    assert (library.calls[FUSED], library.stream.replays) == (4, 4)


@pytest.mark.parametrize(
    ("kind", "kv_dtype", "layers", "words"),
    [(AtbBackend, None, [1], "declines layer 1"), (AscendBackend, "fp8", [0, 1], "every layer")],
)
def test_declined_layers_run_on_torch_and_the_engine_says_so(qwen2, caplog, kind, kv_dtype, layers, words):
    library = StandIn()
    with Engine(qwen2, "cpu", "bf16", kv_dtype, kind(library, "cpu")) as engine:
        assert engine.logits([[1, 2, 3]])[0].isfinite().all()
    assert list(engine.fallbacks) == layers
    assert words in caplog.text and engine.fallbacks[1] in caplog.text
    assert library.calls["_npu_flash_attention_qlens"] + library.calls[FUSED] == 2 - len(layers)


@pytest.mark.parametrize("options", [{"device": "npu"}, {"device": "cpu", "backend": "ascend"}])
def test_the_engine_alone_never_emulates(qwen2, options):
    with pytest.raises(BadOption, match="CANN and torch_npu"):
        Engine(qwen2, **options)


def test_ranks_on_npus_talk_through_hccl():
    assert TRANSPORTS["npu"] == "hccl"


def test_the_stand_in_is_refused_beside_an_npu(monkeypatch):
    monkeypatch.setattr(stand_in, "device_count", lambda _: 1)
    with pytest.raises(CannotRun, match="--device npu"):
        stand_in.backend_on("ascend", "cpu")


def test_check_says_emulated(tmp_path):
    status, output = trueup("check", "ascend", "--op=rmsnorm", "--budget=0.2", "--json", tmp_path / "out.json")
    assert (status, json.loads((tmp_path / "out.json").read_text())["results"][0]["ran"]) == (0, "emulated")
    assert "emulated" in output


def test_verify_says_emulated_and_never_passes_on_the_fallback_alone():
    status, output = trueup("verify", "tiny:qwen2", "--backend=ascend-atb", "--tokens=24")
    assert status == 0 and "emulated" in output and "ran on torch instead: the ATB ops have no window" in output
    status, output = trueup("verify", "tiny:qwen2", "--backend=ascend", "--dtype=fp8")
    assert status == 2 and "can run no layer: an fp8 cache needs Ascend 950" in output


def test_every_emulated_probe_says_that_it_settles_nothing():
    status, output = trueup("probe")
    assert status == 0 and output.count("?") == output.count("emulated: settles nothing") > 10


def test_the_graph_probes_notice_lengths_that_stay_frozen(monkeypatch):
    monkeypatch.setattr(Graph, "update", lambda self, cpu_update_input, update=Graph.update: update(self, [{}]))
    assert [probe.ask(StandIn(), "cpu") for probe in PROBES[-2:]] == ["Sees 11 of 20 keys"] * 2


def test_a_capture_freezes_the_lengths_of_an_op_without_a_handler():
    library, lengths = StandIn(), torch.tensor([1], dtype=torch.int32)
    cache, query = torch.eye(128, 576, dtype=BF16).view(1, 128, 1, 576), torch.zeros(1, 16, 576, dtype=BF16)
    out, graph = torch.empty(1, 16, 512, dtype=BF16), library.npu.NPUGraph()
    with library.npu.graph(graph, auto_dispatch_capture=True):
        library._npu_paged_attention_mla(query, cache, 1, 16, 1.0, torch.zeros(1, 1).int(), lengths, 512, out)
    cache *= 3
    graph.update([{"context_lens": lengths.fill_(2)}])
    graph.replay()
    assert out[0, 0, :2].tolist() == [3, 0]


def test_a_capture_refuses_to_wait_for_the_device():
    npu = StandIn().npu
    with pytest.raises(Refused, match="waits for the device"), npu.graph(npu.NPUGraph()):
        torch.ones(1).item()
