"""Before "auto" trusts the fused step on a device, it runs a short search both ways. The model takes no part."""

import warnings

import torch
from torch import Tensor

from neurologic_kernels.forward import POSITION, TOKEN

from ..common.profiling import Meter
from ..engine.engine import Engine
from ..engine.request import Request
from ..errors import InputError
from ..runtime.families import Family
from ..runtime.graphs import Phase
from ..runtime.rows import Rows
from ..runtime.runner import ModelRunner
from .requests import RequestParser

_REQUEST = {"prompt": "a", "include": ["red wine", "dog"], "exclude": "a", "stop": "."}
_SIZES = {"preset": "paper", "num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 10, "lookahead_steps": 2}
_passed: set[torch.device] = set()


class _Dice(ModelRunner):
    """Its logits are one of a few fixed rows, chosen by the token and its position."""

    def _store_sources(self, *_: object) -> None:
        pass

    def _run(self, rows: Rows, phase: Phase, run: range | None = None) -> Tensor:
        faces = torch.randn(7, self.model.vocab, generator=torch.Generator().manual_seed(0)) * 3
        return faces.to(self.model.device, self.model.dtype)[(rows.table[:, TOKEN] + rows.table[:, POSITION]) % 7]


def step_works(model: Family, parser: RequestParser, budget: int) -> bool:
    if model.device in _passed:
        return True
    try:
        request = parser.parse(_REQUEST, _SIZES)
        expected = _tokens(model, "torch", request, budget)
    except InputError:  # this model cannot take the request, so nothing can be learnt
        return True
    try:
        found = _tokens(model, "triton", request, budget)
        assert found == expected, f"it wrote {found}, not {expected}"
    except Exception as error:  # a mismatch, or any failure to compile or launch
        warnings.warn(f"the fused step does not work on {model.device}, so PyTorch ops are used: {error}", stacklevel=2)
        return False
    _passed.add(model.device)
    return True


def _tokens(model: Family, backend: str, request: Request, budget: int) -> list[list[int]]:
    engine = Engine(_Dice(model, backend, Meter()), budget, ())
    handle = engine.add(request)
    while handle.outcome is None:
        engine.step()
    return [one.token_ids for one in handle.result().nbest]
