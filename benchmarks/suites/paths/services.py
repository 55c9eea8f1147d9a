"""The jobs that leave this process: HTTP, Ray and a GPU. Each function's docstring introduces its table."""

import http.client
import json
import os
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import Any

import psutil

import nearbound

from ...measure import US, Sides, timed
from ...results import Figure
from .. import server
from . import peers, tasks
from .faiss_actors import FaissActors
from .harness import THREADS, USUAL, Input, Job, K, at_three_sizes, best_of

_ACTORS = "Faiss actors"
# The usual service around a peer: each request is answered in the event loop, which is its fastest place.
_PEER = """
import pickle, sys, fastapi, numpy, pydantic, threadpoolctl, uvicorn
held, app = pickle.load(open(sys.argv[1], "rb")), fastapi.FastAPI()
threadpoolctl.threadpool_limits(1)
class Query(pydantic.BaseModel):
    vector: list[float] | None = None
    vectors: list[list[float]] | None = None
    id: int | None = None
    text: str | None = None
    user: int | None = None
def route(path, answer):
    @app.post(path)
    async def respond(request: fastapi.Request):
        first, second = answer(Query.model_validate_json(await request.body()))
        return fastapi.responses.JSONResponse({"first": first.tolist(), "second": second.tolist()})
if isinstance(held, tuple):
    route("/recommend", lambda q: held[0].recommend(q.user, held[1][q.user], 10))
elif hasattr(held, "retrieve"):
    route("/search", lambda q: held.retrieve([q.text.split()], k=10, show_progress=False))
else:
    route("/search", lambda q: held.search(numpy.array(q.vectors or [q.vector], numpy.float32), 10))
    route("/similar", lambda q: held.search(held.reconstruct_n(q.id, 1), 11))
@app.get("/health")
async def health():
    return {"status": "ok"}
uvicorn.run(app, port=int(sys.argv[3]), access_log=False, proxy_headers=False, log_level="warning")
"""
# For each peer: the usual size, what we and it serve, and the requests, each with a function that makes its body.
_SERVED: dict[str, tuple[int, Callable[[Input], tuple], dict[str, Any]]] = {
    "Faiss": (
        USUAL,
        lambda data: (nearbound.Index(data.rows, "euclidean"), peers.flat(data.rows)),
        {
            "`/search`": lambda data, n: {"vector": data.queries[n].tolist()},
            "`/search`, up to 50 vectors": lambda data, _: {"vectors": data.queries[:50].tolist()},
            "`/similar`": lambda _, n: {"id": n},
            **dict.fromkeys(("`/health`", "`/info`", "`/metrics`")),
        },
    ),
    "bm25s": (USUAL, tasks.ranked_texts, {"`/search`, a text": lambda data, n: {"text": data.texts[n]}}),
    "implicit": (
        tasks.LOGGED,
        lambda data: (tasks.recommenders(data)[0], tasks.recommenders(data)[1:]),
        {"`/recommend`": lambda _, n: {"user": n}},
    ),
}


def _served_beside(peer: str) -> Iterator[Figure]:
    usual, make, requests = _SERVED[peer]

    @cache
    def started(data: Input) -> dict[str, tuple[str, int]]:
        ours, theirs = make(data)
        ours.save(data.folder / US)
        (data.folder / peer).write_bytes(pickle.dumps(theirs))
        programs = {US: server._OURS, peer: ("-c", _PEER)}
        return {side: servers.enter_context(server._serving(how, data.folder / side)) for side, how in programs.items()}

    def request(pid: int, connection: http.client.HTTPConnection, path: str, bodies: list) -> None:
        for body in bodies:
            connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            assert reply.read() and reply.status == 200

    def sides(case: str, data: Input) -> Sides:
        path, body, calls = case.split("`")[1], requests[case], {}
        bodies = [body and json.dumps(body(data, n)).encode() for n in range(5)]
        for side, (url, pid) in started(data).items():
            if side == US or path not in ("/info", "/metrics"):
                connection = servers.enter_context(closing(http.client.HTTPConnection(url.removeprefix("http://"))))
                calls[side] = partial(request, pid, connection, path, bodies)
        return calls

    def measure(call: partial, ours: bool) -> tuple[float, float]:
        return best_of(call, ours)[0], server._peak_megabytes(call.args[0])

    with ExitStack() as servers:
        yield from at_three_sizes({case: Job(partial(sides, case), 1, usual) for case in requests}, measure)


def served(_: str) -> Iterator[Figure]:
    """Five requests, one after another on one connection, beside a FastAPI route around a peer. Memory is the whole \
server's."""
    for peer in _SERVED:
        yield from _served_beside(peer)


