"""Before "auto" trusts the fused step on a device, it runs a short search both ways. The model takes no part."""

import dataclasses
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
from ..search.guess import TextScan, own_choice, scan_together
from .requests import RequestParser

_REQUEST = {"prompt": "a", "include": ["red wine", "dog"], "exclude": "a", "stop": "."}
_SIZES = {"preset": "paper", "num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 10, "lookahead_steps": 2}
_PENALIZED = {"preset": "fast", "num_beams": 2, "max_new_tokens": 3, "repetition_penalty": 1.3}
_passed: set[torch.device] = set()


class _Dice(ModelRunner):
    """Its logits are one of a few fixed rows, chosen by the token and its position."""

    def _store_sources(self, *_: object) -> None:
        pass

    def _run(self, rows: Rows, phase: Phase, run: range | None = None) -> Tensor:
        return _faces(self.model)[(rows.table[:, TOKEN] + rows.table[:, POSITION]) % 7]


def _faces(model: Family) -> Tensor:
    faces = torch.randn(7, model.vocab, generator=torch.Generator().manual_seed(0)) * 3
    return faces.to(model.device, model.dtype)


def step_works(model: Family, parser: RequestParser, budget: int) -> bool:
    if model.device in _passed:
        return True
    try:
        requests = [parser.parse(_REQUEST, _SIZES), parser.parse({"prompt": "a", "exclude": "a"}, _PENALIZED)]
        expected = [_tokens(model, "torch", request, budget) for request in requests]
    except InputError:  # this model cannot take the request, so nothing can be learnt
        return True
    try:
        found = [_tokens(model, "triton", request, budget) for request in requests]
        assert found == expected, f"it wrote {found}, not {expected}"
        guessed, right = (_guesses(model, backend, requests[1]) for backend in ("triton", "torch"))
        assert guessed == right, f"it guessed {guessed}, not {right}"
    except Exception as error:  # a mismatch, or any failure to compile or launch
        warnings.warn(f"the fused step does not work on {model.device}, so PyTorch ops are used: {error}", stacklevel=2)
        return False
    _passed.add(model.device)
    return True


def _guesses(model: Family, backend: str, request: Request) -> list[list[int]]:
    """Those with which the model runs ahead of a reply: for a greedy text and a sampled one."""
    greedy, faces = request.tasks[0], _faces(model)
    sampled = greedy._replace(options=dataclasses.replace(greedy.options, do_sample=True, top_k=8, top_p=0.9))
    text = tuple(faces[0].topk(2).indices.tolist())  # so that the penalty changes the guess
    scans = [TextScan(task, text, own_choice(task, model)) for task in (greedy, sampled)]
    return scan_together(faces[:2], scans, backend).guesses.tolist()


def _tokens(model: Family, backend: str, request: Request, budget: int) -> list[list[int]]:
    engine = Engine(_Dice(model, backend, Meter()), budget, ())
    handle = engine.add(request)
    while handle.outcome is None:
        engine.step()
    return [one.token_ids for one in handle.result().nbest]
