"""Listens on a port until SIGTERM, and then drains."""

import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import closing

import uvicorn

from .app import make_app
from .protocol import Service
from .settings import DRAIN_SECONDS, Settings

logger = logging.getLogger(__name__)


def run_server(start: Callable[[], Service], settings: Settings, keys: Sequence[str], host: str, port: int) -> None:
    with _bound_socket(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not keys and not ipaddress.ip_address(address).is_loopback:
            logger.warning("Anyone who can reach this machine can use this server and its tables: add `--api-key`.")
        with closing(start()) as service:
            app = make_app(service, settings, keys)
            server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS))
            # Once it has drained, uvicorn raises the signal again, which would end the process as a failure.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            listener.listen(server.config.backlog)
            url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
            print(f"Serving {settings.name} at {url}", file=sys.stderr, flush=True)
            server.run([listener])


def _bound_socket(host: str, port: int) -> socket.socket:
    """It is bound before the model is loaded, so that a port in use is found at once. It does not listen yet."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(
            f"Cannot listen on {host}, port {port} ({error.strerror}): change `--host` or `--port`."
        ) from None
    return listener
