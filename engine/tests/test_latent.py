"""Latent attention's routes, and DeepSeek's published configs."""

import math
from collections import defaultdict

import numpy as np
import pytest
import torch

from trueup.tiny import write_tiny
from trueup_engine import Engine
from trueup_engine.backends import Buffers, FunctionBackend, Ragged, load_backend
from trueup_engine.errors import BadCheckpoint
from trueup_engine.families import parse_config
from trueup_engine.ops import sparse
from trueup_engine.parts.indexer import Reach
from trueup_engine.spec import Storage
from trueup_reference import load_model
from trueup_reference.families import read_decoder

CPU = torch.device("cpu")
YARN = {"beta_fast": 32, "beta_slow": 1, "factor": 40, "original_max_position_embeddings": 4096, "type": "yarn"}
# fmt: off
V2_LITE = {  # deepseek-ai/DeepSeek-V2-Lite-Chat
    "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2", "attention_bias": False,
    "attention_dropout": 0.0, "aux_loss_alpha": 0.001, "ep_size": 1, "first_k_dense_replace": 1, "hidden_act": "silu",
    "hidden_size": 2048, "initializer_range": 0.02, "intermediate_size": 10944, "kv_lora_rank": 512,
    "max_position_embeddings": 163840, "moe_intermediate_size": 1408, "moe_layer_freq": 1, "n_group": 1,
    "n_routed_experts": 64, "n_shared_experts": 2, "norm_topk_prob": False, "num_attention_heads": 16,
    "num_experts_per_tok": 6, "num_hidden_layers": 27, "num_key_value_heads": 16, "pretraining_tp": 1,
    "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-06,
    "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}, "rope_theta": 10000,
    "routed_scaling_factor": 1.0, "scoring_func": "softmax", "seq_aux": True, "tie_word_embeddings": False,
    "topk_group": 1, "topk_method": "greedy", "v_head_dim": 128, "vocab_size": 102400,
}
V2 = V2_LITE | {  # deepseek-ai/DeepSeek-V2
    "hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536, "n_group": 8,
    "n_routed_experts": 160, "num_attention_heads": 128, "num_hidden_layers": 60, "num_key_value_heads": 128,
    "q_lora_rank": 1536, "routed_scaling_factor": 16.0, "topk_group": 3, "topk_method": "group_limited_greedy",
}
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
V3 = V2 | {  # deepseek-ai/DeepSeek-V3
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "first_k_dense_replace": 3,
    "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048, "n_routed_experts": 256,
    "n_shared_experts": 1, "norm_topk_prob": True, "num_experts_per_tok": 8, "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1, "quantization_config": FP8, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid",
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "topk_group": 4, "topk_method": "noaux_tc",
    "vocab_size": 129280,
}
V32 = V3 | {  # deepseek-ai/DeepSeek-V3.2
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "index_head_dim": 128,
    "index_n_heads": 64, "index_topk": 2048, "quantization_config": FP8 | {"scale_fmt": "ue8m0"},
}
K2 = V3 | {  # moonshotai/Kimi-K2-Instruct
    "model_type": "kimi_k2", "first_k_dense_replace": 1, "max_position_embeddings": 131072, "n_group": 1,
    "n_routed_experts": 384, "num_attention_heads": 64, "num_key_value_heads": 64, "num_nextn_predict_layers": 0,
    "rope_scaling": V3["rope_scaling"] | {"beta_fast": 1.0, "beta_slow": 1.0, "factor": 32.0}, "rope_theta": 50000.0,
    "routed_scaling_factor": 2.827, "topk_group": 1, "vocab_size": 163840,
}
# fmt: on


@pytest.mark.parametrize(
    ("config", "billions"), [(V2_LITE, 15.7), (V2, 235.7), (V3, 671.0), (V32, 671.9), (K2, 1026.4)]
)
def test_published_configs(config, billions):
    spec, decoder = parse_config(config), read_decoder(config)
    assert sum(map(math.prod, decoder.shapes().values())) / 1e9 == pytest.approx(billions, abs=0.05)
    mixer, reference = spec.layers[0].mixer, decoder.layers[0][0].body
    scale = (1 + 0.1 * config["rope_scaling"]["mscale"] * math.log(config["rope_scaling"]["factor"])) ** 2 / math.sqrt(
        192
    )
    assert [mixer.scale, reference.scale, mixer.rope.factor] == pytest.approx([scale, scale, 1])
    assert mixer.rope.inv_freq == pytest.approx(reference.rotary.inv_freq)
    assert (mixer.state.shapes, mixer.state.unquantised) == (((1, 576),), ((1, 128),) * (config is V32))
    assert spec.unused == decoder.unused == ("model.layers.61.",) * config.get("num_nextn_predict_layers", 0)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_key_value_heads", 8),
        ("q_lora_rank", None),
        ("index_head_dim", 32),
        ("index_topk", 0),
        ("first_k_dense_replace", -1),
        ("mlp_bias", True),
        ("indexer_rope_interleave", True),
        ("layer_types", ["full_attention"] * 61),
    ],
)
def test_settings_that_are_not_implemented_are_refused(key, value):
    with pytest.raises(BadCheckpoint, match=key):
        parse_config(V32 | {key: value})
    with pytest.raises(ValueError, match=key):
        read_decoder(V32 | {key: value})


