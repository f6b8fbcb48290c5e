"""The adapters of FlashAttention and FlashInfer: on stand-ins, and with `-m cuda` on whichever is installed."""

import ast
import inspect
import os
import runpy
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from trueup.backend_survey import survey
from trueup.errors import CannotRun
from trueup.ops.attention.case import AttentionCase
from trueup.ops.attention.problem import AttentionProblem
from trueup.precision import parse_precision
from trueup_engine import Engine
from trueup_engine.backends import AttentionSpec, Buffers, Ragged, as_function, default_backend, load_backend
from trueup_engine.backends.flash import FlashPlan
from trueup_engine.backends.vendors import base
from trueup_engine.backends.vendors.flash_attn import FlashAttnBackend
from trueup_engine.ops import Ops

FAKES = runpy.run_path(str(Path(__file__).parent / "fakes" / "vendors.py"))["MODULES"]
FA2, FA3, VLLM, FA4, FLASHINFER = FAKES
SPEC = AttentionSpec(8, 2, 64, 64, 16, torch.bfloat16, torch.bfloat16, torch.device("cpu"), 0.125)
MIXED = AttentionCase(
    dtype="bf16",
    requests=((1, 300), (0, 0), (19, 19), (0, 7), (5, 41)),
    kv_heads=2,
    group=3,
    pages="shuffled",
    lse=True,
)
MLA = {"kv_heads": 1, "group": 4, "dk": 576, "dv": 512}
VARIANTS = {
    "plain": {"gain": 1.4},
    "decode": {"requests": ((1, 256), (0, 3), (1, 17), (1, 1)), "lse": False, "dtype": "fp16"},
    "window": {"window": 11, "scores": "equal", "values": "census"},
    "softcap": {"softcap": 5.0, "scores": "peaked"},
    "sinks": {"sinks": True, "values": "offset", "scales": "head"},
    "noncausal": {"causal": False, "q_layout": "broadcast"},
    "narrow": {"dk": 32, "kv_heads": 4, "q_layout": "fused"},
    "fp8": {"kv_dtype": "e4m3", "scales": "head", "sinks": True},
    "mla": MLA,
    "mla-odd": MLA | {"group": 3, "sinks": True},
    "mla-fp8": MLA | {"kv_dtype": "e4m3", "scales": "head"},
}
# The module, the GPU's generation, and the variants that it must decline.
LIBRARIES = [
    (FA2, 8, {"fp8", "mla", "mla-odd", "mla-fp8"}),
    (FA3, 9, {"mla-fp8"}),
    (VLLM, 9, {"mla-fp8"}),
    (FA4, 9, {"fp8", "mla", "mla-odd", "mla-fp8"}),
    (FA4, 10, {"mla-fp8"}),
    (FLASHINFER, 8, {"mla-fp8"}),
    (FLASHINFER, 9, set()),
]


@pytest.fixture
def install(monkeypatch):
    def only(*modules, gpu=9):
        for name, fake in FAKES.items():
            monkeypatch.setitem(sys.modules, name, fake if name in modules else None)
        monkeypatch.setattr(base, "generation", lambda device: gpu)

    return only


def backend_of(module):
    return load_backend("flashinfer" if module == FLASHINFER else "flash-attn-fp8")


def assert_within_budget(backend, problem, results):
    outputs = {name: tensor[: problem.case.tokens].cpu().double().numpy() for name, tensor in results.items()}
    used = problem.used(outputs, parse_precision(backend.precision))
    assert max(shares.max() for shares in used.values()) <= 1, problem.case


def check_eager(backend, case, device):
    problem = AttentionProblem(case)
    result = as_function(backend)(**problem.arguments(device))
    assert_within_budget(backend, problem, {"out": result[0], "lse": result[1]} if case.lse else {"out": result})


