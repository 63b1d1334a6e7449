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

from bench.synthetic import byte_level_tokenizer, sentencepiece_tokenizer, tiny_model
from neurologic_fast import Decoder

pretrained = functools.cache(
    functools.partial(Decoder.from_pretrained, dtype="float32" if torch.cuda.is_available() else None)
)
gc.freeze()  # or every full collection would walk all of torch and transformers
atexit.register(gc.unfreeze)
gc.set_threshold(20_000)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the cases that the markers `thin` and `slow` leave out")


def pytest_collection_modifyitems(config, items):
    seen, kept = collections.Counter(), []
    for item in items:
        mark, name = item.get_closest_marker("thin"), (item.path, item.originalname)
        usual = not item.get_closest_marker("slow") and (not mark or seen[name] % mark.args[0] == 0)
        if usual or config.getoption("--all"):
            kept.append(item)
        seen[name] += 1
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.fixture(scope="session")
def bpe():
    return byte_level_tokenizer()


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
