"""The one convention of all reducers: how they take input, check settings, and are saved."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, check_random_state

from nearbound.estimators import as_input, unchanged_on_failure
from nearbound.files.errors import BadFile
from nearbound.files.saved import Saved, Stored
from nearbound.index.vectors import whole_number
from nearbound.runtime.blas import one_blas_thread
from nearbound.runtime.threads import thread_count
from nearbound.transforms.maps.affine import Affine
from nearbound.transforms.maps.base import (
    Map,
    as_csr,
    float_type,
    is_sparse,
    read_field,
    require_finite,
    stored_field,
)
from nearbound.transforms.maps.sparse import SparseAffine

MOST_WEIGHTS = 2**30
# The command line's notes of how a file became the rows. They do not hold for a new fit.
_ORIGIN = "table_", "scale_", "terms_", "term_keys_", "term_held_", "term_texts_", "term_metric_"


def linear_map(like: Any, weights: np.ndarray, centre: Any = None, bias: Any = None) -> Map:
    """(row - centre) @ weights + bias, in the layout and float type of the rows that it was fitted on."""
    dtype, (inputs, outputs) = float_type(like.dtype), weights.shape
    bias = np.zeros(outputs) if bias is None else bias
    if is_sparse(like):
        shifted = bias if centre is None else bias - centre @ weights
        return SparseAffine(np.ascontiguousarray(weights, dtype), shifted.astype(dtype))
    centre = np.zeros(inputs) if centre is None else np.array(centre, np.float64)
    return Affine(np.ascontiguousarray(weights, dtype), centre, bias.astype(dtype))


def small_algebra(rows: int, dim: int) -> AbstractContextManager:
    """Hold BLAS to one thread for a narrow matrix. More gain nothing, and then spin on the cores that others need."""
    return one_blas_thread(rows * dim > 2**12 and dim <= 1024)


def mixed_algebra(values: int) -> AbstractContextManager:
    """The same while NumPy's and SciPy's own BLAS take turns on so many dense values, as each spins after its turn."""
    return one_blas_thread(2**12 < values < 2**24)


def sparse_algebra(rows: Any, count: int) -> AbstractContextManager:
    """The same while sparse rows are factored."""
    return mixed_algebra(max(rows.shape) * count * is_sparse(rows))


def one_of(value: Any, name: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")
    return value


class Reducer(BaseEstimator, Saved):
    """What all reducers share. `save` writes a fitted one as plain arrays, and `nearbound.load` opens it."""

    random_state: Any
    threads: int | None

    def _rows(self, X: Any, reset: bool) -> Any:
        """X as an array or canonical CSR, without a copy where it is one already. Its values are not checked yet."""
        X = as_input(self, X, reset)
        return as_csr(X) if is_sparse(X) else X

    @contextmanager
    def _unchanged_on_failure(self) -> Iterator[None]:
        with unchanged_on_failure(self):
            for name in _ORIGIN:
                self.__dict__.pop(name, None)
            yield

    @property
    def _workers(self) -> int:
        return thread_count(self.threads)

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral) and not 0 <= int(self.random_state) < 2**32:
            raise ValueError(f"random_state must be from 0 to 2**32 - 1, not {self.random_state}.")
        given = self.random_state
        return int(given if isinstance(given, Integral) else check_random_state(given).randint(2**31))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def save(self, path: Any) -> None:
        """Write one file of plain arrays, atomically, for `nearbound.load`."""
        super().save(path)

    def _stored(self, prefix: str = "") -> Stored:
        check_is_fitted(self)
        home = import_module(__package__ or "")
        if getattr(home, type(self).__name__, None) is not type(self):
            raise TypeError(f"{type(self).__name__} is not one of nearbound's own reducers, so it cannot be saved.")
        arrays: dict[str, np.ndarray] = {}
        settings = {name: value for name, value in self.get_params().items() if name != "threads"}
        if not isinstance(settings.get("random_state", 0), Integral):
            settings["random_state"] = None
        fitted = {name: value for name, value in vars(self).items() if name.endswith("_")}
        parts = {
            part: {name: stored_field(value, prefix + name, arrays) for name, value in values.items()}
            for part, values in (("settings", settings), ("fitted", fitted))
        }
        return {"kind": "Reducer", "class": type(self).__name__, **parts}, arrays

    @classmethod
    def _read(cls, container: Any, manifest: dict, threads: int | None, prefix: str = "") -> Any:
        container.verify(name for name in container.arrays if name.startswith(prefix))
        return restored_reducer(manifest, container.arrays, threads, container.name)

    # An unfitted reducer must pickle too, which `Saved` cannot do.

    def __getstate__(self) -> dict:
        return dict(vars(self))

    def __setstate__(self, state: dict) -> None:
        self.__dict__.update(state)


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Reducer):
    """A reducer that maps each row to a shorter one.

    A row's output has the same bits in any batch, on any number of threads, and after saving and loading.
    Floats come out as float32 if the rows that it was fitted on fit that type, and otherwise as float64.
    """

    n_components: Any
    map_: Map
    _needs_labels: ClassVar[bool] = False
    _checks_values: ClassVar[bool] = False  # whether `_fit` finds NaN and inf in a pass that it makes anyway

    def _fit(self, X: Any, y: Any) -> Map:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the map from (n, dim) rows, dense or sparse. Only the supervised reducers use the labels `y`."""
        self._fitting(X, y, check=not self._checks_values)
        return self

    def _fitting(self, X: Any, y: Any, check: bool) -> Any:
        """Fit, and return the rows as the map takes them."""
        with self._unchanged_on_failure():
            rows = self._rows(X, reset=True)
            if check:
                require_finite(rows, "X", self._workers)
            self.map_ = self._fit(rows, y)
        return rows

    def transform(self, X: Any) -> Any:
        """The (n, n_components) reduced rows."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self.map_.apply(self._rows(X, reset=False), self._workers)

    @property
    def n_components_(self) -> int:
        return self.map_.shape[1]

    _n_features_out = n_components_

    def _count(self, shape: tuple[int, int], by_rows: bool = False) -> int:
        """n_components, which the data's columns, and perhaps its rows, must be enough for."""
        count, (rows, columns) = whole_number(self.n_components, "n_components", 1), shape
        if count > columns or (by_rows and count > rows):
            samples = f"{rows:,} sample(s) of " * by_rows
            raise ValueError(
                f"n_components={count} is more than the data has, with {samples}{columns:,} feature(s). "
                f"Ask {type(self).__name__} for at most {min(rows, columns) if by_rows else columns:,}."
            )
        return count

    @staticmethod
    def _require_room(inputs: int, outputs: int) -> None:
        if inputs * outputs > MOST_WEIGHTS:
            raise ValueError(
                f"{inputs:,} columns to {outputs:,} components need more than the limit of {MOST_WEIGHTS:,} weights. "
                "HashingTrick and MinHash store none."
            )

    def _most_components(self, X: Any) -> int:
        """The largest n_components that is worth trying on these rows."""
        return X.shape[1]

    def _bytes_each(self, dtype: np.dtype) -> float:
        """The size of one component, for rows of this type."""
        return float_type(dtype).itemsize

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "map_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self._needs_labels
        tags.transformer_tags.preserves_dtype = ["float64", "float32"] if self._gives_floats() else []
        return tags

    def _gives_floats(self) -> bool:
        return True


class Unlearned(Transformer):
    """A transformer whose map depends on the data's shape, and not on its values."""

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """`fit`, then `transform`, with one pass over the values."""
        rows = self._fitting(X, y, check=False)
        return self.map_.apply(rows, self._workers)


def restored_reducer(manifest: dict, arrays: dict[str, np.ndarray], threads: int | None, name: str) -> Any:
    kind = getattr(import_module(__package__ or ""), manifest["class"], None)
    known = isinstance(kind, type) and issubclass(kind, Reducer)
    if kind is None or not known or set(manifest["settings"]) - set(kind._get_param_names()):
        raise BadFile(f"{name} holds a {manifest['class']} that this release cannot open. Upgrade nearbound.")
    reducer = kind(**manifest["settings"], threads=threads)
    vars(reducer).update({field: read_field(entry, arrays) for field, entry in manifest["fitted"].items()})
    return reducer
