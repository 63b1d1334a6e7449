"""One model's engine and request parser, shared by the threads that call a decoder."""

import contextlib
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from neurologic_kernels import BackendError

from ..common.profiling import Meter
from ..common.threads import restarted_after_fork
from ..constraints.banlist import BanList
from ..engine.engine import Engine
from ..engine.request import Request, RequestHandle
from ..errors import InputError
from ..runtime.adapt import adapt
from ..runtime.cuda import CudaQueue
from ..runtime.devices import default_budget
from ..runtime.families import Tuning, unwrap
from ..runtime.runner import CACHED_STATES, ModelRunner
from ..runtime.shared_weights import EmbeddingWatch, fingerprint
from .requests import RequestParser
from .result import Result
from .stream import Stream
from .trial import step_works

_CACHED_TOKENS = 16_384  # without max_memory, the prefix cache holds so many, or one context
_NARROWEST = 4  # beams


class Session:
    """Whichever caller is waiting runs the next step, for all of them. For asyncio callers that is a ``Loop``."""

    def __init__(
        self, model: Any, tokenizer: Any, backend: str, max_memory: int | None, tuning: Tuning, meter: Meter
    ) -> None:
        try:
            self.model, self.backend = adapt(model, backend, tuning)
        except BackendError as error:
            raise InputError(str(error)) from error
        self.meter, self.fingerprint = meter, fingerprint(model)
        self.generation_config = config = unwrap(model).generation_config
        banned = [ids[0] for ids in config.bad_words_ids or () if len(ids) == 1]
        self._suppressed = [*(config.suppress_tokens or ()), *banned]
        self._budget = max_memory or default_budget(self.model.device)
        usual = max(_CACHED_TOKENS, self.model.context_length or 0) * self.model.slot_bytes
        usual += CACHED_STATES * self.model.state_bytes
        self._cache = max_memory or min(usual, self._budget // 4)
        self.parser = RequestParser(self.model, tokenizer, config, self._suppressed, self._budget, self.backend)
        if backend == "auto" and self.backend == "triton" and not step_works(self.model, self.parser, self._budget):
            self.backend = "torch"
            self.parser = RequestParser(self.model, tokenizer, config, self._suppressed, self._budget, self.backend)
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        self._message_ends = {*ends, tokenizer.eos_token_id} if self.model.state_width else set()
        graphs = self.backend == "triton" and self.model.device.type == "cuda"
        self.engine = self.new_engine(CudaQueue(self.model.device) if graphs else None)
        self._embeddings = EmbeddingWatch(self.model.module)
        self._start_threads()
        restarted_after_fork.add(self)

    def after_fork(self) -> None:
        """The requests that were running are the parent's."""
        if self._stepper is not None or not self.engine.idle:
            self.engine = self.new_engine(None)
        self._start_threads()

    def _start_threads(self) -> None:
        # A fast tokenizer raises if two threads change its settings at once.
        self.parsing: contextlib.AbstractContextManager[Any] = threading.RLock()
        # For its Loop, started on first use. It stays, since each new thread would fill another of malloc's arenas.
        self.thread = ThreadPoolExecutor(1, "neurologic-engine")
        self._changed = threading.Condition()
        self._stepper: int | None = None  # the thread that is in a step

    def new_engine(self, queue: CudaQueue | None) -> Engine:
        runner = ModelRunner(self.model, self.backend, self.meter, self._budget, queue, self._cache, self._message_ends)
        return Engine(runner, self._budget, self._suppressed)

    def parse(
        self,
        request: Mapping[str, Any],
        options: Mapping[str, Any],
        prefix: str = "",
        everywhere: BanList | None = None,
    ) -> Request:
        with self.parsing, self.meter.phase("compile"):
            scheduler, parsed = self.engine.scheduler, self.parser.parse(request, options, prefix, everywhere)
            # Each beam has recurrent state of its own, so a width that the caller has not asked for gives way.
            narrows = self.model.state_width and options.get("num_beams") is None
            while narrows and not scheduler.fits([parsed.widest]) and parsed.widest.options.num_beams > _NARROWEST:
                beams = max(_NARROWEST, parsed.widest.options.num_beams * 2 // 3)
                parsed = self.parser.parse(request, {**options, "num_beams": beams}, prefix, everywhere)
            scheduler.check([parsed.widest])
        self._drop_stale_cache(parsed)
        return parsed

    def _drop_stale_cache(self, request: Request) -> None:
        """The prefix cache serves only prompts, so only their tokens can have gone stale there."""
        tokens = [token for task in request.largest for token in task.prompt]
        if self._stepper != threading.get_ident() and self._embeddings.changed(tokens):
            self._take_turn(self.engine.runner.pool.clear_cache, bool)

    def run(self, requests: Sequence[Request]) -> list[Result]:
        """The first error is raised, and the other requests are aborted."""
        with contextlib.closing(self.outcomes(requests)) as handles:
            results = {index: handle.result() for index, handle in handles}
        return [results[index] for index in range(len(requests))]

    def outcomes(
        self, requests: Sequence[Request], at_once: int | None = None
    ) -> Generator[tuple[int, RequestHandle], None, None]:
        """Each request's place and handle, as it ends. At most ``at_once`` are in the engine at a time."""
        engine, added = self._engine_for_caller(), 0
        open_: dict[int, RequestHandle] = {}
        try:
            while open_ or added < len(requests):
                more = requests[added : added + (at_once or len(requests)) - len(open_)]
                open_.update(enumerate(engine.add_all(more), added))
                added += len(more)
                self._wait(engine, lambda: any(handle.outcome is not None for handle in open_.values()))
                for index in [index for index, handle in open_.items() if handle.outcome is not None]:
                    yield index, open_.pop(index)
        finally:
            self._abort(engine, list(open_.values()))

    def stream(self, request: Request) -> Stream:
        closed, started = threading.Event(), list[tuple[Engine, RequestHandle]]()

        def pieces() -> Generator[str, None, Result | None]:
            sent = 0
            with contextlib.closing(self.progress(request, closed, started.append)) as handles:
                for handle in handles:
                    if piece := handle.text[sent:]:
                        sent += len(piece)
                        yield piece
            return None if closed.is_set() else handle.result()

        def stop() -> None:
            closed.set()
            for engine, handle in started:
                self._abort(engine, [handle])

        return Stream(pieces(), stop)

    def progress(
        self,
        request: Request,
        closed: threading.Event | None = None,
        started: Callable[[tuple[Engine, RequestHandle]], object] = id,
    ) -> Generator[RequestHandle, None, None]:
        """Its handle, whenever that has more text, and last when it has its outcome, unless it is ``closed`` first."""
        engine, known, ended, closed = self._engine_for_caller(), 0, False, closed or threading.Event()
        handle = engine.add(request, stream=True)
        try:
            started((engine, handle))
            while not ended:
                self._wait(engine, lambda: handle.outcome is not None or len(handle.text) > known or closed.is_set())  # noqa: B023
                if closed.is_set():
                    return
                ended, known = handle.outcome is not None, len(handle.text)
                yield handle
        finally:
            self._abort(engine, [handle])

    def step_until(self, ready: Callable[[], bool]) -> None:
        self._wait(self.engine, ready)

    def release(self) -> None:
        """It never waits, since the garbage collector may close a stream at any point. A step releases for itself."""
        self._take_turn(self.engine.release, lambda: self._stepper is not None)

    def _engine_for_caller(self) -> Engine:
        """A plugin may call the decoder from inside a step, which cannot go on until that call returns."""
        return self.new_engine(None) if self._stepper == threading.get_ident() else self.engine

    def _wait(self, engine: Engine, ready: Callable[[], bool]) -> None:
        while not ready():
            if engine is self.engine:
                self._take_turn(engine.step, ready)
            else:
                engine.step()

    def _abort(self, engine: Engine, handles: Sequence[RequestHandle]) -> None:
        for handle in handles:
            engine.abort(handle.id)
        if handles and engine is self.engine:
            self.release()

    def _take_turn(self, work: Callable[[], object], needless: Callable[[], bool]) -> None:
        mine = False
        try:
            with self._changed:
                self._changed.wait_for(lambda: needless() or self._stepper is None)
                if needless():
                    return
                mine, self._stepper = True, threading.get_ident()
            work()
        finally:
            if mine:
                with self._changed:
                    self._stepper = None
                    self._changed.notify_all()


class Sessions:
    """A decoder's session. Once the model has changed, new requests get a new one."""

    def __init__(self, backend: str, max_memory: int | None, tuning: Tuning) -> None:
        self._tuning = tuning
        self._backend, self._max_memory, self.meter = backend, max_memory, Meter()
        self._lock = threading.Lock()
        self._session: Session | None = None

    def current(self, model: Any, tokenizer: Any) -> Session:
        with self._lock:
            if not self._session or fingerprint(model) != self._session.fingerprint:
                self._session = Session(model, tokenizer, self._backend, self._max_memory, self._tuning, self.meter)
            return self._session
