"""An index whose vectors stay on a GPU."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch

from nearbound.index import device as devices
from nearbound.index.changes import new_ids
from nearbound.index.ids import IntegerIds, ids_of, is_one_id
from nearbound.index.index import Index
from nearbound.index.neighbors import Items, Neighbors, drop_own
from nearbound.index.segment import Segment
from nearbound.index.vectors import whole_number
from nearbound.methods.gpu.scan import GpuScan, require_supported
from nearbound.stores.values import Values


class GpuIndex(Index):
    """What `Index(vectors, device="cuda")` gives: always exact, and fixed once built.

    Ids, metadata and filters live on the host. Queries in a CUDA tensor get tensors back, except for string ids.
    """

    def _fill(self, vectors: Any, ids: Any, metadata: Any, device: Any) -> None:
        state = self._state
        metric, _, method, dtype, *_ = state.settings
        require_supported(metric)
        if vectors is None or dtype is not None or method not in ("auto", "scan"):
            raise ValueError("An index on a GPU needs its vectors at once, and takes neither dtype nor another method.")
        matrix = devices.checked(vectors, "vectors", metric, self._workers(None), matrix=True)
        listed, table = new_ids(state, ids.cpu() if devices.is_cuda(ids) else ids, len(matrix)), None
        if metadata is not None:
            from nearbound.index.metadata import as_table

            table = as_table(metadata, len(matrix), one_row=False)
        self._scan = GpuScan(matrix, metric, devices.find_device(device))
        self._scan.matrix = self._scan.matrix.clone()  # it may have borrowed the user's
        stored = ids_of(listed)
        state = replace(
            state,
            segments=(Segment(None, stored, lambda: table),) if len(listed) else (),  # type: ignore[arg-type]
            blank=Values(np.empty((0, matrix.shape[1]))),
            id_kind=stored.kind,
            has_metadata=table is not None,
            blank_metadata=lambda: None if table is None else table.slice(0, 0),
        )
        self._open(state, self._threads)

    def _allowed(self, where: Any, only: Any, exclude: Any) -> np.ndarray | None:
        only, exclude = (ids.cpu() if devices.is_cuda(ids) else ids for ids in (only, exclude))
        return self._state.allowed(where, only, exclude) if len(self) else None

    @cached_property
    def _device_ids(self) -> torch.Tensor:
        return torch.from_numpy(self.ids).to(self._scan.device)

    def _neighbors(self, rows: Any, distances: Any) -> Neighbors:
        state = self._state
        if isinstance(rows, np.ndarray):
            return state.neighbors(rows, distances)
        ids = (
            self._device_ids.to(rows.device)[rows]
            if state.id_kind == IntegerIds.kind
            else state.ids_at(rows.cpu().numpy())
        )
        return Neighbors(ids, distances, state.settings.metric, state if state.has_metadata else None, rows)

    def search(
        self,
        queries: Any,
        k: int = 10,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        recall: float | None = None,
        threads: int | None = None,
    ) -> Neighbors:
        self._recall(recall)
        k, allowed = whole_number(k, "k", 1), self._allowed(where, only, exclude)
        return self._neighbors(*devices.nearest_on_gpu(self._scan, queries, k, self._workers(threads), allowed))

    def similar(
        self,
        ids: Any = None,
        k: int = 10,
        where: Any = None,
        only: Any = None,
        exclude: Any = None,
        recall: float | None = None,
        threads: int | None = None,
    ) -> Neighbors:
        self._recall(recall)
        k, own = whole_number(k, "k", 1), self._state.live_rows() if ids is None else self._state.require(ids)
        queries = self._scan.matrix if ids is None else self._scan.matrix[torch.from_numpy(own)]
        found = self._scan.nearest(queries, k + 1, self._allowed(where, only, exclude))
        rows, distances = drop_own(found[0].cpu().numpy(), found[1].cpu().numpy(), own, k)
        return self._neighbors(rows[0], distances[0]) if is_one_id(ids) else self._neighbors(rows, distances)

    def get(self, ids: Any) -> Items:
        rows = self._state.require(ids)
        vectors: Any = self._scan.matrix[torch.from_numpy(rows)]
        return Items(vectors[0] if is_one_id(ids) else vectors, self._state.metadata_at(rows))

    @property
    def nbytes(self) -> int:
        """Memory on the GPU."""
        return self._scan.nbytes

    def _built(self) -> tuple[list[str], list[str]]:
        return [f"scan on {self._scan.device}"], [str(self._scan.matrix.dtype).removeprefix("torch.")]

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("An index on a GPU offers search, similar and get. For anything else, leave device out.")

    within = duplicates = measure_recall = calibrate = plot_cells = _refuse
    add = upsert = remove = compact = save = _stored = _refuse
