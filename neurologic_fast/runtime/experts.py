"""A mixture of experts under CUDA graphs.

torch's grouped product reads the experts' sizes back to the host, except in bfloat16 on Hopper and on Blackwell's
data-centre cards. During a capture transformers then takes "batched_mm", which copies an expert's weights for each row.
"""

import torch
from torch import Tensor, nn


def keep_experts_on_device(body: nn.Module) -> bool:
    """Give the experts of a shared-weight copy the grouped product, if that reads nothing back. False if it would."""
    experts = [layer for name, layer in body.named_modules() if name.rpartition(".")[2] == "experts"]
    if not all(hasattr(layer, "config") and all(map(has_grouped_kernel, layer.parameters())) for layer in experts):
        return False
    for layer in experts:
        layer.config._experts_implementation = "grouped_mm"  # noqa: SLF001
    return True


def has_grouped_kernel(weight: Tensor) -> bool:
    nvidia = weight.is_cuda and not torch.version.hip
    return nvidia and weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
