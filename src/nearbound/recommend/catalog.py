"""Lines up the items' metadata with the items of a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearbound.files.roles import item_columns
from nearbound.files.source import listing
from nearbound.index.ids import as_ids, require_distinct
from nearbound.index.metadata import as_table


def _holds_ids(index: Any) -> bool:
    """Whether a pandas index is more than row numbers."""
    return index.name is not None or index.dtype.kind not in "iu"


def _table(given: Any) -> pa.Table | None:
    if isinstance(given, Mapping):
        if given and all(isinstance(row, Mapping) for row in given.values()):
            table = as_table(list(given.values()), len(given), False)
            return table and table.add_column(0, "id", pa.array(as_ids(list(given), "item_metadata")))
        return as_table(
            given, max((len(cells) for cells in given.values() if hasattr(cells, "__len__")), default=0), False
        )
    if hasattr(given, "reset_index") and "id" not in given.columns and _holds_ids(given.index):  # pandas
        given = given.rename_axis("id").reset_index()
    return as_table(given, len(given) if hasattr(given, "__len__") else 0, False)


def lined_up(given: Any, items: np.ndarray, log_column: object) -> pa.Table | None:
    """A row for each item, null where it has none. `log_column` names the log's items, if it has a name."""
    if given is None or (table := _table(given)) is None:
        return None
    names, wanted = table.column_names, pa.array(items).cast(pa.large_string())
    named = item_columns(names, log_column or "id")
    # As text, so that 7 in the log meets "7" in the table.
    keys = {
        n: table.column(n).cast(pa.large_string()) for n in named or [0] if not pa.types.is_nested(table.field(n).type)
    }
    rows = {n: pc.index_in(wanted, ids) for n, ids in keys.items()}
    best = min(rows, key=lambda n: rows[n].null_count, default=None)
    # A column that no name vouches for could be years or prices, a few of which equal ids by chance.
    if best is None or len(items) - rows[best].null_count <= (0 if named else min(len(table), len(items)) // 2):
        raise ValueError(
            f"No column of the items' metadata holds the log's items, such as {items[:1].tolist()[0]!r}. "
            f"Name the one that should 'id'. The columns are: {listing(names, 20)}."
        )
    try:
        require_distinct(as_ids(keys[best], "the ids"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"In column {names[best]!r} of the items' metadata: {error}") from None
    return table.remove_column(best).take(rows[best]) if len(names) > 1 else None
