"""Every layout on disk, read by the engine and by the reference, against the weights that its writer meant."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from trueup.tiny import FAMILIES, write_tiny, write_twin
from trueup_engine import BadCheckpoint, Engine
from trueup_engine.checkpoint import TensorFiles
from trueup_engine.families import parse_config
from trueup_engine.groups import Share
from trueup_engine.layers import Linear
from trueup_engine.ops import Ops
from trueup_engine.ops.quantised import QuantisedMatrix, dense
from trueup_engine.spec import Storage
from trueup_engine.weights import Weights
from trueup_reference import ModelError, load_model

CPU, LAYER = torch.device("cpu"), "model.layers.1."
DOWN, ATTENTION = LAYER + "mlp.down_proj", LAYER + "self_attn"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}


def compressed(stored, bits, kind, strategy, **others):
    weights = {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True, **others}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": f"{stored}-quantized", "config_groups": groups}


LAYOUTS = {
    "fp8-tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "int8-block": {"quant_method": "blockwise_int8", "weight_block_size": [48, 64]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
    "gptq": GPTQ | {"sym": True},
    "gptq-v2-rows": GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1},
    "gptq-desc-act": GPTQ | {"desc_act": True},
    "gptq-desc-act-ragged": GPTQ | {"desc_act": True, "group_size": 128},
    "compressed-tensor": compressed("float", 8, "float", "tensor"),
    "compressed-block": compressed("float", 8, "float", "block", block_structure=[128, 128]),
    "compressed-int8": compressed("int", 8, "int", "channel"),
    "compressed-int4": compressed("pack", 4, "int", "group", group_size=32),
    "compressed-int4-zeros": compressed("pack", 4, "int", "group", group_size=64, symmetric=False),
}


def weights_of(folder, kv_dtype=torch.float32):
    spec = parse_config(json.loads((folder / "config.json").read_text()))
    storage = Storage(16, torch.float32, kv_dtype, CPU)
    return Weights(TensorFiles(folder, CPU, torch.float32), spec, storage, lambda weight: weight, layer=1)


def edited(folder, changes):
    """A change is a tensor, None to remove one, or a function of the old one."""
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: change(tensors[name]) if callable(change) else change for name, change in changes.items()}
    kept = {name: tensor.clone().contiguous() for name, tensor in tensors.items() if tensor is not None}
    (folder / "model.safetensors").unlink()
    save_file(kept, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_share_of_a_layout_is_what_the_writer_meant(layout, tmp_path):
    folder = write_tiny("qwen2", tmp_path / "stored", quantization_config=LAYOUTS[layout])
    meant = load_model(write_twin("qwen2", tmp_path / "meant", quantization_config=LAYOUTS[layout])).tensors
    reference = load_model(folder).tensors
    assert reference.shapes == meant.shapes and len(reference.quantised) == 14
    assert all(np.array_equal(reference.read(name), meant.read(name)) for name in meant.shapes)

    def through(matrix, inputs):
        assert isinstance(matrix, QuantisedMatrix)
        product = Linear(1, "", matrix, None).product(torch.eye(inputs), Ops()).T
        assert torch.equal(product, matrix.dequantised(torch.float32))
        return product.numpy()

    weights, down = weights_of(folder), meant.read(f"{DOWN}.weight").astype(np.float32)
    for start, stop in ((0, 192), (48, 96), (96, 192), (37, 150), (191, 192)):
        matrix = weights.matrix("down_proj", [128], Share(start, stop, 192))
        assert np.array_equal(through(matrix, stop - start), down[:, start:stop])
        both = [meant.read(f"{LAYER}mlp.{each}_proj.weight")[start:stop] for each in ("gate", "up")]
        matrix = weights.matrix("gate_up_proj", [Share(start, stop, 192)] * 2, 128)
        assert np.array_equal(through(matrix, 128), np.concatenate(both).astype(np.float32))
    assert Engine(folder, "cpu").spec.quantisation  # which leaves no tensor unread


def test_any_share_of_mxfp4_experts_is_what_the_writer_meant(tmp_path):
    meant = load_model(write_twin("gpt_oss-mxfp4", tmp_path / "meant")).tensors
    up, down = (meant.read(f"{LAYER}mlp.experts.{name}_proj") for name in ("gate_up", "down"))
    experts, width, hidden = down.shape
    for folder in (write_tiny("gpt_oss-mxfp4", tmp_path / "stored"), tmp_path / "meant"):
        weights = weights_of(folder)
        for start, stop in ((0, width), (16, 48), (5, 40)):
            some, share = Share(1, 3, experts), Share(start, stop, width)
            matrix = weights.fused_experts("experts_down", some, [hidden], share)
            assert isinstance(matrix, QuantisedMatrix) == (folder.name == "stored")
            assert np.array_equal(dense(matrix, torch.float32).mT, down[1:3, start:stop])
            matrix = weights.fused_experts("experts_up", some, [share] * 2, hidden, interleaved=True)
            halves = [up[1:3, :, first::2][..., start:stop] for first in (0, 1)]
            assert np.array_equal(dense(matrix, torch.float32).mT, np.concatenate(halves, -1))


@pytest.mark.parametrize(
    ("layout", "stored", "row", "column", "meant"),
    [
        ("awq", {"qweight": (192, 16), "qzeros": (3, 16), "scales": (3, 128)}, slice(8), 0, [-2, 2, -1, 3, 0, 4, 1, 5]),
        ("gptq", {"qweight": (24, 128), "qzeros": (3, 16), "scales": (3, 128)}, 0, slice(8), range(-3, 5)),
    ],
)
def test_words_mean_what_autoawq_and_autogptq_take_them_for(layout, stored, row, column, meant, tmp_path):
    fills = {"qweight": 0x76543210, "qzeros": 0x22222222, "scales": 1}
    changes = {f"{DOWN}.{leaf}": lambda old, leaf=leaf: torch.full_like(old, fills[leaf]) for leaf in stored}
    folder = edited(write_tiny("qwen2", tmp_path, quantization_config=LAYOUTS[layout]), changes)
    tensors = load_file(folder / "model.safetensors")
    assert {leaf: tensors[f"{DOWN}.{leaf}"].shape for leaf in stored} == stored
    for weight in (
        load_model(folder).tensors.read(f"{DOWN}.weight"),
        weights_of(folder).dense("down_proj", [128], 192),
    ):
        assert weight[row, column].tolist() == list(meant)


def test_a_projection_fused_with_an_unquantised_one_is_dequantised(tmp_path):
    settings = LAYOUTS["awq"] | {"modules_to_not_convert": [f"{ATTENTION}.k_proj"]}
    folder = write_tiny("qwen2", tmp_path, quantization_config=settings)
    assert isinstance(weights_of(folder).matrix("qkv_proj", [128, 64, 64], 128), torch.Tensor)
    reference = load_model(folder).tensors
    wanted = np.concatenate([reference.read(f"{ATTENTION}.{each}_proj.weight") for each in "qkv"])
    assert np.array_equal(weights_of(folder).dense("qkv_proj", [128, 64, 64], 128), wanted)


@pytest.mark.parametrize("algorithm", ["FP8", None])
def test_modelopt_may_describe_itself_in_a_file_of_its_own(algorithm, tmp_path):
    settings = {"quantization_config": LAYOUTS["modelopt"]} if algorithm else {}
    folder = edited(write_tiny("llama", tmp_path, **settings), {f"{ATTENTION}.kv_scale": torch.tensor(0.5)})
    wanted = load_model(folder).logits([5, 6, 7])
    (folder / "config.json").write_text(json.dumps(dict(FAMILIES["llama"].config)))
    apart = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": apart}))
    assert np.array_equal(load_model(folder).logits([5, 6, 7]), wanted)
    with Engine(folder, "cpu") as engine:
        engine.update_weights(folder)
        assert bool(engine.spec.quantisation) == bool(algorithm)
        assert np.abs(engine.logits([[5, 6, 7]])[0].numpy() - wanted).max() < 1e-4


def test_autogptq_may_save_an_empty_bias(tmp_path):
    folder = edited(write_tiny("qwen2-gptq", tmp_path), {f"{DOWN}.bias": torch.zeros(128).half()})
    assert Engine(folder, "cpu").spec.quantisation and load_model(folder).tensors.quantised


@pytest.mark.parametrize(
    "names",
    [
        ("k_scale", "v_scale"),
        ("k_proj.k_scale", "v_proj.v_scale"),
        ("k_proj.output_scale", "v_proj.output_scale"),
        ("kv_scale",),
    ],
)
def test_cache_scales_under_each_name(names, tmp_path):
    scales = {f"{ATTENTION}.{name}": torch.tensor([scale]) for name, scale in zip(names, (0.5, 3.0), strict=False)}
    folder = edited(write_tiny("llama", tmp_path), scales | {f"{ATTENTION}.q_scale": torch.tensor(2.0)})
    wanted = (0.5, 3 if len(names) == 2 else 0.5)
    assert load_model(folder).tensors.cache_scales(LAYER) == wanted
    assert [each.tolist() for each in weights_of(folder, torch.float8_e4m3fn).cache_scales(1)] == [[s] for s in wanted]
    assert weights_of(folder, torch.bfloat16).cache_scales(1) == (None, None)
    assert Engine(folder, "cpu").spec.quantisation is None


def not_a_number(old):
    return torch.full(old.shape, torch.nan).to(old.dtype)


@pytest.mark.parametrize(
    ("family", "name", "change"),
    [
        ("qwen3-fp8-block", f"{DOWN}.weight_scale_inv", lambda old: old[:1]),
        ("qwen3-fp8-block", f"{DOWN}.weight_scale_inv", not_a_number),
        ("qwen3-fp8-block", f"{DOWN}.weight", not_a_number),
        ("qwen3-fp8-block", f"{DOWN}.weight", lambda old: old.view(torch.int8)),
        ("qwen3-fp8-block", f"{DOWN}.weight", lambda old: old.view(torch.float8_e5m2)),
        ("qwen3-fp8-block", f"{DOWN}.weight", lambda old: old.float()),  # its scale would be dropped
        ("llama-fp8-channel", f"{DOWN}.weight_scale", None),
        ("llama-fp8-channel", f"{DOWN}.weight_zero_point", torch.ones(128, 1)),
        ("llama-fp8-channel", f"{ATTENTION}.k_scale", torch.tensor(0.0)),
        ("llama-fp8-channel", f"{ATTENTION}.k_scale", torch.ones(2)),
        ("llama-fp8-channel", f"{ATTENTION}.kv_scale", torch.ones(1)),
        ("llama-awq", f"{DOWN}.qzeros", None),
        ("llama-awq", f"{DOWN}.scales", lambda old: old.T),
        ("llama-awq", f"{DOWN}.weight", torch.ones(128, 192)),
        ("qwen2-gptq", f"{DOWN}.g_idx", lambda old: old + 1),
        ("qwen2-gptq", f"{DOWN}.bias", torch.ones(128)),
        ("gpt_oss-mxfp4", f"{LAYER}mlp.experts.down_proj_scales", lambda old: old | 255),
        ("gpt_oss-mxfp4", f"{LAYER}mlp.experts.down_proj_blocks", lambda old: old[..., :8]),
    ],
)
def test_a_bad_tensor_is_refused_by_name(family, name, change, tmp_path):
    folder = edited(write_tiny(family, tmp_path), {name: change})
    with pytest.raises(BadCheckpoint, match=name):
        Engine(folder, "cpu")
    with pytest.raises(ModelError, match=name):
        load_model(folder).logits([1])


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo"),
        ({"quant_algo": "MIXED_PRECISION"}, "quant_algo"),
        ({"quant_method": ["fp8"]}, "quant_method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        (LAYOUTS["awq"] | {"version": "gemv"}, "version"),
        (GPTQ | {"bits": 3}, "bits"),
        (GPTQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "dynamic"),
        (compressed("nvfp4-pack", 4, "float", "tensor_group"), "format"),
        (compressed("int", 8, "int", "channel", symmetric=False), "symmetric"),
        (LAYOUTS["compressed-int8"] | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (LAYOUTS["compressed-int8"] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "format"),
        (LAYOUTS["compressed-int8"] | {"kv_cache_scheme": {"type": "int"}}, "type"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(settings, key, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**FAMILIES["llama"].config, "quantization_config": settings}))
    with pytest.raises(BadCheckpoint, match=f"quantization_config.*{key}"):
        Engine(tmp_path, "cpu")
    with pytest.raises(ModelError, match=key):
        load_model(tmp_path)


def test_experts_with_desc_act_are_refused(tmp_path):
    with pytest.raises(BadCheckpoint, match=r"experts\.0\.gate_proj.*desc_act"):
        Engine(write_tiny("qwen3_moe", tmp_path, quantization_config=LAYOUTS["gptq-desc-act"]), "cpu")


@pytest.mark.parametrize(
    ("settings", "meaning"),
    [
        pytest.param(
            '{"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}',
            ("e4m3", (128, 128)),
            id="DeepSeek-V3",
        ),
        pytest.param(
            '{"activation_scheme": "dynamic", "quant_method": "blockwise_int8", "weight_block_size": [128, 128]}',
            ("int8", (128, 128)),
            id="DeepSeek-R1-Block-INT8",
        ),
        pytest.param(
            '{"bits": 4, "group_size": 128, "quant_method": "awq", "version": "gemm", "zero_point": true}',
            ("uint4", (1, 128)),
            id="AutoAWQ",
        ),
        pytest.param(
            """{"batch_size": 1, "bits": 4, "block_name_to_quantize": null, "cache_block_outputs": true,
            "damp_percent": 0.01, "desc_act": false, "exllama_config": {"version": 1}, "group_size": 128,
            "modules_in_block_to_quantize": null, "quant_method": "gptq", "sym": true, "true_sequential": true,
            "use_cuda_fp16": false, "use_exllama": true}""",
            ("uint4", (1, 128)),
            id="Qwen2.5-Coder-1.5B-Instruct-GPTQ-Int4",
        ),
        pytest.param(
            """{"modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router",
            "model.embed_tokens", "lm_head"], "quant_method": "mxfp4"}""",
            ("e2m1", (1, 32)),
            id="gpt-oss-120b",
        ),
    ],
)
def test_published_settings_parse(settings, meaning, tmp_path):
    config = {**FAMILIES["llama"].config, "quantization_config": json.loads(settings)}
    scheme = parse_config(config).quantisation
    assert (scheme.encoding, scheme.block) == meaning
    (write_tiny("llama", tmp_path) / "config.json").write_text(json.dumps(config))
    assert not load_model(tmp_path).tensors.quantised  # every module is left as it was


def test_on_hopper_weights_are_dequantised_in_registers_and_all_loads_are_pipelined(errors_of):
    pytest.importorskip("triton")
    assert not errors_of("compile_quantised.py")
