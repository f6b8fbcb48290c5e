"""`trueup compare`, on transformers' models."""

import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import trueup
from trueup.cli import build_app
from trueup.draws import Draws
from trueup.errors import CannotRun
from trueup.reproducers import read_reproducer, replay
from trueup.tiny import write_tiny

transformers = pytest.importorskip("transformers")

IDS = torch.from_numpy(Draws(0, "dump").integers(256, 1, 30))
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def load(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def recorded(folder, model, new_tokens=0):
    with trueup.record_dump(model, folder / "dump.safetensors"):
        if new_tokens:
            model.generate(IDS, max_new_tokens=new_tokens, min_new_tokens=new_tokens, do_sample=False)
        else:
            model(IDS)
    return folder / "dump.safetensors"


def keep(dump, wanted):
    save_file(
        {name: each.clone() for name, each in load_file(dump).items() if name == "input_ids" or wanted(name)}, dump
    )
    return dump


@DTYPES
@pytest.mark.parametrize("family", ["llama", "qwen2", "deepseek_v3", "gpt_oss", "falcon_h1"])
def test_an_honest_model_passes_in_prefill_and_decode(tmp_path, family, dtype):
    result = trueup.compare(tmp_path, recorded(tmp_path, load(write_tiny(family, tmp_path), dtype), new_tokens=4))
    assert result.verdict == "pass", result
    assert result.records[-1].case == "lm_head"
    assert result.records[0].size == 33
    assert 0 < min(result.by_layer) <= max(result.by_layer) < 0.6


@DTYPES
@pytest.mark.parametrize(
    ("plant", "tensor", "words"),
    [
        (
            lambda layer: setattr(layer.self_attn, "scaling", 1.1 * layer.self_attn.scaling),
            "self_attn.o_proj:input",
            "softmax scale is about 1.1 ",
        ),
        (lambda layer: setattr(layer.self_attn.k_proj, "bias", None), "self_attn.k_proj", "biases"),
        (lambda layer: setattr(layer.mlp, "act_fn", torch.nn.GELU()), "mlp.down_proj:input", "GELU"),
        (lambda layer: layer.mlp.up_proj.weight.mul_(1.05), "mlp.up_proj", "comes from up_proj"),
    ],
)
def test_a_fault_in_one_layer_is_found_there_alone(tmp_path, dtype, plant, tensor, words):
    model = load(write_tiny("llama", tmp_path, num_hidden_layers=3), dtype)
    plant(model.model.layers[1])
    result = trueup.compare(tmp_path, recorded(tmp_path, model))
    assert [each.case for each in result.records if each.verdict == "fail"] == [f"model.layers.1.{tensor}"]
    assert words in result.findings[0].summary


def test_a_lone_channel_near_zero_raises_no_alarm(tmp_path):
    dump = recorded(tmp_path, load(write_tiny("qwen3_next", tmp_path, 2)))
    result = trueup.compare(tmp_path, dump)
    assert result.verdict == "pass"
    assert load_file(dump)["model.layers.0.mlp.shared_expert_gate"].shape == (30, 1)
    assert not any("expert_gate" in each.case for each in result.records)


def test_a_wrong_choice_of_experts_is_found(tmp_path):
    model = load(write_tiny("deepseek_v3", tmp_path), torch.bfloat16)
    model.model.layers[1].mlp.gate.e_score_correction_bias.zero_()
    assert trueup.compare(tmp_path, recorded(tmp_path, model)).findings[0].case == "layer 1, expert_choice"


def test_the_layers_results_alone_locate_a_fault_among_unknown_choices(tmp_path):
    model = load(write_tiny("qwen3_moe", tmp_path), torch.bfloat16)
    honest = trueup.compare(tmp_path, keep(recorded(tmp_path, model), lambda name: name[-1].isdigit()))
    assert honest.verdict == "pass"
    assert any("does not hold the choice" in note for note in honest.notes)
    model.model.layers[1].mlp.experts.down_proj.mul_(1.5)
    result = trueup.compare(tmp_path, keep(recorded(tmp_path, model), lambda name: name[-1].isdigit()))
    assert result.findings[0].case == "model.layers.1"


def test_a_right_embedding_alone_makes_no_pass(tmp_path):
    tensors = load_file(recorded(tmp_path, load(write_tiny("qwen3_moe", tmp_path), torch.bfloat16)))
    kept = {name: tensors[name].clone() for name in ("input_ids", "model.embed_tokens")}
    floats = {"model.layers.0.mlp.gate:choice": tensors["model.layers.0.mlp.gate:choice"].bfloat16()}
    save_file(kept | floats | {"lm_head": -tensors["lm_head"][-1:]}, tmp_path / "junk")
    result = trueup.compare(tmp_path, tmp_path / "junk")
    assert result.verdict == "unsupported", result
    assert any(note.startswith("not judged") and "gate:choice" in note for note in result.notes)


def test_other_weights_and_widened_values_are_named(tmp_path):
    dump = recorded(tmp_path, load(write_tiny("llama", tmp_path), torch.bfloat16))
    assert "other weights" in trueup.compare(write_tiny("llama", tmp_path / "other", 1), dump).findings[0].summary
    wide = {name: each.float() for name, each in load_file(dump).items()} | {"input_ids": IDS}
    save_file(wide, tmp_path / "wide")
    assert "say --dtype bf16" in trueup.compare(tmp_path, tmp_path / "wide").findings[0].summary


def test_the_reproducer_fails_until_the_dump_is_right(tmp_path, monkeypatch):
    model = load(write_tiny("llama", tmp_path))
    model.lm_head.weight.neg_()
    with monkeypatch.context() as patch:
        patch.chdir(recorded(tmp_path, model).parent)
        assert CliRunner().invoke(build_app(), ["compare", ".", "dump.safetensors"]).exit_code == 1
    [script] = (tmp_path / "trueup-failures").iterdir()
    assert replay(read_reproducer(script)) == 1
    recorded(tmp_path, load(tmp_path))
    assert replay(read_reproducer(script)) == 0


def as_sglang(folder, tensors, late_logits=False, ranks=1):
    """A warm-up, a prompt and two decoding steps, under the names of SGLang's fused modules."""
    for rank in range(ranks):
        (folder / f"TP{rank}_PP0_Rank{rank}_pid7{rank}").mkdir(parents=True)
    waiting = {}
    for index, (start, end) in enumerate([(0, 4), (0, 28), (28, 29), (29, 30)]):
        rows = {name.removeprefix("model."): each[start:end] for name, each in tensors.items()}
        stored = waiting | {"model.embed_tokens": rows["embed_tokens"]}
        for layer in ("layers.0.", "layers.1."):
            own = {name.removeprefix(layer): each for name, each in rows.items() if name.startswith(layer)}
            norms = ("input_layernorm", "post_attention_layernorm")
            fused = {name: [own[name], own[f"{name}:input"]] for name in norms} | {
                "self_attn.qkv_proj": torch.cat([own[f"self_attn.{each}_proj"] for each in "qkv"], 1).chunk(ranks, 1)[
                    0
                ],
                "self_attn.rotary_emb": [torch.zeros(end - start, 8)] * 2,
                "self_attn.attn": own["self_attn.o_proj:input"].chunk(ranks, 1)[0],
                "self_attn.o_proj": own["self_attn.o_proj"] / ranks,
                "mlp.act_fn": own["mlp.down_proj:input"].chunk(ranks, 1)[0],
                "mlp.gate_up_proj": torch.cat([own["mlp.gate_proj"], own["mlp.up_proj"]], 1).chunk(ranks, 1)[0],
            }
            stored |= {f"model.{layer}{name}": each for name, each in fused.items()}
        stored["model.norm"] = [rows["norm"], rows["norm:input"]]
        batch = {"input_ids": rows["input_ids"], "seq_lens": torch.tensor([end]), "positions": torch.arange(start, end)}
        stored |= {f"model.forward_batch_info.{name}": each for name, each in batch.items()}
        last = {"model": rows["norm"], "logits_processor": rows["lm_head"][-1:].float()}
        waiting = last if late_logits else {}
        torch.save(stored if late_logits else stored | last, folder / f"TP0_PP0_Rank0_pid70/Pass{index:05}.pt")
    return folder


@pytest.mark.parametrize(("late_logits", "ranks"), [(False, 1), (True, 1), (False, 2)])
def test_sglangs_folder_is_read(tmp_path, late_logits, ranks):
    model = load(write_tiny("llama", tmp_path), torch.bfloat16)
    honest = trueup.compare(
        tmp_path, as_sglang(tmp_path / "a", load_file(recorded(tmp_path, model)), late_logits, ranks)
    )
    assert (honest.verdict, honest.records[-1].case) == ("pass", "logits"), honest
    model.model.layers[1].self_attn.v_proj.weight.mul_(1.3)
    folder = as_sglang(tmp_path / "b", load_file(recorded(tmp_path, model)), late_logits, ranks)
    done = CliRunner().invoke(build_app(), ["compare", str(tmp_path), str(folder), "--out", str(tmp_path / "out")])
    assert done.exit_code == 1
    first = (
        "v_proj in model.layers.1.self_attn.qkv_proj" if ranks == 1 else "model.layers.1.post_attention_layernorm:input"
    )
    assert f"layer 1: {first} is the first" in done.output


def test_a_pickle_runs_no_code(tmp_path):
    class Creates:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    for write in (torch.save, lambda content, file: file.write_bytes(pickle.dumps(content))):
        write({"model.norm": Creates()}, tmp_path / "Pass00000.pt")
        assert "holds more than tensors" in trueup.compare(tmp_path, tmp_path).reason
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"model.norm": torch.zeros(30, 128)}, "needs input_ids"),
        ({"input_ids": IDS, "blk.0.out": torch.zeros(30, 128)}, "named like a module"),
        ({"input_ids": IDS, "model.layers.0": torch.zeros(29, 128)}, "has the shape [29, 128]"),
        ({"input_ids": IDS, "model.layers.0": torch.zeros(30, 64)}, "another model"),
        ({"input_ids": IDS, "model.layers.2": torch.zeros(30, 128)}, "layer 2"),
        ({"input_ids": IDS + 300, "model.layers.0": torch.zeros(30, 128)}, "out of range"),
    ],
)
def test_a_dump_that_cannot_be_judged_is_an_error(tmp_path, tensors, words):
    save_file(tensors, tmp_path / "dump.safetensors")
    result = trueup.compare(write_tiny("llama", tmp_path), tmp_path / "dump.safetensors")
    assert result.verdict == "error"
    assert words in result.reason


