"""Turns a log's columns into each user's list of items."""

from typing import Any, NamedTuple

import numpy as np

from nearbound.index.arrays import MAX_ROWS, as_numbers
from nearbound.index.ids import as_ids
from nearbound.index.lazy import lazy


class Lists:
    """A list of item rows for each user, ascending, with strengths. A strength of 0 means seen but not liked."""

    def __init__(self, starts: np.ndarray, items: np.ndarray, strengths: np.ndarray, width: int) -> None:
        """(users + 1,) int64, then int32 and float32 for each entry, and the number of items."""
        self.starts, self.items, self.strengths, self.width = starts, items, strengths, width

    def __len__(self) -> int:
        return len(self.starts) - 1

    @lazy
    def lengths(self) -> np.ndarray:
        return self.starts[1:] - self.starts[:-1]

    @property
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self), dtype=np.int32), self.lengths)

    @lazy
    def popularity(self) -> np.ndarray:
        """How many of the lists hold each item."""
        return np.bincount(self.items, minlength=self.width)

    def take(self, users: np.ndarray) -> "Lists":
        lengths = self.starts[users + 1] - self.starts[users]
        starts = np.concatenate([[0], lengths.cumsum()])
        if starts[-1] > MAX_ROWS:
            raise ValueError(
                f"These users have {starts[-1]:,} items, and the limit is {MAX_ROWS:,}. Pass fewer at a time."
            )
        if len(users) and (users[1:] - users[:-1] == 1).all():
            entries: Any = slice(self.starts[users[0]], self.starts[users[-1] + 1])
        else:
            entries = np.repeat((self.starts[users] - starts[:-1]).astype(np.int32), lengths)
            entries += np.arange(starts[-1], dtype=np.int32)
        return Lists(starts, self.items[entries], self.strengths[entries], self.width)

    def where(self, kept: np.ndarray) -> "Lists":
        if kept.all():
            return self
        entries = np.flatnonzero(kept)
        return Lists(np.searchsorted(entries, self.starts), self.items[entries], self.strengths[entries], self.width)

    def likes(self) -> "Lists":
        return self.where(self.strengths > 0)

    def renumbered(self, rows: np.ndarray, width: int) -> "Lists":
        """Item n becomes rows[n], or is dropped where that is -1. The rows must ascend."""
        items = rows.astype(np.int32)[self.items]
        return Lists(self.starts, items, self.strengths, width).where(items >= 0)

    def in_order_of(self, times: np.ndarray, random: np.random.Generator) -> "Lists":
        """Each list by the entries' times, and no longer ascending. Equal times come in a random order."""
        order = random.permutation(len(times))
        order = order[stable_order(times[order])]
        order = order[stable_order(self.owners[order])]
        return Lists(self.starts, self.items[order], self.strengths[order], self.width)

    def holds(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Whether each user's list has each item. The two arrays broadcast."""
        keys, wanted = self.owners * np.int64(self.width) + self.items, users * np.int64(self.width) + items
        return keys.take(keys.searchsorted(wanted), mode="clip") == wanted if len(keys) else wanted < 0

    def matrix(self) -> Any:
        from scipy.sparse import csr_array

        starts = self.starts.astype(np.int32)  # or SciPy would widen the items to match
        return csr_array((self.strengths, self.items, starts), (len(self), self.width))

    def transposed(self) -> "Lists":
        columns = self.matrix().tocsc()
        return Lists(
            columns.indptr.astype(np.int64), columns.indices.astype(np.int32, copy=False), columns.data, len(self)
        )


def _ascends(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def stable_order(keys: np.ndarray) -> np.ndarray:
    """`argsort`, stable. Where key and position fit in one integer, a plain sort of those is ten times faster."""
    bits = len(keys).bit_length()
    if keys.dtype.kind != "i" or not len(keys) or (int(keys.max()) - int(keys.min())) >> (63 - bits):
        return keys.argsort(kind="stable")
    packed = np.subtract(keys, keys.min(), dtype=np.int64)
    packed <<= bits
    packed |= np.arange(len(keys), dtype=np.uint32)
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


class Coded(NamedTuple):
    ids: np.ndarray  # distinct, in order
    codes: np.ndarray  # int32: each row's place in `ids`


def coded(column: Any, name: str) -> Coded:
    if hasattr(column, "to_arrow"):  # Polars
        column = column.to_arrow()
    elif hasattr(column, "hasnans") and column.dtype.name in ("str", "string", "category") and not column.hasnans:
        import pyarrow

        column = pyarrow.array(column)
    elif getattr(getattr(column, "dtype", None), "kind", None) == "f" and not np.ma.isMA(column):
        column = _whole_if_exact(np.asarray(column))
    if hasattr(column, "null_count") and not column.null_count and "string" in str(column.type):
        return _coded_by_arrow(column.cast("large_string"), name)  # without a Python string for each row
    plain = isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind == "i" and not np.ma.isMA(column)
    ids = column if plain else as_ids(column, name)
    if not len(ids):
        return Coded(ids, np.empty(0, np.int32))
    if ids.dtype == object or ids.min() < 0 or ids.max() > 4 * len(ids) + 2**16:
        return _coded_by_arrow(ids, name)
    present = np.zeros(int(ids.max()) + 1, bool)
    present[ids] = True
    return Coded(np.flatnonzero(present), (present.cumsum(dtype=np.int32) - 1)[ids])


def _whole_if_exact(numbers: np.ndarray) -> np.ndarray:
    """Ids are floats when they share an array with the ratings. Large ones may have been rounded together."""
    exact = (np.abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1)) & (np.rint(numbers) == numbers)
    return numbers.astype(np.int64) if exact.all() else numbers


def _coded_by_arrow(column: Any, name: str) -> Coded:
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = pa.array(column) if isinstance(column, np.ndarray) else column
    encoded = (cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells).dictionary_encode()
    order = pc.sort_indices(encoded.dictionary).to_numpy()
    places = np.empty(len(order), np.int32)
    places[order] = np.arange(len(order))
    return Coded(as_ids(encoded.dictionary.take(order), name), places[encoded.indices.to_numpy()])


def require_length(name: str, column: Any, count: int) -> None:
    if len(column) != count:
        raise ValueError(f"The columns differ in length: {count:,} users but {len(column):,} {name}.")


def as_weights(given: Any, count: int) -> np.ndarray | None:
    if given is None:
        return None
    weights = as_numbers(given, "weights")
    if weights.ndim != 1:
        raise ValueError(f"weights must be a flat list, not shape {weights.shape}.")
    require_length("weights", weights, count)
    if not (usable := np.abs(weights := weights.astype(np.float64, copy=False)) < 1e290).all():  # sums must be finite
        raise ValueError(f"Item {usable.argmin()} of weights is {weights[usable.argmin()]}, not a usable number.")
    return weights


def as_times(given: Any, count: int) -> np.ndarray | None:
    """Numbers in the order of the times, which are numbers, dates, times or ISO 8601 text."""
    if given is None:
        return None
    require_length("times", given, count)
    if not (isinstance(given, np.ndarray) and given.dtype.kind == "i" and given.ndim == 1):
        given = _times_by_arrow(given)
    return np.asarray(given)


def _times_by_arrow(given: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    try:
        cells = given.to_arrow() if hasattr(given, "to_arrow") else given
        cells = cells if hasattr(cells, "null_count") else pa.array(cells, from_pandas=True)
        if "string" in str(cells.type):
            zoned = pc.any(pc.match_substring_regex(cells[:1].cast("string"), r":.*[-+Z]")).as_py()
            cells = cells.cast(pa.timestamp("ns", "UTC" if zoned else None))
        if (gap := pc.index(cells.is_null(nan_is_null=True), True).as_py()) >= 0:
            raise ValueError(f"item {gap} is missing")
        if pa.types.is_temporal(cells.type):
            return cells.cast(pa.int32() if cells.type.bit_width == 32 else pa.int64())
        return cells if pa.types.is_signed_integer(cells.type) else cells.cast(pa.float64(), safe=False)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ValueError(f"times must be numbers, dates or text such as 2020-01-31T12:00: {error}.") from None


class Log(NamedTuple):
    """Checked columns. The names are those that pandas and Polars columns carry."""

    users: Coded
    items: Coded
    weights: np.ndarray | None
    times: np.ndarray | None
    items_name: object
    weights_name: object

    @classmethod
    def of(cls, users: Any, items: Any, weights: Any, times: Any) -> "Log":
        owners, chosen = coded(users, "users"), coded(items, "items")
        require_length("items", chosen.codes, count := len(owners.codes))
        names = (getattr(column, "name", None) for column in (items, weights))
        return cls(owners, chosen, as_weights(weights, count), as_times(times, count), *names)


class Merged(NamedTuple):
    """A log with one entry for each pair of user and item, ordered by both."""

    starts: np.ndarray  # (users + 1,)
    items: np.ndarray
    weights: np.ndarray
    times: np.ndarray | None


def merged(
    users: np.ndarray, items: np.ndarray, weights: Any, times: Any, shape: tuple[int, int], latest: bool
) -> Merged:
    """The weights of repeated rows add up, unless only the `latest` counts: by time, or else the last in the log."""
    if len(users) > MAX_ROWS:
        raise ValueError(f"The log has {len(users):,} rows, and the limit is {MAX_ROWS:,}.")
    bits = shape[1].bit_length()
    keys = np.left_shift(users, bits, dtype=np.int64)
    keys |= items
    if weights is None and times is None:
        keys.sort()
    elif not _ascends(keys):
        order = stable_order(keys)
        keys, weights, times = (None if column is None else column[order] for column in (keys, weights, times))
    weights = np.broadcast_to(1.0, len(keys)) if weights is None else weights
    if not (new := keys[1:] != keys[:-1]).all():
        firsts = np.flatnonzero(np.concatenate([[True], new]))
        rows, newest = np.arange(len(keys)), None if times is None else np.maximum.reduceat(times, firsts)
        if newest is not None:
            rows[times < np.repeat(newest, np.diff(firsts, append=len(keys)))] = 0
        weights = weights[np.maximum.reduceat(rows, firsts)] if latest else np.add.reduceat(weights, firsts)
        keys, times = keys[firsts], newest
    starts = keys.searchsorted(np.arange(shape[0] + 1) << bits)
    keys &= (1 << bits) - 1
    return Merged(starts, keys.astype(np.int32), weights, times)