def sharded(_: str) -> Iterator[Figure]:
    """Two shards on a Ray that stays on this machine, beside two Ray actors that each hold a flat Faiss index, merged \
with NumPy. `build` runs once, and starts the workers; only ours writes files. Memory is that of each side's actors."""
    from nearbound.distributed import build
    from nearbound.distributed.cluster import connect

    built: dict[tuple[int, str], Any] = {}

    def building(data: Input) -> Sides:
        def make(side: str, maker: Callable[[], Any]) -> Any:
            index = built[data.count, side] = maker()
            index.search(data.queries)
            return index

        makers = {
            US: partial(build, data.rows, data.folder / "shards", THREADS, metric="euclidean"),
            _ACTORS: partial(FaissActors, data.rows, THREADS),
        }
        return {side: partial(make, side, maker) for side, maker in makers.items()}

    def asking(call: Callable[[Any, Input], Any]) -> Job:
        return Job(lambda data: {side: partial(call, built[data.count, side], data) for side in (US, _ACTORS)})

    def measure(call: partial, _: bool) -> tuple[float, float]:
        if isinstance(call.args[0], str):  # a side's name, so this builds
            _retire_idle_workers(ray)
            seconds, index = timed(call)
        else:
            seconds, index = best_of(call, True)[0], call.args[0]
        return seconds, _actor_megabytes(ray, index)

    jobs = {
        "`build` and a batch": Job(building),
        "`search`": asking(lambda index, data: index.search(data.queries)),
        "`search`, one query": asking(lambda index, data: index.search(data.queries[0])),
        "`similar`, 100 ids": asking(lambda index, _: index.similar(range(100))),
        "`within`": asking(lambda index, data: index.within(data.queries, 2.0)),
        "`get`, 100 ids": asking(lambda index, _: index.get(range(100))),
    }
    ray = connect("local")
    try:
        yield from at_three_sizes(jobs, measure)
    finally:
        built.clear()
        ray.shutdown()


def _retire_idle_workers(ray: Any) -> None:
    """Ray keeps spare workers, which would be a gift to whichever side came first."""

    @ray.remote(num_cpus=1, max_calls=1)
    def occupy() -> None:
        time.sleep(0.5)

    ray.get([occupy.remote() for _ in range(THREADS)])


def _actor_megabytes(ray: Any, index: Any) -> float:
    pids = ray.get([actor.__ray_call__.remote(lambda _: os.getpid()) for actor in index._actors])
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / 1e6


def on_a_gpu(_: str, device: str = "cuda") -> Iterator[Figure]:
    """Rows and queries are on the GPU already, and the peer is PyTorch in float32. Memory is the GPU's. Without a GPU \
the row is left out."""
    import torch

    if not torch.cuda.is_available():
        return

    def nearest(queries: Any, rows: Any, k: int = K) -> Any:
        return torch.cdist(queries, rows).topk(k, largest=False).indices

    def lloyd(rows: Any) -> None:
        centres = rows[:K]
        for _ in range(20):
            members = torch.nn.functional.one_hot(nearest(rows, centres, 1)[:, 0], K).T.float()
            centres = members @ rows / members.sum(dim=1, keepdim=True).clamp(min=1)

    def job(calls: Callable[[Any, Any], tuple]) -> Job:
        def sides(data: Input) -> Sides:
            tensors = (torch.from_numpy(array).to(device) for array in (data.queries, data.rows))
            return dict(zip((US, "PyTorch"), calls(*tensors), strict=True))

        return Job(sides, 1, 10 * USUAL)

    def measure(call: Callable[[], Any], ours: bool) -> tuple[float, float]:
        torch.cuda.reset_peak_memory_stats()
        before, seconds = torch.cuda.memory_allocated(), best_of(lambda: (call(), torch.cuda.synchronize()), True)[0]
        return seconds, (torch.cuda.max_memory_allocated() - before) / 1e6

    where, model = {"metric": "euclidean", "device": device}, nearbound.KMeans(K, max_iter=20, tol=0, device=device)
    jobs = {
        "`search`": job(lambda *both: (partial(nearbound.search, *both, K, **where), partial(nearest, *both))),
        "`Index.search`": job(
            lambda asked, rows: (partial(nearbound.Index(rows, **where).search, asked), partial(nearest, asked, rows))
        ),
        "`KMeans.fit`": job(lambda _, rows: (partial(model.fit, rows), partial(lloyd, rows))),
    }
    yield from at_three_sizes(jobs, measure)