def test_a_nan_is_blamed_on_its_own_tensor(tmp_path):
    dump = recorded(tmp_path, load(write_tiny("llama", tmp_path)))
    tensors = {name: each.clone() for name, each in load_file(dump).items()}
    tensors["model.layers.0.self_attn.k_proj"][7, 3] = torch.nan
    save_file(tensors, dump)
    [finding] = trueup.compare(tmp_path, dump).findings
    assert (finding.case, finding.detail) == ("model.layers.0.self_attn.k_proj", "")
    assert "position 7, where it is not finite" in finding.summary


def test_the_recorder_takes_one_sequence_and_leaves_no_hooks(tmp_path):
    model = load(write_tiny("llama", tmp_path))
    for calls in ([IDS.repeat(2, 1)], [IDS, IDS]):
        with pytest.raises(CannotRun, match="one sequence"), trueup.record_dump(model, tmp_path / "dump"):
            list(map(model, calls))
    assert not (tmp_path / "dump").exists()
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def transpose(weight):
    weight.copy_(weight.view(weight.shape[::-1]).T.clone())


def reorder_channels(projection):
    projection.weight.copy_(projection.weight.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1).clone())


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (lambda layer: transpose(layer.self_attn.o_proj.weight), "is transposed"),
        (lambda layer: layer.mlp.up_proj.weight.copy_(layer.mlp.gate_proj.weight), "with model.layers.1.mlp.gate_proj"),
        (lambda layer: layer.input_layernorm.weight.fill_(1), "input_layernorm is all ones"),
        (lambda layer: setattr(layer.self_attn.k_norm, "forward", lambda x: x), "k_norm is left out"),
        (lambda layer: setattr(layer.self_attn, "is_causal", False), "no causal mask"),
        (lambda layer: reorder_channels(layer.self_attn.q_proj), "channels in another order"),
    ],
)
def test_a_porters_slip_is_named(tmp_path, plant, words):
    model = load(write_tiny("qwen3", tmp_path), torch.bfloat16)
    plant(model.model.layers[1])
    summary = trueup.compare(tmp_path, recorded(tmp_path, model)).findings[0].summary
    assert summary.startswith("layer 1: ")
    assert words in summary.partition("Likely cause")[2]


def test_layers_under_other_names_are_not_blamed_singly_and_can_be_renamed(tmp_path):
    model = load(write_tiny("llama", tmp_path, num_hidden_layers=3))
    model.model.layers[1].mlp.act_fn = torch.nn.GELU()
    decoder = model.model
    decoder.blocks = decoder.__dict__["layers"] = decoder._modules.pop("layers")
    result = trueup.compare(tmp_path, recorded(tmp_path, model))
    assert result.findings[0].summary.startswith("somewhere in layers 0-2: ")
    assert any("model.blocks.0" in note and "rename" in note for note in result.notes)

    with trueup.record_dump(model, tmp_path / "renamed.safetensors", rename={"blocks": "layers"}):
        model(IDS)
    torch.save(load_file(tmp_path / "renamed.safetensors"), tmp_path / "saved.pt")
    assert trueup.compare(tmp_path, tmp_path / "saved.pt").findings[0].case == "model.layers.1.mlp.down_proj:input"
    for rename, words in (({"block": "layers"}, "no part of"), ({"q_proj": "k_proj"}, "the same name")):
        with pytest.raises(CannotRun, match=words), trueup.record_dump(model, tmp_path / "unused", rename):
            model(IDS)
