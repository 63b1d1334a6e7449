"""llama.cpp as a peer, on a GGUF file that is written from the same checkpoint."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .measure import measured
from .process import in_process

_loaded: list[Any] = []  # in the peer's process
_CONTEXT = 1024


def llama_cpp(
    model: Any, tokenizer: Any, precision: str
) -> Callable[[list[int], int], tuple[dict[str, Any], list[int]]]:
    """Greedy search without constraints for so many tokens after a prompt. ``precision`` is f16 or q8_0."""
    if model.config.model_type != "llama":
        raise SystemExit(f"the GGUF writer knows only Llama's layout, not {model.config.model_type}")
    call = in_process()
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(model, tokenizer, precision, path := Path(folder) / "model.gguf")
        call(_load, str(path), torch.get_num_threads())
    return lambda prompt, tokens: call(_generate, prompt, tokens)


def _write_gguf(model: Any, tokenizer: Any, precision: str, path: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")  # it is given ids, and never tokenizes
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, and transformers halves
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType["F32" if values.dim() == 1 else precision.upper()]
        writer.add_tensor(str(names.get_name(name, (".weight",))), gguf.quantize(values.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _load(path: str, threads: int) -> None:
    from llama_cpp import Llama

    _loaded.append(Llama(path, n_ctx=_CONTEXT, n_threads=threads, n_threads_batch=threads, verbose=False))


def _generate(prompt: list[int], tokens: int) -> tuple[dict[str, Any], list[int]]:
    """By its plainest loop, so that its Python sampler is not timed."""
    import llama_cpp
    import numpy as np

    llama, ids = _loaded[0], list[int]()
    llama.reset()
    with measured(torch.device("cpu")) as figures:
        while len(ids) < tokens:
            llama.eval(ids[-1:] or prompt)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))
            ids.append(int(logits.argmax()))
    return figures, ids
