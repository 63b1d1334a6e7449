"""A transformers model whose attention reads and writes a pool of slots."""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from neurologic_kernels import Context, forked_attention

from ..errors import ModelError
from .families import check_model, context_length
from .shadow import shadow

_ATTENTION = "neurologic_forked"
_CROSS_ATTENTION = ("EncDecAttention", "encoder_attn")


class Pass(NamedTuple):
    """What one forward pass hands down to every attention layer."""

    pools: "Pools"
    context: Context
    source: Context | None
    bias: Tensor | None  # T5's [heads, distances]
    backend: str
    store_source: bool = False


class Pools:
    """A pool for each attention layer, made when the layer first shows the shape of its keys."""

    def __init__(self, slots: int, source_slots: int) -> None:
        self._slots = {False: slots, True: source_slots}
        self._pools: dict[nn.Module, Tensor] = {}

    def of(self, layer: Any, key: Tensor) -> Tensor:
        if layer not in self._pools:
            self._pools[layer] = key.new_empty(self._slots[layer.reads_source], 2, key.shape[1], key.shape[3])
        return self._pools[layer]


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, forked: Pass, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """Takes [rows, heads, 1, dim] and returns [rows, 1, heads, dim], as transformers expects."""
    pool, queries = forked.pools.of(layer, key), query[:, :, 0]
    if layer.reads_source:
        assert forked.source is not None
        if forked.store_source:  # the sources, end to end, as [1, heads, tokens, dim]
            pool[: key.shape[2]] = torch.stack([key[0], value[0]]).permute(2, 0, 1, 3)
        out = forked_attention(queries, None, None, pool, forked.source, scale=scaling, backend=forked.backend)
    else:
        out = forked_attention(
            queries.to(pool.dtype), key[:, :, 0], value[:, :, 0].to(pool.dtype), pool, forked.context, scale=scaling,
            window=options.get("sliding_window"), softcap=options.get("softcap"), bias=forked.bias,
            backend=forked.backend,
        )  # fmt: skip
    return out[:, None].to(value.dtype), None


class ForkedModel:
    """Runs ``model`` on rows of one token each. It shares the model's weights and leaves the model as it is."""

    def __init__(self, model: Any) -> None:
        model = unwrap(model)
        check_model(model)
        AttentionInterface.register(_ATTENTION, _attention)
        self.config, self.device, self.dtype = model.config, model.device, model.dtype
        self.encoder_decoder = bool(model.config.is_encoder_decoder)
        self.context_length = context_length(model.config)
        self.module = shadow(model, _ATTENTION)
        self._body = self.module.get_decoder() if self.encoder_decoder else self.module.base_model
        self.embedding = self._body.get_input_embeddings()
        for name, layer in self._body.named_modules():
            layer.reads_source = name.endswith(_CROSS_ATTENTION)
        self._positions = (
            _Positions(self._body.embed_positions) if self.config.model_type in ("bart", "marian") else None
        )
        self.vocab = self.module.get_output_embeddings().weight.shape[0]

    @property
    def slot_bytes(self) -> int:
        """Keys and values of one token, in all layers."""
        config = self.config
        heads = getattr(config, "decoder_attention_heads", None) or config.num_attention_heads
        dim = getattr(config, "head_dim", None) or getattr(config, "d_kv", None) or config.hidden_size // heads
        layers = getattr(config, "decoder_layers", None) or getattr(config, "num_decoder_layers", None)
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        return 2 * (layers or config.num_hidden_layers) * kv_heads * dim * self.dtype.itemsize

    def scale_like_embedding(self, vectors: Tensor) -> Tensor:
        """Gemma and BART scale inside the embedding module, which a mixture of its rows goes round."""
        return vectors * getattr(self.embedding, "embed_scale", 1.0)

    def relative_bias(self, distances: int) -> Tensor | None:
        if self.config.model_type != "t5":
            return None
        attention = self._body.block[0].layer[0].SelfAttention
        last_row = attention.compute_bias(1, distances, self.device, past_seen_tokens=distances - 1)[0, :, 0]
        return last_row.flip(1).float()

    def encode(self, ids: list[int]) -> Tensor:
        return self.module.get_encoder()(input_ids=torch.tensor([ids], device=self.device))[0][0]

    def run(self, vectors: Tensor, forked: Pass, *, head: bool = True, source: Tensor | None = None) -> Tensor:
        """Logits [rows, vocab] for embedded tokens [rows, dim]; without ``head``, only their keys are stored."""
        context, inputs = forked.context, vectors[:, None]
        positions = (context.prefix_length + context.path_length - 1).clamp_(min=0)[:, None]
        common = {"use_cache": False, "return_dict": True, "forked": forked}
        if not self.encoder_decoder:
            module = self.module if head else self._body
            return module(inputs_embeds=inputs, position_ids=positions, **common)[0][:, 0]
        if self._positions:
            self._positions.current = positions
        # The layers project their source on every call. After the first, give them one token to waste it on.
        states = (vectors[:1] if source is None else source)[None]
        if not head:
            return self._body(inputs_embeds=inputs, encoder_hidden_states=states, **common)[0][:, 0]
        return self.module(decoder_inputs_embeds=inputs, encoder_outputs=(states,), **common)[0][:, 0]


class _Positions(threading.local):
    """BART and Marian count positions from the length of a cache. This gives every row its own."""

    current: Tensor

    def __init__(self, table: Any) -> None:
        table.forward = lambda *_, **__: table.weight[self.current + getattr(table, "offset", 0)]


def unwrap(model: Any) -> Any:
    """The transformers model inside a torch.compile or PEFT wrapper. LoRA layers are part of it."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ModelError("PEFT prompt learning is not supported: its virtual tokens live outside the model")
        return model.get_base_model()
    return model
