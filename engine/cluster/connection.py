"""Connection to a Ray cluster, and the division of its resources among actors."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from fissure.engine.core.errors import InputError, get_first_line, require_extra
from fissure.engine.device.cpu import count_cores

_CORES_PER_ACTOR = 4  # beyond this, a small model's workers contend for the GIL
_CORES_PER_GPU = 16
_TOKEN = secrets.token_hex(32)  # Ray caches the first auth token for the lifetime of the process


class ActorResources(NamedTuple):
    cores: int
    gpus: int


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Connect to the Ray cluster at `address`. An existing connection from `ray.init` is reused."""
    with require_extra("ray"):
        import ray
        from ray._private import ray_constants
    if ray.is_initialized():
        yield
        return
    # Under `uv run`, Ray would upload the current directory to the cluster.
    env_vars = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    constants = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
    if address == "local":
        # These variables stop Ray from listening on the external address and from writing a token to ~.
        env_vars["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], constants["ENABLE_RAY_CLUSTER"] = "0", False
        env_vars["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN", _TOKEN)
    # Ray reads these variables into `ray_constants` on import, so `os.environ` affects only subprocesses.
    with _override_items(os.environ, env_vars), _override_items(vars(ray_constants), constants):
        local_options = {"num_cpus": count_cores(), "include_dashboard": False, "object_store_memory": 2**30}
        try:
            _require_listener(address)
            ray.init(
                address,
                logging_level=logging.ERROR,
                log_to_driver=False,
                **local_options if address == "local" else {},
            )
        except Exception as error:  # Ray's errors share no base class
            raise InputError(f"Cannot use --ray {address}: {get_first_line(error)}") from error
        try:
            yield
        finally:
            ray.shutdown()


def _require_listener(address: str) -> None:
    """Raise OSError if `address` accepts no connection, since Ray would retry for minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.port:
        socket.create_connection((url.hostname, url.port), timeout=10).close()


@contextmanager
def _override_items[T](mapping: MutableMapping[str, T], items: Mapping[str, T]) -> Iterator[None]:
    previous_items = {name: mapping[name] for name in items if name in mapping}
    mapping.update(items)
    try:
        yield
    finally:
        for name in items:
            mapping.pop(name, None)
        mapping.update(previous_items)


def plan_actor_resources(device: str, requested_cores: int | None) -> list[ActorResources]:
    """Return one entry per GPU. With no GPU, or if `device` is "cpu", return one per group of cores."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    node_capacities = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    if device != "cpu" and any(gpu_count for _, gpu_count in node_capacities):
        return [
            ActorResources(min(cpu_count // gpu_count, _CORES_PER_GPU), 1)
            for cpu_count, gpu_count in node_capacities
            for _ in range(gpu_count)
        ]
    if device == "cuda":
        raise InputError("Cannot use --device cuda. The Ray cluster has no GPU.")
    cores_per_actor = requested_cores or _CORES_PER_ACTOR
    resources = [
        ActorResources(min(cores_per_actor, cpu_count - first_core), 0)
        for cpu_count, _ in node_capacities
        for first_core in range(0, cpu_count, cores_per_actor)
    ]
    return resources or [ActorResources(1, 0)]  # an autoscaling cluster adds a node for this actor
