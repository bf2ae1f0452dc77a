"""This process's connection to Ray, which lasts for as long as anything of ours uses it."""

import logging
import os
import threading
from importlib.util import find_spec
from typing import Any

_lock = threading.RLock()
_users, _is_ours = 0, False


def join(address: str | None, **options: Any) -> Any:
    """Returns the module `ray`. Without an `address` or an earlier connection, it starts a local cluster."""
    global _users, _is_ours
    if find_spec("ray") is None:
        raise ValueError('This needs Ray: run `pip install "hf_specgen[ray]"`.')
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address is None:  # at Ray's usual low priority, a busy target would starve its drafter
        os.environ.setdefault("RAY_worker_niceness", "0")
    import ray

    with _lock:
        if not ray.is_initialized():
            local = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
            try:
                ray.init(**local if address is None else {"address": address}, logging_level=logging.WARNING, **options)
            except ConnectionError as error:
                raise OSError(f"No Ray cluster answers at {address!r}: start one with `ray start --head`.") from error
            _is_ours = True
        elif address not in (None, "auto") and _port(address) != _port(own := ray.get_runtime_context().gcs_address):
            raise ValueError(f"This process is connected to Ray at {own}, and can use only one cluster: use that one.")
        _users += 1
    return ray


def leave() -> None:
    """The last user ends a connection that `join` made, and with it any local cluster."""
    global _users, _is_ours
    import ray

    with _lock:
        _users -= 1
        if not _users and _is_ours:
            _is_ours = False
            ray.shutdown()


def this_node() -> Any:
    """The scheduling strategy that keeps an actor on this machine."""
    import ray

    node = ray.get_runtime_context().get_node_id()
    return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)


def cores_here() -> int:
    """As Ray counts them, which heeds a container's limit."""
    import ray

    node = ray.get_runtime_context().get_node_id()
    return int(next(one for one in ray.nodes() if one["NodeID"] == node)["Resources"].get("CPU", 1))


def _port(address: str) -> str:
    """One host can have many names."""
    return address.rpartition(":")[2]
