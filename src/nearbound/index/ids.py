"""The ids of one segment's rows: all integers or all strings."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nearbound.index.lazy import lazy

LARGEST_ID = 2**63 - 1
_MOST_DECODED = 2**22  # as Python strings in a dict, more ids would take gigabytes
_SOUGHT_IN_BYTES = 32  # ids that can be found in a file for the cost of decoding them all


class MissingId(KeyError, ValueError):
    __str__ = ValueError.__str__  # KeyError would quote the message


def missing_ids(ids: np.ndarray) -> MissingId:
    others = f", nor are {len(ids) - 1:,} more" if len(ids) > 1 else ""
    return MissingId(f"The id {ids[:1].tolist()[0]!r} is not in the index{others}.")


class TakenId(ValueError):
    """Its one argument is the id."""

    def __str__(self) -> str:
        return f"The id {self.args[0]!r} is already in the index. Use upsert to replace its row."


class IntegerIds:
    """Consecutive ids, as automatic ones mostly are, take no memory."""

    kind = "integers"

    def __init__(self, ids: np.ndarray | range) -> None:
        if (
            isinstance(ids, np.ndarray)
            and len(ids)
            and int(ids[-1]) - int(ids[0]) == len(ids) - 1
            and (len(ids) < 3 or (ids[1:] > ids[:-1]).all())
        ):
            ids = range(int(ids[0]), int(ids[-1]) + 1)
        self.stored = ids

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def nbytes(self) -> int:
        return getattr(self.stored, "nbytes", 0)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The ids of int64 rows. It may return `rows` itself."""
        ids = self.stored
        if type(ids) is range:
            return rows + ids.start if ids.start else rows
        return ids.take(rows)

    @property
    def taker(self) -> Callable[[np.ndarray], np.ndarray]:
        """`take`, with no call in Python where NumPy's own will do."""
        return self.take if type(self.stored) is range else self.stored.__getitem__

    @lazy
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.stored)
        return np.take(self.stored, order), order

    def find(self, wanted: np.ndarray) -> np.ndarray:
        """The row of each id, or -1. It may return `wanted` itself."""
        if type(ids := self.stored) is range:
            rows = wanted - ids.start if ids.start else wanted
            outside = rows.view(np.uint64) >= len(ids)  # as is any below the first
            return np.where(outside, -1, rows) if np.count_nonzero(outside) else rows
        ordered, order = self._sorted
        places = ordered.searchsorted(wanted)
        return np.where(ordered.take(places, mode="clip") == wanted, order.take(places, mode="clip"), -1)

    def row_of(self, id: Any) -> int:
        """`find` for one id."""
        if type(ids := self.stored) is range:
            return id - ids.start if id in ids else -1
        ordered, order = self._sorted
        place = bisect_left(ordered.data, id)
        return order.item(place) if place < len(order) and ordered.item(place) == id else -1


