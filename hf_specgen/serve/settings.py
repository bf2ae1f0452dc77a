"""How a server is set up. It is plain data, so that Ray can send it to its replicas."""

from dataclasses import dataclass

MOST_BODY_BYTES = 4 << 20
DRAIN_SECONDS = 120  # that running requests get after SIGTERM


@dataclass(frozen=True)
class Settings:
    name: str  # of the model, for clients
    users: int = 1  # one for each API key
    max_new_tokens: int = 1024  # unless a request says
    most_running: int | None = None
    most_waiting: int = 256
    cache_bytes: int | None = None
