"""Converts Hugging Face's SmolLM2-135M-Instruct (Apache 2.0) to the GGUF format that llama-server reads."""

import json
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def convert(target):
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    source = Path(snapshot_download(REPOSITORY, allow_patterns=files))
    config, tokenizer, chat = (json.loads((source / name).read_text()) for name in files[:3])
    draft = target.with_suffix(".part")
    writer = gguf.GGUFWriter(draft, "llama")
    _describe_model(writer, config)
    _describe_tokenizer(writer, config, tokenizer, chat["chat_template"])
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weights in _read_safetensors(source / files[3]):
        if ".q_proj." in name or ".k_proj." in name:
            weights = weights[_interleaved_rows(len(weights), head_size)]
        stored = weights if weights.ndim == 1 else weights.astype(np.float16)
        writer.add_tensor(gguf_names.get_name(name.removesuffix(".weight")) + ".weight", stored)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    draft.replace(target)


def _describe_model(writer, config):
    for setting, add in {
        "num_hidden_layers": writer.add_block_count,
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rope_theta": writer.add_rope_freq_base,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "bos_token_id": writer.add_bos_token_id,
        "eos_token_id": writer.add_eos_token_id,
    }.items():
        add(config[setting])


def _describe_tokenizer(writer, config, tokenizer, template):
    by_id = {id: token for token, id in tokenizer["model"]["vocab"].items()}
    types = [gguf.TokenType.NORMAL] * len(by_id)
    for added in tokenizer["added_tokens"]:
        if added["special"]:
            types[added["id"]] = gguf.TokenType.CONTROL
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[id] for id in range(config["vocab_size"])])
    writer.add_token_types(types)
    writer.add_token_merges(merges if isinstance(merges[0], str) else list(map(" ".join, merges)))
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def _read_safetensors(path):
    """NumPy has no bfloat16, which is the upper half of a float32."""
    data = np.memmap(path, np.uint8, "r")
    body = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for name, tensor in json.loads(data[8:body].tobytes()).items():
        if name != "__metadata__":
            first, last = tensor["data_offsets"]
            halves = np.zeros(((last - first) // 2, 2), "<u2")
            halves[:, 1] = data[body + first : body + last].view("<u2")
            yield name, halves.view("<f4").reshape(tensor["shape"])


def _interleaved_rows(rows, head_size):
    """llama.cpp rotates neighbouring rows of a head, where the checkpoint pairs its two halves."""
    within = [row // 2 + row % 2 * head_size // 2 for row in range(head_size)]
    return [head + row for head in range(0, rows, head_size) for row in within]