class StringIds:
    """Python strings, or the UTF-8 bytes in a mapped file, which become strings once enough have been asked for."""

    kind = "strings"

    def __init__(self, ids: np.ndarray | None, encoded: tuple[np.ndarray, np.ndarray] | None = None) -> None:
        self._objects, self._encoded, self._decoded, self._sought = ids, encoded, 0, 0

    def __len__(self) -> int:
        return len(self._encoded[0]) - 1 if self._encoded else len(self._objects)  # type: ignore[arg-type]

    @lazy
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.encoded())

    def encoded(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each id starts, with the end of the last, and the bytes."""
        if self._encoded:
            return self._encoded
        parts = [text.encode(errors="surrogatepass") for text in self._all()]
        return np.cumsum([0, *map(len, parts)], dtype=np.int64), np.frombuffer(b"".join(parts), np.uint8)

    def _decode(self, rows: np.ndarray) -> np.ndarray:
        assert self._encoded
        starts, data = self._encoded[0], self._encoded[1].data
        spans = zip(starts[rows].tolist(), starts[rows + 1].tolist(), strict=True)
        return np.fromiter((str(data[a:b], "utf-8", "surrogatepass") for a, b in spans), object, len(rows))

    def _all(self) -> np.ndarray:
        if self._objects is None:
            self._objects = self._decode(np.arange(len(self)))
        return self._objects

    def take(self, rows: np.ndarray) -> np.ndarray:
        if self._objects is not None:
            return self._objects[rows]
        self._decoded += rows.size + 16
        if self._decoded > len(self) // 8 and len(self) <= _MOST_DECODED:
            return self._all().take(rows)
        return self._decode(rows.ravel()).reshape(rows.shape)

    @property
    def taker(self) -> Callable[[np.ndarray], np.ndarray]:
        return self.take if self._objects is None else self._objects.__getitem__

    @lazy
    def _rows(self) -> dict[str, int]:
        return dict(zip(self._all().tolist(), range(len(self)), strict=True))

    def _find_encoded(self, text: str) -> int:
        assert self._encoded
        (starts, data), wanted = self._encoded, text.encode(errors="surrogatepass")
        rows = np.flatnonzero(np.diff(starts) == len(wanted))
        for at in reversed(range(len(wanted))):  # ids tend to share their beginnings
            rows = rows[data[starts[rows] + at] == wanted[at]]
        return int(rows[0]) if len(rows) else -1

    def _find_in_one_pass(self, wanted: np.ndarray) -> np.ndarray:
        import pyarrow as pa
        import pyarrow.compute as pc

        stored, sought = (
            pa.Array.from_buffers(pa.large_binary(), len(ids), [None, *map(pa.py_buffer, ids.encoded())])
            for ids in (self, StringIds(wanted))
        )
        rows = pc.indices_nonzero(pc.is_in(stored, sought)).cast(pa.int64())
        return rows.take(pc.index_in(sought, stored.take(rows))).fill_null(-1).to_numpy()

    def find(self, wanted: np.ndarray) -> np.ndarray:
        if self._objects is None and len(self) > _MOST_DECODED:
            return self._find_in_one_pass(wanted)
        self._sought += len(wanted)
        if self._objects is None and self._sought <= _SOUGHT_IN_BYTES:
            return np.fromiter(map(self._find_encoded, wanted.tolist()), np.int64, len(wanted))
        rows = self._rows
        return np.fromiter((rows.get(text, -1) for text in wanted.tolist()), np.int64, len(wanted))

    def row_of(self, id: Any) -> int:
        return self.find(as_ids(id)).item() if self._objects is None else self._rows.get(id, -1)


Ids = IntegerIds | StringIds


def ids_of(array: np.ndarray) -> Ids:
    return StringIds(array) if array.dtype == object else IntegerIds(array)


def is_one_id(given: Any) -> bool:
    return isinstance(given, (str, int)) or getattr(given, "ndim", None) == 0


def as_ids(given: Any, name: str = "ids") -> np.ndarray:
    """A new 1-d array, of int64 or of Python strings."""
    kind = type(given)
    if kind is np.ndarray and given.ndim == 1 and given.dtype.kind == "i":
        return given.astype(np.int64)
    if kind is str or (kind is int and abs(given) <= LARGEST_ID):
        return np.array([given], object if kind is str else np.int64)
    if isinstance(given, np.ndarray) or hasattr(given, "to_numpy") or hasattr(given, "__array__"):
        array = np.atleast_1d(given)
        if array.ndim != 1:
            raise ValueError(f"{name} must be a flat list, not shape {array.shape}.")
        # Tables turn integers with gaps into floats, which would hide where the gap is.
        gaps = np.isnan(array) if array.dtype.kind == "f" else np.ma.getmask(array)
        if np.any(gaps):
            raise ValueError(f"Item {np.argmax(gaps)} of {name} is missing.")
        if array.dtype.kind == "i" or (array.dtype.kind == "u" and array.max(initial=0) <= LARGEST_ID):
            return array.astype(np.int64)
        given = given.to_pylist() if hasattr(given, "to_pylist") else array.tolist()
    items: Sequence[Any] = [given] if isinstance(given, str | bytes) or not hasattr(given, "__iter__") else list(given)
    kinds = set(map(type, items))
    if kinds and all(issubclass(kind, str) for kind in kinds):
        return np.fromiter(items if kinds == {str} else map(str.__str__, items), object, len(items))
    if not all(issubclass(kind, int | np.integer) and kind is not bool for kind in kinds):
        wanted = str if isinstance(items[0], str) else int | np.integer
        place = next(n for n, item in enumerate(items) if not isinstance(item, wanted) or isinstance(item, bool))
        raise TypeError(f"{name} must be all integers or all strings, but item {place} is {items[place]!r}.")
    try:
        return np.fromiter(map(int, items), np.int64, len(items))
    except OverflowError:
        raise ValueError(
            f"The id {max(items, key=abs)} does not fit in a signed 64-bit integer. Use strings."
        ) from None


def require_distinct(ids: np.ndarray) -> None:
    if len(ids) < 2 or (ids.dtype != object and (ids[1:] > ids[:-1]).all()):
        return
    listed = ids.tolist()
    if len(set(listed)) < len(listed):
        first: dict[Any, int] = {}
        place = next(n for n, item in enumerate(listed) if first.setdefault(item, n) != n)
        raise ValueError(f"The id {listed[place]!r} is given twice, for rows {first[listed[place]]} and {place}.")
