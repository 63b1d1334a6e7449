"""The front door: a model and its tokenizer, ready to write under constraints."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from typing import Any

from ..common.profiling import Profile
from ..common.threads import in_thread
from ..constraints.vocabulary import Vocabulary
from ..engine.request import Request, RequestHandle
from ..errors import InputError
from ..runtime.families import Tuning
from ..runtime.loading import load
from ..search.options import flag, whole_number
from .loop import Loop
from .result import Result
from .session import Session, Sessions
from .stream import AsyncStream, Stream
from .warm_up import warm_up


class Decoder:
    """Constrained generation with ``model``, which is never changed. Calls from several threads share steps.

    ``backend`` is "auto", "triton", "native" or "torch". ``max_memory`` is how many bytes the running requests and the
    prefix cache may take besides the weights; other requests wait their turn. ``compile`` runs the layers through
    torch.compile, and ``quantize`` is "int8" or "int4" for weights in so many bits. ``allow_unlisted`` tries a model
    type that is not known to work.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        backend: str = "auto",
        *,
        max_memory: int | None = None,
        compile: bool = False,
        quantize: str | None = None,
        allow_unlisted: bool = False,
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        max_memory = None if max_memory is None else whole_number("max_memory", max_memory, 1)
        self.__wrapped__ = Sessions(backend, max_memory, _tuning(compile, quantize, allow_unlisted))
        session_of(self)
        Vocabulary.of(tokenizer)  # refuses a tokenizer that it cannot read

    @classmethod
    def from_pretrained(
        cls,
        name: Any,
        *,
        gguf_file: str | None = None,
        device: Any = None,
        dtype: Any = None,
        backend: str = "auto",
        max_memory: int | None = None,
        compile: bool = False,
        quantize: str | None = None,
        allow_unlisted: bool = False,
        trust_remote_code: bool = False,
        **loading: Any,
    ) -> "Decoder":
        """Load by hub name, folder or GGUF file: on the GPU if there is one, else on the CPU, in float32 arithmetic.

        ``gguf_file`` names a file in a repository or folder.
        """
        tuning = _tuning(compile, quantize, allow_unlisted)
        model, tokenizer, tuning = load(
            name, gguf_file, device, dtype, backend, tuning, trust_remote_code=trust_remote_code, **loading
        )
        return cls(
            model,
            tokenizer,
            backend,
            max_memory=max_memory,
            compile=compile,
            quantize=tuning.quantize,
            allow_unlisted=allow_unlisted,
        )

    @property
    def backend(self) -> str:
        """The one in use: "triton", "native" or "torch"."""
        return session_of(self).backend

    def generate(self, prompt: Any = "", include: Any = None, exclude: Any = None, **options: Any) -> Result:
        """Continue ``prompt`` with all of ``include`` and none of ``exclude``.

        A prompt is a string, chat messages, or audio for Whisper.
        An item of ``include`` is a phrase or a list of alternatives. docs/options.md lists the options.
        """
        session = session_of(self)
        return session.run([session.parse({"prompt": prompt, "include": include, "exclude": exclude}, options)])[0]

    def stream(self, prompt: Any = "", include: Any = None, exclude: Any = None, **options: Any) -> Stream:
        """The text of ``generate`` in pieces, each as soon as it can no longer change. Closing it ends the search."""
        session = session_of(self)
        return session.stream(session.parse({"prompt": prompt, "include": include, "exclude": exclude}, options))

    async def agenerate(self, prompt: Any = "", include: Any = None, exclude: Any = None, **options: Any) -> Result:
        """``generate`` for asyncio. The decoder works on a thread of its own, and cancelling ends the search."""
        loop, request = await _parsed(self, {"prompt": prompt, "include": include, "exclude": exclude}, options)
        return (await loop.run([request]))[0]

    def astream(self, prompt: Any = "", include: Any = None, exclude: Any = None, **options: Any) -> AsyncStream:
        """``stream`` for ``async for``. The request is read, and may be refused, when its first piece is awaited."""

        async def progress() -> AsyncGenerator[RequestHandle, None]:
            loop, request = await _parsed(self, {"prompt": prompt, "include": include, "exclude": exclude}, options)
            async with contextlib.aclosing(loop.progress([request], stream=True)) as handles:
                async for (handle,) in handles:
                    yield handle

        return AsyncStream(progress())

    def generate_batch(self, requests: Iterable[Mapping[str, Any]], **options: Any) -> list[Result]:
        """Search many requests together, each a dict of a prompt and its constraints. Results keep their order."""
        if isinstance(requests, str | Mapping) or not isinstance(requests, Iterable):
            raise InputError("generate_batch takes a list of requests, each a dict with a prompt")
        session, parsed = session_of(self), []
        session.parser.options(options)
        for index, request in enumerate(requests):
            try:
                parsed.append(session.parse(request, options))
            except InputError as error:
                raise type(error)(f"request {index}: {error}") from error
        return session.run(parsed)

    def warm_up(self) -> None:
        """Do now what the first requests would wait for: build tables, compile kernels and capture graphs."""
        warm_up(session_of(self))

    @contextlib.contextmanager
    def profile(self) -> Iterator[Profile]:
        """Count the steps, model rows and seconds by phase of all that the decoder does while the block is open."""
        with self.__wrapped__.meter.profile() as profile:
            yield profile


async def _parsed(decoder: Decoder, request: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[Loop, Request]:
    def parse() -> tuple[Loop, Request]:
        session = session_of(decoder)
        return Loop.of(session), session.parse(request, options)

    return await asyncio.wrap_future(in_thread(parse))


def _tuning(compile: Any, quantize: Any, allow_unlisted: Any) -> Tuning:
    if quantize not in (None, "int8", "int4"):
        raise InputError(f"quantize must be 'int8', 'int4' or None, not {quantize!r}")
    return Tuning(flag("compile", compile), quantize, flag("allow_unlisted", allow_unlisted))


def session_of(decoder: Decoder) -> Session:
    """For the package's own front ends."""
    return decoder.__wrapped__.current(decoder.model, decoder.tokenizer)
