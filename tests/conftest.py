import atexit
import collections
import functools
import gc
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from neurologic_fast import Decoder
from support.synthetic import byte_level_tokenizer, sentencepiece_tokenizer, tiny_model

pretrained = functools.cache(
    functools.partial(Decoder.from_pretrained, dtype="float32" if torch.cuda.is_available() else None)
)
gc.freeze()  # or every full collection would walk all of torch and transformers
atexit.register(gc.unfreeze)
gc.set_threshold(20_000)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the cases that the markers `thin` and `slow` leave out")


@pytest.hookimpl(tryfirst=True)  # before -k, so that a selection does not change which cases CI would run
def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    tests = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("slow"):
            tests[item.path, item.originalname].append(item)
    kept = {item for cases in tests.values() for item in covering(cases)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def covering(cases):
    """Of a `thin` test, few cases in which every value of every parameter occurs.

    The first case is among them, and so is each that has the values which the marker names: those of a default path.
    """
    if not (mark := cases[0].get_closest_marker("thin")) or len(cases) == 1:
        return cases
    params = {case: case.callspec.params for case in cases}
    values = {case: {(name, repr(value)) for name, value in params[case].items()} for case in cases}
    kept = [cases[0], *(case for case in cases if mark.kwargs and mark.kwargs.items() <= params[case].items())]
    while missing := set().union(*values.values()).difference(*map(values.get, kept)):
        kept.append(max(cases, key=lambda case: len(values[case] & missing)))
    return kept


@pytest.fixture(scope="session")
def bpe():
    return byte_level_tokenizer()


@pytest.fixture(autouse=True)
def leaves_no_state(bpe):
    """A test that changes what the others share fails itself, and not some later one."""

    def state():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        numbers = torch.get_default_dtype(), torch.get_float32_matmul_precision()
        return modes, numbers, len(bpe), bpe.padding_side, bpe.model_max_length, bpe.pad_token, bpe.chat_template

    before = state()
    yield
    assert state() == before


@pytest.fixture(scope="session", params=["byte-level", "sentencepiece"])
def tokenizer(request, bpe):
    return bpe if request.param == "byte-level" else sentencepiece_tokenizer()


@pytest.fixture(scope="session")
def device():
    """Where the kernels run: a GPU if there is one, else the interpreter."""
    pytest.importorskip("triton")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def tiny(bpe):
    return Decoder(tiny_model("gpt2", len(bpe)), bpe)


@pytest.fixture(scope="session")
def tiny_folder(bpe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model("gpt2", len(bpe)).save_pretrained(folder)
    bpe.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def gpt2():
    return pretrained("openai-community/gpt2")


@pytest.fixture(scope="session")
def smol():
    return pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def t5():
    return pretrained("google-t5/t5-small")
