"""Following the file, in this process and as the command."""

import os
import re
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from serving import ask, metric, piled_up, until

import nearbound
from nearbound.cli.app import run
from nearbound.files.container import Container
from nearbound.server import reloading
from nearbound.server.metrics import Metrics
from nearbound.server.reloading import Reloader


def version(name, dim=4):
    return nearbound.Index(np.eye(2000, dim) + 1, ids=[f"{name}{n}" for n in range(2000)], method="plain")


def first_id(client, dim=4):
    return ask(client, "/search", vector=[2] + [1] * (dim - 1), k=1)["ids"][0]


@pytest.mark.parametrize("copy", [True, False])
def test_waiting_requests_finish_on_the_file_that_they_came_for(serve, path, copy):
    if os.name == "nt" and not copy:
        pytest.skip("Windows cannot replace a mapped file")
    client = serve(version("old"), copy=copy)
    with piled_up(client, [("/search", {"vector": [2, 1, 1, 1], "k": 1})] * 3) as replies:
        version("new", dim=5).save(path)
        until(lambda: metric(client, "reloads_total", outcome="loaded"))

    assert [reply.result().json()["ids"] for reply in replies] == [["old0"]] * 3
    assert first_id(client, dim=5) == "new0"


def _flip_a_vector(data):
    middle = data.index(bytes([1] * 1000)) + 500  # far from any row that a first search would read
    return data[:middle] + b"\7" + data[middle + 1 :]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [(lambda data: b"", "empty"), (lambda data: data[:-100], "cut short"), (_flip_a_vector, "checksum")],
)
def test_a_damaged_file_written_over_the_good_one_changes_nothing(serve, path, tmp_path, damage, reason):
    client = serve(version("old"))
    version("new").save(tmp_path / "new")
    whole = (tmp_path / "new").read_bytes()

    path.write_bytes(damage(whole))
    until(lambda: reason in (client.get("/info").json()["reload_problem"] or ""))
    assert first_id(client) == "old0" and client.get("/health").status_code == 200

    path.write_bytes(whole)
    until(lambda: first_id(client) == "new0")
    assert client.get("/info").json()["reload_problem"] is None


def test_a_file_that_is_emptied_while_its_header_is_read(path, monkeypatch):
    version("old").save(path)
    file, read_header = Reloader(path, None, True, Metrics()), Container._read_header
    version("new").save(path)

    def emptying(container, data):
        path.write_bytes(b"")  # as `cp` begins; reading a mapping of it would now end the process
        return read_header(container, data)

    monkeypatch.setattr(Container, "_read_header", emptying)
    file.refresh()
    assert "old0" in file.current.saved and "damaged" in file.problem


def test_a_file_that_found_no_room_is_tried_again(path, monkeypatch):
    version("old").save(path)
    file = Reloader(path, None, True, Metrics())
    version("new").save(path)
    monkeypatch.setattr(reloading, "_SECONDS_BETWEEN_TRIES", 0)
    with monkeypatch.context() as full:
        full.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
        file.refresh()
    assert "old0" in file.current.saved and "TMPDIR" in file.problem
    file.refresh()
    assert "new0" in file.current.saved and file.problem is None


def test_a_missing_file_and_a_swapped_link(path, tmp_path):
    for name in ("a", "b"):
        version(name).save(tmp_path / name)
    path.symlink_to(tmp_path / "a")
    file = Reloader(path, None, True, Metrics())
    first = weakref.ref(file.current.saved)

    path.unlink()
    file.refresh()
    assert "a0" in file.current.saved and "No such file" in file.problem
    path.symlink_to(tmp_path / "b")
    file.refresh()
    assert "b0" in file.current.saved and first() is None


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(["--host", "0.0.0.0"], "needs a token"), (["--host", ""], "needs a token"), (["--port", "0"], "No such file")],
)
def test_the_command_refuses_to_start(path, capsys, monkeypatch, arguments, reason):
    monkeypatch.delenv("NEARBOUND_TOKEN", raising=False)
    with pytest.raises(SystemExit, match="1"):
        run(["serve", str(path), *arguments])
    assert reason in capsys.readouterr().err


def test_the_command_drops_no_request_across_reloads(path, tmp_path):
    version("a").save(path)
    (tmp_path / "token").write_text((token := os.urandom(16).hex()) + "\n")
    command = [sys.executable, "-m", "nearbound", "serve", path, "--port", "0", "--token-file", tmp_path / "token"]
    seen, done = [[] for _ in range(4)], threading.Event()

    def keep_asking(answers):
        with httpx.Client(base_url=url, headers={"authorization": f"Bearer {token}"}, trust_env=False) as client:
            client.timeout = None
            while not done.wait(0.002):
                answers.append(first_id(client))

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(4) as pool:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
            askers = [pool.submit(keep_asking, answers) for answers in seen]
            for name in "abc":
                version(name).save(path)
                until(lambda last=[f"{name}0"]: all(a[-1:] == last for a in seen) or any(a.done() for a in askers))
            done.set()
            assert [asker.result() for asker in askers] == [None] * 4
            assert httpx.get(f"{url}/info?token={token}", trust_env=False, timeout=None).status_code == 401
            with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as line, pytest.raises(ConnectionError):
                line.sendall(b"GET /health HTTP/1.1\r\nLong: " + b"x" * 2**25)
        finally:
            done.set()
            server.terminate()
        log = server.stderr.read()

    assert all(answers == sorted(answers) and set(answers) == {"a0", "b0", "c0"} for answers in seen)
    assert "Loaded the new" in log and token not in log and "Traceback" not in log