def check_replayed(backend, case, device):
    """What was captured on a step of one key must serve steps with other lengths and less padding."""
    steps = [replace(case, requests=requests, lse=True) for requests in (((1, 1),), case.requests, ((1, 9), (2, 70)))]
    buffers, static, replay = Buffers(torch.device(device), static=True), {}, None
    for step in steps:
        problem = AttentionProblem(step)
        given = problem.arguments(device)
        tensors = {name: given[name] for name in ("q", "k_cache", "v_cache", "sinks", "k_scale", "v_scale")}
        for name, tensor in tensors.items():
            if tensor is not None:
                rows = {"q": 30, "k_cache": 40, "v_cache": 40}.get(name, len(tensor))
                static.setdefault(name, tensor.new_zeros(rows, *tensor.shape[1:]))[: len(tensor)] = tensor
        q, k = static["q"], static["k_cache"]
        spec = AttentionSpec(
            *(step.q_heads, step.kv_heads, step.dk, step.v_size, step.page_size, q.dtype, k.dtype, q.device),
            *(given["scale"], step.causal, step.window, None, step.softcap, step.sinks), return_lse=True,
        )  # fmt: skip
        lengths, table = np.zeros((2, 6), np.int32), np.zeros((6, 24), np.int32)
        lengths[:, : len(step.batch)] = np.transpose(step.batch)
        table[tuple(map(slice, problem.paging.table.shape))] = problem.paging.table
        plan = backend.plan(spec, Ragged(*lengths, table, len(q)), buffers)
        replay = replay or captured(lambda plan=plan: backend.run(plan, **static), device)
        assert_within_budget(backend, problem, dict(zip(("out", "lse"), replay(), strict=True)))


def captured(run, device):
    if device == "cpu":
        return run
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    return lambda: graph.replay() or results


def check_variant(backend, variant, device):
    case = replace(MIXED, page_size=backend.preferred_page_size, **VARIANTS[variant])
    check_eager(backend, case, device)
    check_replayed(backend, case, device)


@pytest.mark.parametrize(("module", "gpu", "declined"), LIBRARIES)
def test_adapter_on_a_stand_in(install, module, gpu, declined):
    install(module, gpu=gpu)
    for variant in VARIANTS:
        if variant in declined:
            with pytest.raises(NotImplementedError):
                check_variant(backend_of(module), variant, "cpu")
        else:
            check_variant(backend_of(module), variant, "cpu")


