"""What every family of models provides."""

import abc
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from neurologic_kernels.forward import PATH

from ...common.tensors import upload
from ...errors import ModelError
from .. import matmuls
from ..attention import ATTENTION, ForwardContext, KVStorage, register_attention
from ..experts import keep_experts_on_device
from ..int8 import input_samples
from ..native_matmuls import use_native_matmuls
from ..native_pass import NativePass, checked_pass
from ..precision import HALVES, compute_dtype, own_forward, widen
from ..quantize import quantized_layers
from ..quantized_layers import QuantizedLayer, QuantizedLinear
from ..shared_weights import has_hooks, hook_tables, shared_weight_copy
from .descriptions import DESCRIPTIONS


class Tuning(NamedTuple):
    """The caller's choices of how a model runs."""

    compile: bool = False
    quantize: str | None = None
    unlisted: bool = False  # a type that is not known to work may be tried
    native: bool = False  # on the native kernels, and so in float32


class Family(abc.ABC):
    """Runs a model on rows of one token each. It shares the model's weights and leaves the model as it is."""

    cross_attention: str | None = None  # the name of the layers that read the source
    is_speech_model = False  # its source is audio
    state_width = 0  # floats of a text's recurrent state
    layer_embedding: Any = None  # a second one, with a part for each layer
    checked_length: int | None = None  # the positions up to which it runs as transformers would, if not all

    def __init__(self, model: Any, tuning: Tuning) -> None:
        register_attention()
        self.config, self.device, self._tuning = model.config, model.device, tuning
        self.dtype = torch.float32 if tuning.native else compute_dtype(model)
        self.quantized = bool(tuning.quantize) or any(isinstance(layer, QuantizedLayer) for layer in model.modules())
        self.kv_dtype = torch.float16 if self.quantized and self.dtype == torch.float32 else self.dtype
        self.encoder_decoder, self._model = self.cross_attention is not None, model
        self.config = self.config if self.encoder_decoder else self.config.get_text_config()
        self.module = self._copy(ATTENTION)
        self.body = self.module.get_decoder() if self.encoder_decoder else self.module.base_model
        self.body = getattr(self.body, "language_model", self.body)
        # The pass that this thread is in. Some models would drop a keyword on its way down to their attention.
        self.current = threading.local()
        self.embedding = self.body.get_input_embeddings()
        for name, layer in self.body.named_modules():
            layer.reads_source, layer.current = name.rpartition(".")[2] == self.cross_attention, self.current
            layer.attends_in = self.dtype
        self.head = self.module.get_output_embeddings()
        self.vocab: int = self.head.weight.shape[0]
        self._hooks, self._stays_on_device = hook_tables(self.module), keep_experts_on_device(self.body)
        if tuning.native:
            named = quantized_layers(model, tuning.quantize, self.cross_attention) if tuning.quantize else {}
            stand_ins = {self.module.get_submodule(name): layer for name, layer in named.items()}
            self.matmuls, self.copied = use_native_matmuls(self.module, self.body, self.cross_attention, stand_ins)
        else:
            samples = self._input_samples() if tuning.quantize else {}
            self.copied = matmuls.speed_up(self.body, self.head, self.cross_attention, samples, tuning.compile)
        own = set(self.module.parameters())
        self.copied += [weight.detach() for weight in model.parameters() if weight not in own]  # widened
        for layer in self.body.modules() if tuning.compile else ():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = _compiled(layer.forward)

    def _copy(self, attention: str) -> Any:
        copy = shared_weight_copy(self._model, attention)
        if self._tuning.native:
            widen(copy)
        for layer in copy.modules():
            if isinstance(layer, QuantizedLayer):
                layer.backend = "native" if self._tuning.native else "torch"
        return copy

    def _input_samples(self) -> dict[Any, Tensor]:
        """For int8 on the torch back end."""
        if self._tuning.quantize == "int4":
            raise ModelError("quantize='int4' needs the native back end, on a CPU")
        if self.device.type != "cpu" or not matmuls.has_onednn() or self.dtype in HALVES:
            raise ModelError(
                "quantize='int8' needs the native back end, or else a float32 model on an x86 CPU with oneDNN, "
                f"not {self.dtype} on {self.device}"
            )
        if not (samples := input_samples(self._copy("eager"), matmuls.is_linear)):
            raise ModelError(f"quantize='int8' finds no plain linear layer in {type(self._model).__name__}")
        return {self.module.get_submodule(name): inputs for name, inputs in samples.items()}

    def native_pass(self) -> NativePass | None:
        """If there is one, and no hook needs transformers' layers to run."""
        return None if not self._tuning.native or has_hooks(self._hooks) else self._native_pass

    def capturable(self) -> bool:
        """Whether a CUDA graph can stand in for its pass. A replay calls no hook, and cannot read from the device."""
        return self._stays_on_device and not has_hooks(self._hooks)

    @contextlib.contextmanager
    def _within(self, forked: ForwardContext) -> Iterator[None]:
        """A thread that kept its last pass would keep that pass's KV storage too."""
        outer, self.current.forked = getattr(self.current, "forked", None), forked  # a hook may call the decoder
        try:
            yield
        finally:
            self.current.forked = outer

    @functools.cached_property
    def _native_pass(self) -> NativePass | None:
        describe = DESCRIPTIONS.get(self.config.model_type)
        # A layer of the caller's own may differ only on inputs that no check would try.
        stock = all(
            (type(layer).__module__.startswith(("torch.nn.", "transformers.")) or isinstance(layer, QuantizedLayer))
            and not own_forward(layer)
            for layer in self._model.modules()
        )
        return checked_pass(self, describe) if describe and stock and not self._tuning.compile else None

    @property
    def context_length(self) -> int | None:
        """The most positions that the model takes."""
        return min(
            filter(None, (getattr(self.config, "max_position_embeddings", None), self.checked_length)), default=None
        )

    @functools.cached_property
    def stock(self) -> Any:
        """The model with transformers' own attention, in evaluation mode."""
        return self._copy("eager")

    @property
    @abc.abstractmethod
    def kv_shape(self) -> tuple[int, int, int]:
        """Layers, heads and the size of a head."""

    @property
    def weight_bits(self) -> float:
        """About so many are read for each weight in a pass."""
        if self._tuning.quantize:
            return 4.5 if self._tuning.quantize == "int4" else 8
        weights = [one.weight for one in self._model.modules() if isinstance(one, QuantizedLinear)]
        weights = weights or list(self._model.parameters())
        return float(8 * sum(one.nbytes for one in weights) / sum(one.shape.numel() for one in weights))

    @property
    def slot_bytes(self) -> int:
        """Keys and values of one token, in all layers."""
        layers, heads, dim = self.kv_shape
        return 2 * layers * heads * dim * self.kv_dtype.itemsize

    @property
    def state_bytes(self) -> int:
        return 4 * self.state_width

    def scale_like_embedding(self, vectors: Tensor) -> Tensor:
        """Gemma and BART scale inside the embedding module, which a mixture of its rows goes round."""
        return vectors * self.embedding.embed_scale if hasattr(self.embedding, "embed_scale") else vectors

    def relative_bias(self, distances: int) -> Tensor | None:
        """[heads, distances], added to an attention score by how far back the key lies."""
        return None

    def encode(self, source: Any) -> Tensor:
        """The encoder's states [tokens, dim] for one source."""
        return self.module.get_encoder()(input_ids=upload(torch.tensor([source]), self.device))[0][0]

    def store_sources(
        self, storage: KVStorage, slots: Tensor, states: Tensor, backend: str, bias: Tensor | None
    ) -> None:
        """The layers project the encoder's ``states`` in a pass of one row, which sees and writes nothing else."""
        forked = ForwardContext.of(slots.new_zeros(1, PATH + 1), storage, bias, backend)
        self.run(states[:1], forked._replace(source_slots=slots), head=False, source=states)

    @abc.abstractmethod
    def run(self, vectors: Tensor, forked: ForwardContext, head: bool, source: Tensor | None = None) -> Tensor:
        """Logits [rows, vocab] for embedded tokens [rows, dim]; without ``head``, only their keys are stored."""


