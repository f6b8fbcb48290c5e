"""A Llama checkpoint as a float32 GGUF file for llama.cpp: `python write_gguf.py MODEL FILE`. It needs `gguf`."""

import json
import sys

import gguf
import numpy as np

from trueup_reference import load_model
from trueup_reference.checkpoint import file_of


def write_gguf(checkpoint, path):
    config, tokenizer = (
        json.loads(file_of(checkpoint, name).read_bytes()) for name in ("config.json", "tokenizer.json")
    )
    model = load_model(checkpoint)
    attention = model.decoder.layers[0][0].body
    width, inv_freq = attention.head_dim, attention.rotary.settings()["inv_freq"]
    base = (config.get("rope_parameters") or config)["rope_theta"]

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(base)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    special = {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    names = sorted(ids, key=ids.get)
    merges = [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(names)
    writer.add_token_types([gguf.TokenType.CONTROL if name in special else gguf.TokenType.NORMAL for name in names])
    writer.add_token_merges(merges or ["<s> </s>"])  # llama.cpp wants at least one, and this one never applies
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    stretches = base ** -(np.arange(0, width, 2) / width) / inv_freq
    if not np.allclose(stretches, 1):
        writer.add_tensor("rope_freqs.weight", stretches.astype(np.float32))
    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name in model.tensors.shapes:
        values = model.tensors.read(name).astype(np.float32)
        if ".q_proj." in name or ".k_proj." in name:  # llama.cpp rotates neighbouring channels
            values = values[np.arange(len(values)).reshape(-1, 2, width // 2).mT.ravel()]
        writer.add_tensor(renamed.get_name(name, try_suffixes=(".weight", ".bias")), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write_gguf(*sys.argv[1:])
