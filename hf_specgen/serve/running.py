"""Runs the server in this process."""

import ipaddress
import logging
import signal
import socket
import sys

import uvicorn

from .app import make_app
from .local import Loader, LocalService
from .settings import DRAIN_SECONDS, Settings

logger = logging.getLogger(__name__)


def serve_here(load: Loader, settings: Settings, host: str, port: int) -> None:
    with bound_socket(host, port, settings) as listener:
        service = LocalService(load, settings)
        config = uvicorn.Config(
            make_app(service, settings), log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS
        )
        # Once it has drained, uvicorn raises the signal again, which would end the process as a failure.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        server = uvicorn.Server(config)
        listener.listen(config.backlog)
        announce(settings, host, listener.getsockname()[1])
        try:
            server.run([listener])
        finally:
            service.close()


def bound_socket(host: str, port: int, settings: Settings) -> socket.socket:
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
    if not settings.api_keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning(
            "Anyone who can reach this machine can use this server, and all share its tables: add `--api-key`."
        )
    return listener


def announce(settings: Settings, host: str, port: int) -> None:
    print(
        f"Serving {settings.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1",
        file=sys.stderr,
        flush=True,
    )
