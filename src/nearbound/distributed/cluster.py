"""Joins a Ray cluster, or starts one that stays on this machine, and collects results from it."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

_OBJECT_STORE_BYTES = 2**29  # it holds only queries, answers and the rows on their way into a shard
_connecting = threading.Lock()
_own_session: str | None = None  # the node of the Ray that was started here


def import_ray() -> Any:
    try:
        import ray
    except ModuleNotFoundError as error:
        raise ValueError(f'Shards need {error.name}. In a clone of nearbound, run: pip install ".[ray]"') from None
    return ray


@contextmanager
def contained() -> Iterator[None]:
    """A Ray that is started within it listens on loopback only, and contacts nothing else.

    Left alone, Ray listens on every interface, even when it is given 127.0.0.1. Its API server, which runs with
    the dashboard and the usage statistics both off, probes the metadata addresses of three clouds. Nothing here
    needs that server and no setting stops it, so its start is skipped. If Ray renames either name, this raises.
    """
    import_ray()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # for good, as Ray Data reads it much later
    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),  # despite its name, it works on Linux
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.services.start_api_server", return_value=(None, None)),
    ):
        yield


# Ray would ask Google's metadata service about any TPU that it found.
LOCAL_NODE: dict[str, Any] = {"include_dashboard": False, "num_gpus": 0, "resources": {"TPU": 0}}


def connect(address: str | None = None) -> Any:
    """The `ray` module, connected: as it already was, or to `address` or RAY_ADDRESS, or else to a new local Ray."""
    global _own_session
    ray = import_ray()
    os.environ.setdefault("RAY_DATA_USAGE_DISABLED", "1")  # or Ray Data would look for a Prometheus server
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with _connecting:
        if ray.is_initialized():
            if address and _own_session == ray.get_runtime_context().get_node_id():
                raise ValueError(f"This process runs a local Ray, so it cannot join {address}. Call ray.shutdown().")
        elif (address := address or os.environ.get("RAY_ADDRESS") or "local") != "local":
            ray.init(address, **quiet)
        else:
            with contained():
                ray.init("local", object_store_memory=_OBJECT_STORE_BYTES, **LOCAL_NODE, **quiet)
            _own_session = ray.get_runtime_context().get_node_id()
    return ray


def working_nodes() -> list[tuple[str, int]]:
    """The id and the CPUs of each live node that has any."""
    nodes = [(n["NodeID"], int(n["Resources"].get("CPU", 0))) for n in import_ray().nodes() if n["Alive"]]
    return sorted(node for node in nodes if node[1])


def results(references: list[Any], timeout: float | None = None) -> list[Any]:
    """Every result, or an error: the one that the library raised, or ConnectionError if Ray lost the work."""
    ray = import_ray()
    try:
        return ray.get(references, timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        raise TimeoutError(f"Not every shard answered within {timeout:g} s.") from None
    except ray.exceptions.RayError as error:
        cause: BaseException = error
        while isinstance(cause, ray.exceptions.RayTaskError):
            cause = cause.cause
        if isinstance(cause, ray.exceptions.RayError):
            raise ConnectionError(f"Ray lost a shard and could not get it back: {cause}") from error
        raise cause from None
