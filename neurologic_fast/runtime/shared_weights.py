"""A second module tree over the caller's weights, so that nothing of the caller's model is ever changed."""

import copy
import functools
import platform
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ..errors import ModelError


def shared_weight_copy(model: Any, attention: str) -> Any:
    """The same modules in evaluation mode, sharing weights and hooks, with ``attention`` outside the encoder."""
    configs: dict[int, Any] = {}
    encoder = model.get_encoder() if model.config.is_encoder_decoder else None

    def copied(module: nn.Module, name: str, stock: bool) -> nn.Module:
        stock = stock or module is encoder
        if "forward" in vars(module) and list(module.children()):  # it is bound to the original, and would go round us
            raise ModelError(f"the forward method of {name} has been replaced, as offloading does; load a plain model")
        new = object.__new__(type(module))
        children = {key: child and copied(child, f"{name}.{key}", stock) for key, child in module._modules.items()}  # noqa: SLF001
        vars(new).update(vars(module), training=False, _compiled_call_impl=None, _modules=children)
        config = vars(module).get("config")
        if config is not None and not stock:
            if id(config) not in configs:
                configs[id(config)] = own = copy.deepcopy(config)
                own.output_attentions = own.output_hidden_states = False
                own._attn_implementation = attention  # noqa: SLF001
            new.config = configs[id(config)]
        if "forward" not in vars(module):
            _speed_up(new)
        return new

    return copied(model, type(model).__name__, False)


def fingerprint(model: Any) -> list[Any]:
    """Changes when a copy of ``model`` has gone stale: after a move, a cast, a new module or a training step."""
    marks: list[Any] = [(id(module), id(vars(module).get("forward"))) for module in model.modules()]
    marks += [(p.data_ptr(), p.dtype, 0 if p.is_inference() else p._version) for p in model.parameters()]  # noqa: SLF001
    # Writing through .data leaves the version as it was, so sample the weights that it transposes into a copy.
    transposed = [module.weight for module in model.modules() if type(module) is Conv1D and _wants_copy(module.weight)]
    return marks + [weight.detach()[::61, ::67].numpy().tobytes() for weight in transposed]


def transpose_in_place(model: Any) -> None:
    """For a model that is ours: store GPT-2's weights the way oneDNN likes them, so that no copy is needed."""
    for module in model.modules():
        if type(module) is Conv1D and _wants_copy(module.weight):
            module.weight.data = module.weight.data.T.contiguous().T


def _speed_up(module: Any) -> None:
    """Give a leaf a faster forward method that computes the same."""
    if type(module) is NewGELUActivation:  # eight kernels as written
        module.forward = functools.partial(nn.functional.gelu, approximate="tanh")
    elif type(module) in (nn.Linear, Conv1D) and _suits_onednn(module.weight):
        weight = module.weight.detach()
        module.forward = functools.partial(
            onednn_linear, weight.T.contiguous() if type(module) is Conv1D else weight, module.bias
        )


def onednn_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if x.dtype != weight.dtype:  # under autocast
        return nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # noqa: SLF001


def _wants_copy(weight: Tensor) -> bool:
    return _suits_onednn(weight) and not weight.T.is_contiguous()


def _suits_onednn(weight: Tensor) -> bool:
    """oneDNN beats PyTorch's default product at the few rows of a decode. Tiny layers would not repay its set-up."""
    plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    return plain and weight.numel() >= 1 << 16 and _has_onednn() and bool(torch.backends.mkldnn.enabled)


@functools.cache
def _has_onednn() -> bool:
    return platform.machine() in ("x86_64", "AMD64") and hasattr(torch.ops.mkldnn, "_linear_pointwise")
