"""The suite for the HTTP server. It needs the load generator wrk, which shares the processor with the server."""

import json
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np

import nearbound

from ..approximate_peers import BEAMS
from ..results import Figure, Row
from ..sets import VectorSet

CONNECTIONS, SECONDS, K = 32, 4, 10
_SCRIPT = """
local requests, sent = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
function done(summary, latency)
  local e = summary.errors
  print(string.format('{"rate": %f, "p99": %f, "failed": %d}', summary.requests / summary.duration * 1e6,
    latency:percentile(99) / 1000, e.connect + e.read + e.write + e.status + e.timeout))
end
"""
# The usual service around Faiss: one search for each request, made in the event loop, which is its fastest place.
_PEER = """
import pickle, sys, faiss, fastapi, numpy, pydantic, uvicorn
index, app = pickle.load(open(sys.argv[1], "rb")), fastapi.FastAPI()
faiss.omp_set_num_threads(1)
class Query(pydantic.BaseModel):
    vector: list[float]
@app.post("/search")
async def search(request: fastapi.Request):
    query = numpy.array([Query.model_validate_json(await request.body()).vector], numpy.float32)
    distances, ids = index.search(query, 10)
    return fastapi.responses.JSONResponse({"ids": ids[0].tolist(), "distances": distances[0].tolist()})
uvicorn.run(app, port=int(sys.argv[3]), access_log=False, proxy_headers=False, log_level="warning")
"""
_OURS = "-m", "nearbound", "serve"
_open = build_opener(ProxyHandler({})).open


@contextmanager
def _serving(program: tuple[str, ...], path: Path) -> Iterator[tuple[str, int]]:
    """The server's address and process id, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, *program, path, "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                try:
                    _open(f"http://127.0.0.1:{port}/openapi.json").close()
                    break
                except OSError:
                    time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", server.pid
        finally:
            server.terminate()


def _load(url: str, folder: Path) -> dict[str, float]:
    options = "-t1", f"-c{CONNECTIONS}", f"-d{SECONDS}s", "--timeout=10s", f"-s{folder / 'script.lua'}"
    done = subprocess.run(["wrk", *options, f"{url}/search", "--", folder / "bodies"], capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def _load_while_saving(url: str, folder: Path, index: nearbound.Index) -> tuple[dict[str, float], int]:
    """Also counts the reloads that ended during the load."""
    saving = threading.Timer(0.3, index.save, [folder / "ours"])
    saving.start()
    measured, metrics = _load(url, folder), _open(f"{url}/metrics").read().decode()
    saving.join()
    return measured, int(float(metrics.partition('nearbound_reloads_total{outcome="loaded"}')[2].split()[0]))


def _peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _save_peer(data: VectorSet, recall: float, path: Path) -> str:
    """Faiss's flat index, or its graph with the narrowest beam that reaches the recall."""
    import faiss

    base, queries = data.for_peers
    index = faiss.IndexFlatL2(base.shape[1]) if recall == 1 else faiss.IndexHNSWFlat(base.shape[1], 16)
    if recall < 1:
        index.hnsw.efConstruction = 100
    index.add(base)
    for beam in BEAMS if recall < 1 else ():
        index.hnsw.efSearch = beam
        if data.recall(index.search(queries, K)[1], K) >= recall:
            break
    path.write_bytes(pickle.dumps(index))
    return "Faiss flat" if recall == 1 else "Faiss HNSW"


def _requests(data: VectorSet, recall: float) -> Iterator[Figure]:
    index = nearbound.Index(data.base, data.metric, recall=recall)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        index.save(folder / "ours")
        (folder / "script.lua").write_text(_SCRIPT)
        bodies = [json.dumps({"vector": query}) for query in data.for_peers[1].tolist()]
        (folder / "bodies").write_text("\n".join(bodies))
        with _serving(_OURS, folder / "ours") as (url, pid):
            found = [json.load(_open(f"{url}/search", body.encode()))["ids"] for body in bodies[:500]]
            calm, peak = _load(url, folder), _peak_megabytes(pid)
            busy, reloads = _load_while_saving(url, folder, index)
        peer = _save_peer(data, recall, folder / "peer")
        with _serving(("-c", _PEER), folder / "peer") as (url, pid):
            theirs, their_peak = _load(url, folder), _peak_megabytes(pid)
    note = f"recall {data.recall(np.array(found), K):.3f}; peak {peak:,.0f} MB"
    yield Figure("rate", "requests a second", calm["rate"], least=3000, note=note)
    yield Figure("p99", "ms", calm["p99"], most=25)
    yield Figure("rate across a reload", "requests a second", busy["rate"], least=3000, note=f"{reloads} reload")
    yield Figure("p99 across a reload", "ms", busy["p99"], most=25)
    yield Figure("failed requests", "wrong", calm["failed"] + busy["failed"] + (not reloads), most=0)
    note = f"its p99 {theirs['p99']:,.1f} ms; its peak {their_peak:,.0f} MB"
    yield Figure("beside a peer", "µs a request", 1e6 / calm["rate"], {peer: 1e6 / theirs["rate"]}, note=note)


def approximate(data: VectorSet) -> Iterator[Figure]:
    """wrk keeps 32 connections busy on loopback for 4 s, each request with one of 2,000 vectors and k of 10. The index
    has recall 0.95. In a second run, another process saves it again. The peer is one FastAPI route around Faiss."""
    return _requests(data, 0.95)


def exact(data: VectorSet) -> Iterator[Figure]:
    """The same, with an exact index."""
    return _requests(data, 1.0)


ROWS = {
    "serving": Row("Serving at recall 0.95", approximate, ("wordnet",)),
    "serving-exact": Row("Serving exact answers", exact, ("wordnet",)),
}
