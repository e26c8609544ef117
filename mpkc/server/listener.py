"""Opens the server's socket, and runs uvicorn on it."""

import ipaddress
import logging
import signal
import socket
from math import ceil

import uvicorn

from mpkc.errors import InputError
from mpkc.runtime.model import Model
from mpkc.server.app import make_app
from mpkc.server.settings import Settings

log = logging.getLogger("mpkc")

# Linux would buffer megabytes for a client that has stopped reading, and so hide that it has.
SEND_BUFFER_BYTES = 1 << 17
# uvloop accepts one connection for each descriptor in a turn of its loop, and with many streams a turn takes several
# milliseconds. So the socket gets this many descriptors, or new clients would queue for their turns.
ACCEPTS_A_TURN = 16


def bind(host: str, port: int, may_be_public: bool) -> socket.socket:
    """Connections are refused until the server runs."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host} is not an address of this machine: {error}") from error
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not may_be_public and not ipaddress.ip_address(address[0]).is_loopback:
        raise InputError(f"other machines can reach --host {host}; pass --api-key KEY, or --no-api-key to go without")
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InputError(f"can't listen on {host}, port {port}: {error.strerror}") from error
    return listener


def run_server(model: Model, settings: Settings, listener: socket.socket) -> None:
    """Returns after SIGTERM or Ctrl-C, once the running requests have ended."""
    host, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        make_app(model, settings, ipaddress.ip_address(host).is_loopback),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        proxy_headers=False,
        http="h11",  # Unlike httptools, it limits the size of the headers.
        timeout_graceful_shutdown=ceil(settings.drain_timeout),
    )
    server = uvicorn.Server(config)
    # uvicorn raises a signal again after it has drained. With these handlers the model is then closed in good order.
    earlier = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        listener.listen(config.backlog)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        log.warning("serving %s at %s, with a context of %d tokens", settings.name, url, model.max_context)
        server.run([listener, *(listener.dup() for _ in range(ACCEPTS_A_TURN - 1))])
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
