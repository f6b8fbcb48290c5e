"""A server that rounds the activations of quantised projections to 8 bits, as vLLM and SGLang do."""

import torch

from trueup.engine_faults.layers import FAULTS
from trueup.tiny import write_tiny
from trueup_engine.layers import Linear
from trueup_engine.ops.quantised import QuantisedMatrix
from trueup_engine.parts.experts import Experts


def round_activations(monkeypatch, int8):
    def rounded(x):
        scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / (127 if int8 else 448)
        codes = (x / scale).round() if int8 else (x / scale).to(torch.float8_e4m3fn).float()
        return (codes * scale).to(x.dtype)

    def linear(self, x, ops, plain=Linear.product):
        return plain(self, rounded(x) if isinstance(self.weight, QuantisedMatrix) else x, ops)

    def experts(self, x, *others, plain=Experts.product):
        return plain(self, rounded(x), *others)

    monkeypatch.setattr(Linear, "product", linear)
    monkeypatch.setattr(Experts, "product", experts)


def test_it_fails_with_advice_and_passes_once_declared(served, judged, tmp_path, monkeypatch):
    round_activations(monkeypatch, int8=False)
    with served(write_tiny("qwen3-fp8-block", tmp_path), "bf16") as url:
        plain, declared = (judged(tmp_path, url, dtype="bf16", precision=each) for each in ("", "w8a8-fp8"))
    assert plain.verdict == "fail" and any("--precision w8a8-fp8" in note for note in plain.notes)
    assert (declared.verdict, declared.precision) == ("pass", ("w8a8-fp8",))


def test_int8_experts_pass_once_declared(served, judged, tmp_path, monkeypatch):
    round_activations(monkeypatch, int8=True)
    with served(write_tiny("qwen3_moe-int8-block", tmp_path), "fp16") as url:
        assert judged(tmp_path, url, dtype="fp16", precision="w8a8-int8").verdict == "pass"


def test_a_fault_still_fails_once_it_is_declared(served, judged, tmp_path, monkeypatch):
    round_activations(monkeypatch, int8=False)
    fault = next(each for each in FAULTS if each.name == "rope-layout")
    folder = write_tiny(fault.family, tmp_path, quantization_config={"quant_method": "fp8"})
    with served(folder, "bf16", fault.engine) as url:
        result = judged(folder, url, dtype="bf16", precision="w8a8-fp8")
    assert result.verdict == "fail" and not any("--precision" in note for note in result.notes)
