"""The Ray that starts by default."""

import pytest


def test_it_stays_on_loopback_and_runs_nothing_that_calls_out(ray_settings, python):
    pytest.importorskip("ray")
    python(
        """
        import ipaddress, os, psutil, pytest, ray
        from nearbound.distributed import build
        from nearbound.distributed.cluster import connect

        assert build([[1, 0], [0, 1], [1, 1]], "items.nearbound").search([0, 2], k=2).ids.tolist() == [1, 2]

        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets, commands = [], []
        for process in processes:
            try:
                sockets += process.net_connections()
                commands += process.cmdline()
            except psutil.NoSuchProcess:
                pass
        addresses = {end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end}
        assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses
        assert any("raylet" in word for word in commands)
        assert not any(word.endswith("dashboard.py") for word in commands)  # it probes cloud metadata addresses
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0" and ray._raylet.get_authentication_mode() == 1

        with pytest.raises(ValueError, match="runs a local Ray"):
            connect(ray.get_runtime_context().gcs_address)
        """
    )