def plan_of(config, q_lens, kv_lens, *, static=False, tree_mask=None, backend=None):
    table = np.arange(len(q_lens) * 2048, dtype=np.int32).reshape(len(q_lens), -1)
    batch = Ragged(np.array(q_lens, np.int32), np.array(kv_lens, np.int32), table, sum(q_lens), tree_mask)
    backend = backend or load_backend("torch")
    backend.plan = lambda spec, batch, buffers: batch
    buffers = defaultdict(lambda: Buffers(CPU, static=static))
    storage = Storage(64, torch.bfloat16, torch.bfloat16, CPU, step_tokens=8192)
    return parse_config(config).layers[0].mixer.plan(storage, backend, batch, buffers)


def test_each_request_takes_the_cheaper_route_and_expansions_are_bounded():
    plan = plan_of(V3, [1, 3000, 20, 600, 500, 1], [90_000, 103_000, 50_020, 600, 1524, 7])
    assert plan.absorbed.q_lens.tolist() == [1, 20, 1]
    assert plan.absorbed_rows.tolist() == [0, *range(3001, 3021), 4121]
    long, short = plan.expansions
    assert (long.rows, short.rows) == (slice(1, 3001), slice(3021, 4121))
    assert [len(pages) for pages, _ in long.pieces] == [74] + [64] * 24
    assert sorted(torch.cat([pages for pages, _ in long.pieces]).tolist()) == list(range(2048, 2048 + 1610))
    assert [batch.kv_lens.tolist() for _, batch in short.pieces] == [[600, 1524]]


def test_graphs_trees_and_requests_past_top_k_are_absorbed():
    assert plan_of(V3, [600], [600]).expansions
    assert not plan_of(V3, [600], [600], static=True).expansions
    assert not plan_of(V3, [600], [600], tree_mask=np.tri(600, dtype=bool)).expansions
    assert [each.rows for each in plan_of(V32, [600, 600], [2049, 2048]).expansions] == [slice(600, 1200)]


def test_a_kernel_without_an_lse_gets_every_request_absorbed():
    plain = FunctionBackend(lambda q, k_cache, v_cache, page_table, q_lens, kv_lens, scale: None)
    assert plan_of(V3, [1, 600], [9, 600], backend=plain).absorbed.q_lens.tolist() == [1, 600]


def test_a_node_of_a_tree_chooses_among_the_prefix_and_its_ancestors():
    mask = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1], [1, 1, 1], [1, 1, 1]], bool)  # junk in the last two rows
    lengths = np.array([[3, 1, 0], [5, 3, 0]], np.int32)
    reach = Reach.of(Ragged(*lengths, np.zeros((3, 1), np.int32), 5, mask), Buffers(CPU))
    chosen = sparse.index_topk(torch.ones(5, 1, 4), torch.ones(5, 1), torch.ones(1, 8, 1, 4), top_k=4, **vars(reach))
    assert [set(row) - {-1} for row in chosen.tolist()] == [{0, 1, 2}, {0, 1, 2, 3}, {0, 1, 2, 4}, {0, 1, 2}, set()]


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
@pytest.mark.parametrize(
    "options", [{"step_tokens": 14, "page_size": 3}, {"step_tokens": 5, "graphs": True, "graph_tokens": 5}, {}]
)
def test_every_route_gives_the_references_logits(family, options, tmp_path):
    """Many chunks; several tokens under static buffers; and several prompts in one expansion."""
    folder, random = write_tiny(family, tmp_path), np.random.default_rng(0)
    prompts = [random.integers(256, size=length).tolist() for length in (3, 61, 16, 22, 15)]
    with Engine(folder, "cpu", **options) as engine:
        completions = engine.generate(prompts, max_tokens=3, ignore_eos=True, logits_from=0)
    fed = [prompt + each.token_ids[:-1] for prompt, each in zip(prompts, completions, strict=True)]
    for completion, right in zip(completions, load_model(folder).logits_of_each(fed), strict=True):
        assert np.abs(completion.logits.numpy() - right).max() < 1e-4


def test_the_sparse_kernels_compile_for_hopper(errors_of):
    assert not errors_of("compile_sparse.py")
