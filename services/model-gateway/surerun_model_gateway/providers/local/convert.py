"""Converts a SmolLM2-like checkpoint from safetensors to an 8-bit GGUF file, which llama.cpp loads."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from surerun_kernel.errors import Invalid

_Q8 = gguf.GGMLQuantizationType.Q8_0
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


def convert(checkpoint: Path, target: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_bytes())
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    tensors = [tensor for file in sorted(checkpoint.glob("*.safetensors")) for tensor in _stored_tensors(file)]
    splitters = [step["type"] for step in (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", ())]
    plain_llama = config.get("model_type") == "llama" and not config.get("rope_scaling")
    if not (tensors and plain_llama and splitters == ["Digits", "ByteLevel"]):
        raise Invalid(
            "`provider: local` runs safetensors checkpoints of SmolLM2 and its fine-tunes, and this is not one. "
            "Serve it with Ollama, vLLM or llama.cpp, and use `provider: openai`."
        )

    writer = gguf.GGUFWriter(target, "llama")
    _describe_network(writer, config)
    _describe_vocabulary(writer, config, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in track(tensors, "Converting to 8 bits", console=Console(stderr=True)):
        values = _as_float(stored)
        if name.endswith("q_proj.weight"):
            values = _interleave(values, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            values = _interleave(values, config["num_key_value_heads"])
        if renamed := names.get_name(name, try_suffixes=(".weight", ".bias")):
            if values.ndim == 1:
                writer.add_tensor(renamed, values)
            else:
                writer.add_tensor(renamed, gguf.quantize(values, _Q8), raw_dtype=_Q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _stored_tensors(file: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    """The safetensors package cannot give bfloat16 to numpy. The format is a length, a JSON header and the data."""
    data = np.memmap(file, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__":
            begin, end = entry["data_offsets"]
            yield name, data[start + begin : start + end].view(_STORED_AS[entry["dtype"]]).reshape(entry["shape"])


def _as_float(stored: NDArray[Any]) -> NDArray[np.float32]:
    if stored.dtype.kind == "u":  # a bfloat16 is the upper half of a float32
        return (np.asarray(stored, np.uint32) << 16).view(np.float32)
    return np.asarray(stored, np.float32)


def _interleave(weights: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Transformers rotates the two halves of a head against each other; llama.cpp rotates neighbouring rows."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def _describe_network(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])


def _describe_vocabulary(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    added = tokenizer["added_tokens"]
    texts = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    texts |= {token["id"]: token["content"] for token in added}
    control = {token["id"] for token in added if token["special"]}
    numbers = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(number, f"[PAD{number}]") for number in numbers])
    writer.add_token_types([gguf.TokenType.CONTROL if n in control else gguf.TokenType.NORMAL for n in numbers])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
