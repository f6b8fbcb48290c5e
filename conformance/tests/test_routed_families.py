"""GLM-4-MoE, Bailing MoE, gpt-oss and Llama 4: published configs, refusals, and planted faults."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from trueup.engine_faults.attention_variants import FAULTS
from trueup.tiny import FAMILIES, write_tiny
from trueup.tiny.quantising import quantise
from trueup.verifying.checks import verify_here
from trueup.verifying.driving import Driver
from trueup.verifying.plan import Plan
from trueup_engine import Engine, EngineError
from trueup_engine.families import parse_config
from trueup_reference import ModelError, load_model
from trueup_reference.families import read_decoder


def settings(text, **nested):
    return {key: json.loads(value) for key, value in (pair.split("=") for pair in text.split())} | nested


UNQUANTISED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
SCOUT = settings(
    """model_type="llama4_text" attention_bias=false attention_chunk_size=8192 attention_dropout=0.0 attn_scale=0.1
    attn_temperature_tuning=4 floor_scale=8192 for_llm_compressor=false head_dim=128 hidden_act="silu" hidden_size=5120
    interleave_moe_layer_step=1 intermediate_size=8192 intermediate_size_mlp=16384 max_position_embeddings=262144
    num_attention_heads=40 num_experts_per_tok=1 num_hidden_layers=48 num_key_value_heads=8 num_local_experts=16
    output_router_logits=false rms_norm_eps=1e-5 rope_theta=500000.0 router_aux_loss_coef=0.001 router_jitter_noise=0.0
    use_qk_norm=true vocab_size=202048""",
    moe_layers=list(range(48)),
    no_rope_layers=[1, 1, 1, 0] * 12,
    rope_scaling=settings(
        'rope_type="llama3" factor=8.0 high_freq_factor=4.0 low_freq_factor=1.0 original_max_position_embeddings=8192'
    ),
)
# With the billions of parameters that its language model has, less any draft layer.
PUBLISHED = {
    "zai-org/GLM-4.5-Air": (
        106.9,
        settings(
            """architectures=["Glm4MoeForCausalLM"] model_type="glm4_moe" attention_bias=true attention_dropout=0.0
            head_dim=128 hidden_act="silu" hidden_size=4096 partial_rotary_factor=0.5 intermediate_size=10944
            max_position_embeddings=131072 moe_intermediate_size=1408 norm_topk_prob=true num_attention_heads=96
            n_group=1 topk_group=1 n_routed_experts=128 n_shared_experts=1 routed_scaling_factor=1.0
            num_experts_per_tok=8 first_k_dense_replace=1 num_hidden_layers=46 num_key_value_heads=8 rms_norm_eps=1e-5
            rope_scaling=null rope_theta=1000000 num_nextn_predict_layers=1 tie_word_embeddings=false use_qk_norm=false
            vocab_size=151552"""
        ),
    ),
    "inclusionAI/Ling-lite-1.5": (
        16.8,
        settings(
            """architectures=["BailingMoeForCausalLM"] model_type="bailing_moe" attention_dropout=0.0
            first_k_dense_replace=0 hidden_act="silu" hidden_size=2048 intermediate_size=1408
            max_position_embeddings=32768 moe_intermediate_size=1408 num_experts=64 num_shared_experts=2
            norm_topk_prob=true num_attention_heads=16 num_experts_per_tok=6 num_hidden_layers=28 num_key_value_heads=4
            pretraining_tp=1 rms_norm_eps=1e-6 rope_scaling=null rope_theta=600000 tie_word_embeddings=false
            use_bias=false use_qkv_bias=false vocab_size=126464 output_router_logits=false embedding_dropout=0.0
            norm_head=false norm_softmax=false output_dropout=0.0"""
        ),
    ),
    "inclusionAI/Ling-mini-2.0": (
        16.3,
        settings(
            """architectures=["BailingMoeV2ForCausalLM"] model_type="bailing_moe" num_hidden_layers=20 hidden_size=2048
            intermediate_size=5120 first_k_dense_replace=1 moe_intermediate_size=512 num_shared_experts=1
            moe_shared_expert_intermediate_size=512 num_experts=256 num_experts_per_tok=8 n_group=8 topk_group=4
            norm_topk_prob=true routed_scaling_factor=2.5 score_function="sigmoid" moe_router_enable_expert_bias=true
            router_dtype="fp32" num_attention_heads=16 num_key_value_heads=4 head_dim=128 use_qk_norm=true
            partial_rotary_factor=0.5 rope_theta=600000 hidden_act="silu" rms_norm_eps=1e-6 tie_word_embeddings=false
            use_bias=false use_qkv_bias=false vocab_size=157184 max_position_embeddings=32768"""
        ),
    ),
    "openai/gpt-oss-20b": (
        20.9,
        settings(
            """architectures=["GptOssForCausalLM"] model_type="gpt_oss" attention_bias=true attention_dropout=0.0
            experts_per_token=4 head_dim=64 hidden_act="silu" hidden_size=2880 initial_context_length=4096
            intermediate_size=2880 max_position_embeddings=131072 num_attention_heads=64 num_experts_per_tok=4
            num_hidden_layers=24 num_key_value_heads=8 num_local_experts=32 output_router_logits=false rms_norm_eps=1e-5
            rope_theta=150000 router_aux_loss_coef=0.9 sliding_window=128 swiglu_limit=7.0 tie_word_embeddings=false
            vocab_size=201088""",
            layer_types=["sliding_attention", "full_attention"] * 12,
            rope_scaling=settings(
                """rope_type="yarn" beta_fast=32.0 beta_slow=1.0 factor=32.0 original_max_position_embeddings=4096
                truncate=false"""
            ),
            quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": UNQUANTISED},
        ),
    ),
    "meta-llama/Llama-4-Scout-17B-16E": (
        107.8,
        settings(
            """architectures=["Llama4ForConditionalGeneration"] model_type="llama4" boi_token_index=200080
            eoi_token_index=200081 image_token_index=200092 tie_word_embeddings=false""",
            text_config=SCOUT,
            vision_config=settings('model_type="llama4_vision_model" hidden_size=1408 num_hidden_layers=34'),
        ),
    ),
}


@pytest.mark.parametrize(("billions", "config"), PUBLISHED.values(), ids=PUBLISHED)
def test_published_configs(billions, config):
    spec, decoder = parse_config(config), read_decoder(config)
    assert round(sum(map(math.prod, decoder.shapes().values())) / 1e9, 1) == billions
    assert spec.unused == decoder.unused
    for layer, (first, _) in zip(spec.layers, decoder.layers, strict=True):
        ours, right = layer.mixer, first.body
        assert (ours.window, ours.chunk, ours.temperature) == (right.window, right.chunk, right.temperature)
        assert (ours.rope.inv_freq if ours.rope else ()) == pytest.approx(right.rotary.inv_freq if right.rotary else ())


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("glm4_moe", "n_shared_experts", -1),
        ("glm4_moe", "num_nextn_predict_layers", 10**9),
        ("bailing_moe", "architectures", None),
        ("bailing_moe", "norm_head", True),
        ("bailing_moe", "norm_topk_prob", False),
        ("bailing_moe", "score_function", "softmax"),
        ("bailing_moe", "rope_theta", None),
        ("bailing_moe", "rotary_dim", 8),
        ("bailing_moe", "use_sliding_window", True),
        ("gpt_oss", "rope_parameters", None),
        ("gpt_oss", "sliding_window", None),
        ("gpt_oss", "layer_types", ["chunked_attention"] * 2),
        ("llama4", "no_rope_layers", [1]),
        ("llama4", "attn_temperature_tuning", "yes"),
        ("llama4", "moe_layers", ["first"]),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, key, value):
    for read, error in ((parse_config, EngineError), (read_decoder, ModelError)):
        with pytest.raises(error, match=key.replace("rotary_dim", "partial_rotary_factor")):
            read({**FAMILIES[family].config, key: value})


def test_llama4_as_published_and_the_first_bailing_verify(tmp_path):
    llama = write_tiny("llama4", tmp_path / "llama")
    tensors = {f"language_model.{name}": each for name, each in load_file(llama / "model.safetensors").items()}
    tensors["vision_model.class_embedding"] = tensors["language_model.model.norm.weight"].copy()
    save_file(tensors, llama / "model.safetensors")
    text = json.loads((llama / "config.json").read_text())
    (llama / "config.json").write_text(json.dumps({"model_type": "llama4", "text_config": text}))

    newer = "use_qk_norm n_group topk_group score_function moe_router_enable_expert_bias routed_scaling_factor"
    absent = dict.fromkeys([*newer.split(), "partial_rotary_factor"], ...)
    bailing = write_tiny("bailing_moe", tmp_path / "bailing", architectures=["BailingMoeForCausalLM"], **absent)
    for folder in (llama, bailing):
        assert verify_here(Plan(str(folder), "cpu", "fp32", tokens=40)).verdict == "pass"


def test_llama4_under_compressed_tensors_has_a_module_for_each_expert(tmp_path):
    folder, twin = (write_tiny("llama4", tmp_path / name) for name in ("stored", "meant"))
    tensors, experts = load_file(folder / "model.safetensors"), "model.layers.0.feed_forward.experts"
    gates, ups = np.split(tensors.pop(f"{experts}.gate_up_proj"), 2, axis=2)
    for leaf, stack in {"gate": gates, "up": ups, "down": tensors.pop(f"{experts}.down_proj")}.items():
        tensors |= {f"{experts}.{index}.{leaf}_proj.weight": each.T for index, each in enumerate(stack)}
    settings = FAMILIES["llama-fp8-channel"].config["quantization_config"]
    stored, meant = quantise(tensors, settings, 0)
    save_file({f"language_model.{name}": each for name, each in stored.items()}, folder / "model.safetensors")
    config = {"model_type": "llama4", "text_config": dict(FAMILIES["llama4"].config), "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))

    def fused(*leaves):
        rows = ([meant.pop(f"{experts}.{index}.{leaf}_proj.weight") for leaf in leaves] for index in range(len(ups)))
        return np.stack([np.concatenate(each).T for each in rows])

    meant |= {f"{experts}.gate_up_proj": fused("gate", "up"), f"{experts}.down_proj": fused("down")}
    save_file({name: np.ascontiguousarray(each) for name, each in meant.items()}, twin / "model.safetensors")
    assert np.abs(load_model(folder).logits(range(30)) - load_model(twin).logits(range(30))).max() < 1e-10
    assert verify_here(Plan(str(folder), "cpu", "fp32", tokens=24)).verdict == "pass"


@pytest.mark.parametrize(
    ("family", "tokens", "page_size"),
    [("llama4", 60, 16), ("falcon_h1", 40, 16), ("falcon_h1", 72, 16), ("falcon_h1", 24, 5)],
)
def test_the_workload_reaches_chunk_edges_and_snapshots(family, tokens, page_size, tmp_path):
    driver = Driver.of(Plan("", "cpu", page_size=page_size, tokens=tokens), write_tiny(family, tmp_path), Engine)
    with driver.open("fp32", None) as engine, pytest.raises(StopIteration) as ended:
        steps = driver.send(engine, "a run")
        while True:
            next(steps)
    runs = {each.name: each for each in ended.value.value.values()}
    if family == "llama4":
        edge = runs["the request at a chunk's edge"]
        assert 24 < edge.cached < edge.prompt_length < 48 < len(edge.tokens)
    else:
        assert runs["the request with a cached prefix"].cached == (tokens - 1) // page_size * page_size


CAUSES = {
    "sinks-dropped": "the sinks are ignored",
    "sinks-scaled": "scaled like scores",
    "sinks-in-bf16": "read as float32",
    "sinks-by-kv-head": "of its KV head",
    "window-without-query": "one key too short",
    "chunk-as-window": "slides a window of 24",
    "chunk-ignored": "the chunks are ignored",
    "temperature-dropped": "does not run it",
    "temperature-late": "At position 5 ",
    "rope-in-every-layer": "the wiring is wrong",
    "rope-halves": "it pairs the two halves",
    "unit-norm-skipped": "does not run it",
    "partial-rope-at-end": "values are wrong",
    "fused-qkv-by-group": "its weights or its arithmetic",
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_is_located_and_named(fault):
    summary = fault.detect().findings[0].summary
    assert summary.startswith(f"layer {fault.layer}, {fault.op}:") and CAUSES[fault.name] in summary