def test_calls_fit_the_published_signatures(install, monkeypatch, tmp_path):
    """FA2 and upstream FA3 have no wheels, so their functions are read from the source release."""
    release = "2.8.3.post2"
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation", "--retries=0"]
    environment = os.environ | {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"}
    done = subprocess.run(
        [*download, f"flash-attn=={release}"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    if done.returncode:
        pytest.skip(f"cannot download flash-attn: {done.stderr[-200:]}")
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        for module, folder, variants in ((FA2, "flash_attn", ["window"]), (FA3, "hopper", ["fp8", "mla"])):
            ((name, fake),) = vars(FAKES[module]).items()
            source = ast.parse(archive.extractfile(f"flash_attn-{release}/{folder}/flash_attn_interface.py").read())
            arguments = next(node.args for node in source.body if getattr(node, "name", "") == name)
            for argument in arguments.args:
                argument.annotation = None
            signature = inspect.signature(eval(f"lambda {ast.unparse(arguments)}: None", {}))
            assert arguments.kwarg is None and [each[0] for each in signature.parameters][:3] == ["q", "k", "v"]
            monkeypatch.setattr(FAKES[module], name, spy := Mock(wraps=fake))
            install(module)
            for variant in variants:
                check_variant(backend_of(module), variant, "cpu")
                signature.bind(*spy.call_args.args, **spy.call_args.kwargs)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA GPU")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["flash-attn-fp8", "flashinfer"])
def test_adapter_on_the_library(name, variant):
    try:
        check_variant(load_backend(name), variant, "cuda")
    except (ImportError, NotImplementedError) as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("module", [FA2, VLLM, FLASHINFER])
def test_engine_replays_padded_steps(install, module, tiny, prompts):
    install(module)
    backend, texts = backend_of(module), prompts(30, 3, 11)
    backend.ops = Ops()  # Triton's would switch its interpreter on
    runs = []
    for each in (backend, "torch"):
        with Engine(tiny["qwen2"], "cpu", "fp16", backend=each, graphs=True, pool_tokens=2048) as engine:
            runs.append(engine.generate(texts, max_tokens=4, temperature=0.0, ignore_eos=True))
            assert engine.replay.buckets and not engine.fallbacks
    assert [done.token_ids for done in runs[0]] == [done.token_ids for done in runs[1]]


@pytest.mark.parametrize("module", [FA2, FLASHINFER])
def test_idle_step(install, module):
    install(module)
    backend, nothing = backend_of(module), np.zeros(0, np.int32)
    plan = backend.plan(SPEC, Ragged(nothing, nothing, nothing.reshape(0, 1), 0), Buffers(SPEC.device))
    cache = torch.zeros(1, 16, 2, 64, dtype=torch.bfloat16)
    assert backend.run(plan, cache.new_zeros(0, 8, 64), cache, cache)[0].shape == (0, 8, 64)


def test_which_build_is_chosen(install, monkeypatch):
    install(FA2, VLLM, FA4)
    assert [FlashAttnBackend(version).library for version in (None, 2, 4)] == ["vLLM's FA3", "FA2", "FA4"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    install(FA3, FA4, gpu=10)
    assert FlashAttnBackend().library == "FA4"
    install(FA3, gpu=10)
    monkeypatch.setitem(sys.modules, FA2, SimpleNamespace())  # as FA4 leaves it
    with pytest.raises(ImportError, match=r"FA3: does not run on this GPU; .* has no flash_attn_varlen_func"):
        FlashAttnBackend()
    with pytest.raises(ValueError, match="must be 2, 3 or 4"):
        FlashAttnBackend(5)


def test_the_default_keeps_accuracy_and_compiles_nothing_slowly(install):
    install(FA2, FA4, FLASHINFER)
    assert default_backend("cuda:1") == "triton"
    install(VLLM)
    assert default_backend("cpu") == "torch"
    backend = load_backend(default_backend("cuda"))
    batch = Ragged(np.int32([1]), np.int32([1]), np.int32([[0]]), 1)
    specs = [SPEC, replace(SPEC, kv_dtype=torch.float8_e4m3fn), replace(SPEC, chunk=8), replace(SPEC, dk=320)]
    on_triton = [isinstance(backend.plan(spec, batch, Buffers(SPEC.device)), FlashPlan) for spec in specs]
    assert (on_triton, backend.precision) == ([False, True, True, True], "")


def test_fp8_arithmetic_is_declared_and_opt_in(install):
    install(FA3)
    fp8 = replace(SPEC, kv_dtype=torch.float8_e4m3fn)
    assert "flash-attn-fp8 opts in" in load_backend("flash-attn").unsupported(fp8)[0]
    assert [as_function(load_backend(name)).precision for name in ("flash-attn", "flash-attn-fp8")] == ["", "fp8"]


def test_survey(install):
    install(FA2, gpu=8)
    text = "\n".join(survey("cpu"))
    assert "On cpu the default is torch." in text and "flashinfer: not installed" in text
    assert "flash-attn: FA2, pages of 256, graphs\n  supports bf16, fp16, heads of 80," in text
    assert "declines pages of 1: FA2 needs a page size that is a multiple of 256" in text
    install(FA2, gpu=0)
    assert "flash-attn: does not run on cpu\n  it needs an NVIDIA GPU" in "\n".join(survey("cpu"))
    with pytest.raises(CannotRun, match="unknown device 'gpu'"):
        list(survey("gpu"))
