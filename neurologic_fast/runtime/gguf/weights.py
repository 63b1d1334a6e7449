"""A transformers model with a GGUF file's weights. It is built empty, and checked against the file before any read."""

import contextlib
import functools
import mmap
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.pytorch_utils import Conv1D

from neurologic_kernels.blocks import Arena, Blocks
from neurologic_kernels.linear import BlockWeights, FloatWeights, Matmul, merged

from ...common.progress import progress_bar
from ..precision import is_experts
from ..quantized_layers import QuantizedEmbedding, QuantizedExperts, QuantizedLayer, QuantizedLinear
from .conversion import Weights
from .file import GgufFile
from .layout import layout_of
from .tensors import StoredWeight


@contextlib.contextmanager
def building_model(
    file: GgufFile, config: Any, device: torch.device, dtype: torch.dtype | None, backend: str
) -> Iterator[Any]:
    """It has its weights after the block. Meanwhile another thread has the system clear their pages, which takes longer
    than reading them.
    """
    with torch.device("meta"):
        loader = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        model = loader.from_config(config, dtype=dtype or torch.float32)
    layout = layout_of(file, model)
    _make_buffers(file, model, device)
    with progress_bar("Loading", sum(tensor.nbytes for tensor in file.tensors.values()), "B") as bar:
        filler, clearing = _Filler(model, device, dtype, backend, bar.update), ThreadPoolExecutor(1)
        for name, tensors in layout.items():
            filler.place(name, tensors)
        try:
            for blocks in filler.blocks():
                clearing.submit(blocks.packed.numpy().ravel()[:: mmap.PAGESIZE].fill, 0)
            yield model
        finally:
            clearing.shutdown(cancel_futures=True)
        filler.read()


class _Filler:
    """``place`` gives a module its memory, and ``read`` fills all of it on several threads."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype | None,
        backend: str,
        advance: Callable[[int], object],
    ) -> None:
        self._model, self._device, self._dtype, self._backend = model, device, dtype, backend
        self._advance, self._arena = advance, Arena()
        self._reads: list[tuple[int, Callable[[], object]]] = []  # each with its bytes
        self._held: dict[StoredWeight, Any] = {}  # so that a tied weight is held once

    def place(self, name: str, tensors: Weights) -> None:
        layer = self._model.get_submodule(name)
        if is_experts(layer):
            self._place_experts(name, layer, tensors)
            return
        if "weight" not in tensors:
            for key, stored in tensors.items():
                own = self._parameter(stored)
                setattr(layer, key, own if isinstance(getattr(layer, key), nn.Parameter) else own.data)
            return
        # Positions and T5's biases are tables too, but the kernels and the families read those as tensors.
        in_blocks = type(layer) in (nn.Linear, Conv1D) or tensors["weight"].name.endswith("token_embd.weight")
        weight = self._matrix(tensors["weight"]) if in_blocks else self._parameter(tensors["weight"])
        bias = self._parameter(tensors["bias"]) if "bias" in tensors else None
        if hasattr(layer, "bias"):
            layer.bias = bias
        if isinstance(layer, nn.Conv1d):
            layer.weight = nn.Parameter(cast(Tensor, weight).data[:, None])
        elif not isinstance(weight, Blocks):
            layer.weight = nn.Parameter(weight.data.T) if type(layer) is Conv1D else weight
        elif isinstance(layer, nn.Embedding):
            self._swap(name, QuantizedEmbedding(weight, layer))
        else:
            matmul = BlockWeights((weight,), (None if bias is None else bias.data,))
            self._swap(name, QuantizedLinear(matmul, layer))

    def blocks(self) -> list[Blocks]:
        return [held for held in self._held.values() if isinstance(held, Blocks)]

    def read(self) -> None:
        """A GPU's copies go on the caller's stream. The largest go first, so that the threads end together."""
        reads = [read for _, read in sorted(self._reads, key=lambda pair: -pair[0])]
        if self._device.type != "cpu":
            for read in reads:
                read()
            return
        inference = torch.is_inference_mode_enabled()  # each thread has its own mode

        def run(read: Callable[[], object]) -> None:
            with torch.inference_mode(inference):
                read()

        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
            list(pool.map(run, reads))

    def _place_experts(self, name: str, layer: Any, stacks: Weights) -> None:
        """The last of the stacks is the down projection, and the others' rows follow one another."""
        count, dtypes = len(layer.down_proj), {stack.dtype for stack in stacks.values()}
        experts = [[StoredWeight((stack.parts[0].expert(at),)) for stack in stacks.values()] for at in range(count)]
        if not self._dtype and None in dtypes:
            matmuls = [list(map(self._matmul, expert)) for expert in experts]
            self._swap(name, QuantizedExperts([(merged(one[:-1]), one[-1]) for one in matmuls], layer.act_fn))
            return
        dtype = self._dtype or (dtypes.pop() if len(dtypes) == 1 else torch.float32)
        ups, downs = (
            torch.empty(weight.shape, dtype=dtype, device=self._device)
            for weight in (layer.gate_up_proj, layer.down_proj)
        )
        for expert, up, down in zip(experts, ups, downs, strict=True):
            for stored, out in zip(expert, (*up.chunk(len(expert) - 1), down), strict=True):
                self._reads.append((out.nbytes, functools.partial(stored.fill, out, self._advance)))
        layer.gate_up_proj, layer.down_proj = nn.Parameter(ups), nn.Parameter(downs)

    def _matmul(self, stored: StoredWeight) -> Matmul:
        weight = self._matrix(stored)
        return BlockWeights((weight,), (None,)) if isinstance(weight, Blocks) else FloatWeights((weight.data,), (None,))

    def _matrix(self, stored: StoredWeight) -> Blocks | nn.Parameter:
        if self._dtype or stored.dtype:
            return self._parameter(stored)
        if stored not in self._held:
            blocks = self._held[stored] = Blocks.empty(stored.kept_as, stored.shape[0], stored.shape[1], self._arena)
            fill = functools.partial(stored.fill_blocks, blocks, self._backend, self._advance)
            self._reads.append((stored.nbytes, fill))
        return self._held[stored]

    def _parameter(self, stored: StoredWeight) -> nn.Parameter:
        if stored not in self._held:
            dtype = self._dtype or (stored.dtype if len(stored.shape) > 1 else None) or torch.float32
            out = torch.empty(stored.shape, dtype=dtype, device=self._device)
            self._held[stored] = nn.Parameter(out)
            self._reads.append((stored.nbytes, functools.partial(stored.fill, out, self._advance)))
        return self._held[stored]

    def _swap(self, name: str, layer: QuantizedLayer) -> None:
        layer.backend = self._backend
        self._model.set_submodule(name, layer)


def _make_buffers(file: GgufFile, model: Any, device: torch.device) -> None:
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "scalar_embed_scale"):
            layer.embed_scale = torch.tensor(layer.scalar_embed_scale, dtype=torch.float32, device=device)
        elif name.endswith("rotary_emb"):
            rotary = type(layer)(layer.config)
            # Llama 3's scaling, as a factor for each frequency. Gemma 4's config has been made from its own.
            if file.architecture != "gemma4" and (stored := file.tensors.get("rope_freqs.weight")):
                if stored.shape != rotary.inv_freq.shape:
                    raise ValueError(f"the tensor {stored.name!r} has the shape {stored.shape}, which fits no head")
                StoredWeight((stored,)).fill(factors := torch.empty(stored.shape, dtype=torch.float32))
                rotary.inv_freq = rotary.original_inv_freq = rotary.inv_freq / factors
            model.set_submodule(name, rotary.to(device))
