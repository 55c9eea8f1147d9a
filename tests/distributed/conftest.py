import os
import sys
import tempfile

import pytest


@pytest.fixture(scope="session")
def ray_settings():
    """A token and a folder for these tests alone, so that they touch nothing of the user's own Ray."""
    root = "/tmp" if sys.platform == "darwin" else None  # its usual folder is too long for a socket's path
    short = tempfile.TemporaryDirectory(prefix="ray", dir=root, ignore_cleanup_errors=True)
    with short as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(32).hex())
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_worker_niceness", "0")  # at Ray's usual 15, its workers starve beside other tests
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="module")
def cluster(ray_settings):
    """A real Ray of two nodes with a CPU each, on loopback."""
    ray = pytest.importorskip("ray")
    if sys.platform == "win32":
        pytest.skip("Ray does not support several nodes on Windows")
    from ray.cluster_utils import Cluster

    from nearbound.distributed.cluster import LOCAL_NODE, connect, contained

    node = {**LOCAL_NODE, "num_cpus": 1, "object_store_memory": 80 * 2**20}
    with contained():
        checks = {"health_check_period_ms": 300, "health_check_initial_delay_ms": 0}
        cluster = Cluster(True, head_node_args={**node, "_system_config": checks, "no_monitor": True})
        try:
            cluster.add_node(**node)
            connect(cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
