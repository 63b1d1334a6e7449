"""neurologic-fast serve"""

import argparse
import atexit
import gc
import importlib.util
import ipaddress
import os
import signal
import socket
import sys
from typing import Any

from ...api.decoder import Decoder
from ...api.files import cells
from ...api.files.terms import banned_phrases, read_terms
from ...api.glossary import Glossary
from ...common.threads import in_thread
from ...constraints.banlist import BanList
from ...errors import InputError
from .arguments import API_KEY
from .common import bars_only_on_a_terminal, open_text, say

_LOADING = ("device", "dtype", "backend", "max_memory", "quantize", "compile", "allow_unlisted", "trust_remote_code")
_SWITCH_SECONDS = 1e-4  # a step gives up the GIL at every op, and would wait 5 ms for it each time during a compile
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection, or they would send into a closing one


def serve(arguments: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise InputError("the server needs the serve extra: pip install 'neurologic-fast[serve]'")
    import uvicorn

    keys = [key.strip() for key in arguments.api_key or [os.environ.get(API_KEY)] if key is not None]
    if not all(keys):
        raise InputError(f"the API key is empty. For a server without one, give neither --api-key nor {API_KEY}")
    with _bound(arguments.host, arguments.port) as listener:
        host, port = listener.getsockname()[:2]
        if not keys and not ipaddress.ip_address(host).is_loopback:
            say(f"warning: there is no API key, so anyone who can reach {host} can use the model")
        app = in_thread(lambda: _app(arguments, keys), daemon=True).result()  # this thread gets no OpenMP team
        gc.freeze()  # or a full collection would stop every stream while it walks torch and transformers
        atexit.register(gc.unfreeze)  # or Triton's bindings would report leaks
        sys.setswitchinterval(_SWITCH_SECONDS)
        # An access log would show query strings. /metrics counts the requests.
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, ws="none", timeout_keep_alive=_KEEP_ALIVE_SECONDS
        )
        server = uvicorn.Server(config)
        signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again, once the requests have ended
        listener.listen(config.backlog)
        say(f"serving on http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        server.run([listener])
    return 0


def _bound(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use is refused at once. It does not listen yet."""
    try:
        if not 0 <= port < 1 << 16 or not host:
            raise OSError("there is no such address")
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host!r}, port {port}: {error}") from error
    return listener


def _app(arguments: argparse.Namespace, keys: list[str]) -> Any:
    from ..server.app import ServerSettings, create_app

    banned = [phrase for flag in arguments.exclude for phrase in cells.alternatives(flag)]
    banned += [phrase for path in arguments.exclude_file for phrase in banned_phrases(open_text(path, arguments))]
    settings = ServerSettings(
        arguments.served_model_name or arguments.model,
        arguments.max_body,
        arguments.max_queue,
        arguments.max_compile_seconds,
        arguments.max_beams,
        keys,
        BanList(banned),
        Glossary(read_terms(open_text(arguments.glossary, arguments))) if arguments.glossary else None,
    )
    loading = {name: getattr(arguments, name) for name in _LOADING}
    given = {"revision": arguments.revision, "gguf_file": arguments.gguf_file, "src_lang": arguments.source_language}
    loading |= {name: value for name, value in given.items() if value}
    bars_only_on_a_terminal()
    return create_app(Decoder.from_pretrained(arguments.model, **loading), settings)
