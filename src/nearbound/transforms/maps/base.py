"""What every map provides: batches, checks of the values, and its form in a file."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nearbound.files.errors import BadFile
from nearbound.runtime.jit import frozen
from nearbound.runtime.threads import run_slices

# The maps that a file may name, and their modules. Their names and fields are part of the file format.
_HOMES = {
    **dict.fromkeys(("Affine", "Activated"), "transforms.maps.affine"),
    **dict.fromkeys(("SparseAffine", "Scattered"), "transforms.maps.sparse"),
    **dict.fromkeys(("Mixture", "Topics"), "transforms.maps.parts"),
    **dict.fromkeys(("Buckets", "Bloom", "Signatures"), "transforms.maps.sets"),
    "Columns": "transforms.maps.columns",
    "Signs": "transforms.maps.signs",
    "Centres": "index.centres",
}
VALUES_AT_ONCE = 2**20
_WORK_AT_ONCE = 2**27  # multiply-adds: a millisecond or two


class CsrRows(NamedTuple):
    """Sparse rows as maps read them. Making or slicing one of SciPy's matrices takes as long as reducing 100 rows."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    shape: tuple[int, int]

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def tocsr(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array(self[:3], self.shape)


def rows_in(rows: Any, part: slice) -> Any:
    """Consecutive rows of an array or a CSR matrix, without a copy."""
    if not is_sparse(rows):
        return rows[part]
    starts = rows.indptr[part.start : part.stop + 1]
    own = slice(starts[0], starts[-1])
    return CsrRows(rows.data[own], rows.indices[own], starts - starts[0], (len(starts) - 1, rows.shape[1]))


def is_sparse(rows: Any) -> bool:
    """Whether it is a SciPy matrix or `CsrRows`, found without importing SciPy."""
    return type(rows) is not np.ndarray and hasattr(type(rows), "tocsr")


def as_csr(rows: Any) -> Any:
    """CSR with each row's columns in order and once, so that a sum does not depend on how the matrix was made."""
    from scipy.sparse import csr_array

    if not is_sparse(rows):
        return csr_array(as_floats(rows))
    rows = rows.tocsr()
    # SciPy does not check these, and kernels index by them. Seen as unsigned, a negative one is too large.
    columns, starts = rows.indices.view(f"u{rows.indices.itemsize}"), rows.indptr
    if (
        columns.max(initial=0) >= rows.shape[1]
        or (starts[1:] < starts[:-1]).any()
        or starts[0]
        or starts[-1] > len(columns)
    ):
        raise ValueError(f"The sparse matrix is not well formed: its indices do not fit its shape {rows.shape}.")
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def float_type(dtype: np.dtype) -> np.dtype:
    """float32 if that holds every value of the type, and otherwise float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def as_floats(rows: Any) -> np.ndarray:
    """Dense rows as kernels take them."""
    return frozen(np.ascontiguousarray(rows.tocsr().toarray() if is_sparse(rows) else rows, float_type(rows.dtype)))


def zero_padded(line: np.ndarray, multiple: int) -> np.ndarray:
    return frozen(np.concatenate([line, np.zeros(-len(line) % multiple, line.dtype)]))


def chunks(rows: Any) -> Iterator[slice]:
    step = max(1, VALUES_AT_ONCE // rows.shape[1])
    return (slice(start, start + step) for start in range(0, rows.shape[0], step))


def _first_where(rows: Any, test: Any) -> tuple[int, int, Any] | None:
    """The row, column and value of the first value that passes the test."""
    if is_sparse(rows):
        if (found := test(rows.data)).any():
            place = found.argmax()
            return int(np.searchsorted(rows.indptr, place, "right")) - 1, rows.indices[place], rows.data[place]
        return None
    for part in chunks(rows):
        if (found := test(rows[part])).any():
            row, column = np.argwhere(found)[0]
            return part.start + row, column, rows[part][row, column]
    return None


def require_finite(rows: Any, name: str, threads: int = 1) -> None:
    if rows.dtype.kind != "f":
        return
    values = rows.data[:, None] if is_sparse(rows) else rows
    step = VALUES_AT_ONCE // 4 // values.shape[1]
    if all(run_slices(lambda part: np.isfinite(values[part]).all(), len(values), step, threads)):
        return
    if found := _first_where(rows, lambda values: ~np.isfinite(values)):
        raise ValueError(f"Row {found[0]} of {name} has {found[2]} in column {found[1]}. NaN and inf are not allowed.")


def require_non_negative(rows: Any, name: str) -> None:
    if found := _first_where(rows, lambda values: values < 0):
        raise ValueError(
            f"Negative values in data: row {found[0]} of {name} has {found[2]} in column {found[1]}, "
            "and this method takes counts or other amounts. PCA takes any values."
        )


@dataclass(frozen=True, eq=False)
class Map:
    """A function of one row, whose output has the same bits in any batch and on any number of threads.

    A map computes in one layout, dense or sparse, and rows in the other are converted, so the layout changes nothing.
    """

    keeps_jaccard: ClassVar[bool] = False  # whether Jaccard on its bits stands for Jaccard on the rows

    @property
    def shape(self) -> tuple[int | None, int]:
        """The widths of the input, if it is fixed, and of the output."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype | None:
        """Of the output; None for the input's own. Booleans are bits, and unsigned integers are signatures."""
        raise NotImplementedError

    def fill(self, rows: Any, out: np.ndarray) -> bool:
        """Write the outputs, and return whether the rows and outputs were all finite."""
        raise NotImplementedError

    def apply(self, rows: Any, threads: int, name: str = "X") -> Any:
        """Map a matrix of the right width, dense or canonical CSR. It is read a part at a time."""
        (count, inputs), outputs = rows.shape, self.shape[1]
        out = np.empty((count, outputs), self.dtype)
        most = self._rows_at_once(rows, inputs, outputs)
        step = min(most, max(most // 4, -(-count // threads)))
        if not all(
            run_slices(lambda part: self.fill(rows_in(rows, part), out[part]), count, step, threads, "Reducing")
        ):
            require_finite(rows, name)
            raise ValueError(f"The values of {name} are so large that reducing them overflows. Scale them down.")
        return out

    def _rows_at_once(self, rows: Any, inputs: int, outputs: int) -> int:
        return max(12, min(VALUES_AT_ONCE // inputs, 2 * _WORK_AT_ONCE // (inputs * outputs)) // 12 * 12)

    def stored(self, prefix: str, arrays: dict[str, np.ndarray]) -> dict:
        """The map as JSON. Its arrays are added to `arrays`."""
        entries = {
            part.name: stored_field(getattr(self, part.name), prefix + part.name, arrays) for part in fields(self)
        }
        return {"map": type(self).__name__, "fields": entries}

    def __getstate__(self) -> dict:
        return {part.name: getattr(self, part.name) for part in fields(self)}  # without what was laid out for kernels


def stored_field(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """A map, an array or a plain value, as JSON."""
    if isinstance(value, Map):
        return value.stored(f"{name}.", arrays)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OUS":
            return {"texts": value.tolist()}
        arrays[name] = value
        return {"block": name}
    return value.item() if isinstance(value, np.generic) else value


def read_field(entry: Any, arrays: Any) -> Any:
    """Undo `stored_field`."""
    if not isinstance(entry, dict):
        return entry
    if "texts" in entry:
        return np.array(entry["texts"], object)
    if "block" in entry:
        return arrays[entry["block"]]
    parts = {name: read_field(part, arrays) for name, part in entry["fields"].items()}
    try:
        return getattr(import_module(f"nearbound.{_HOMES[entry['map']]}"), entry["map"])(**parts)
    except (KeyError, TypeError):
        raise BadFile(f"This release does not know the saved map {entry['map']!r}. Upgrade nearbound.") from None
