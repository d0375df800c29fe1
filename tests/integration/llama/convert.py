"""Downloads SmolLM2-135M-Instruct and writes it as a GGUF file, which is what llama.cpp loads:  convert.py OUTPUT"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_hyperparameters(writer, config):
    """Copy the model's dimensions and special token ids from `config` to `writer`."""
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer, tokenizer):
    """Copy the vocabulary and the merges from `tokenizer` to `writer`."""
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_add_bos_token(False)


def add_weights(writer, config, data):
    """Convert the tensors in the safetensors bytes `data`, and add them to `writer`."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in safetensors.deserialize(data):
        # A bfloat16, which numpy lacks, is the upper half of a float32.
        values = (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # The checkpoint rotates a head's two halves against each other; llama.cpp rotates neighbouring rows.
            values = values.reshape(-1, 2, head_size // 2, config["hidden_size"]).swapaxes(1, 2)
        values = values.reshape(tensor["shape"])
        stored = values.astype(np.float16) if values.ndim > 1 else values
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)


def main(output):
    """Download the model, and write it to `output`."""
    directory = Path(snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"]))
    config = json.loads((directory / "config.json").read_bytes())
    partial_path = output.with_suffix(".part")
    writer = gguf.GGUFWriter(partial_path, "llama")
    add_hyperparameters(writer, config)
    add_tokenizer(writer, json.loads((directory / "tokenizer.json").read_bytes()))
    add_weights(writer, config, (directory / "model.safetensors").read_bytes())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial_path.replace(output)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