def _compiled(forward: Any) -> Any:
    """Our attention breaks each layer into a few graphs, which costs nothing inside a CUDA graph."""
    from torch._dynamo import config, exc

    compiled = torch.compile(forward, dynamic=True)

    def run(*args: Any, **options: Any) -> Any:
        try:
            with config.patch(recompile_limit=256, accumulated_recompile_limit=4096):
                return compiled(*args, **options)
        except exc.TorchDynamoException as error:
            raise ModelError(f"compile=True does not work here: {str(error).strip().splitlines()[0]}") from error

    return run


class EncoderDecoder(Family):
    def idle_source(self, vectors: Tensor) -> Tensor:
        """The layers project their source on every call. After the first, this gives them a token to waste it on."""
        return vectors[None, :1]

    def run(self, vectors: Tensor, forked: ForwardContext, head: bool, source: Tensor | None = None) -> Tensor:
        inputs, common = vectors[:, None], {"use_cache": False, "return_dict": True}
        states = self.idle_source(vectors) if source is None else source[None]
        with self._within(forked):
            if not head:
                return self.body(inputs_embeds=inputs, encoder_hidden_states=states, **common)[0][:, 0]
            return self.module(decoder_inputs_embeds=inputs, encoder_outputs=(states,), **common)[0][:, 0]
