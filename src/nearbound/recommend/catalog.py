"""Lines up the items' metadata with the items of a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nearbound.files.ratings import item_column
from nearbound.files.source import listing
from nearbound.index.ids import as_ids, require_distinct
from nearbound.index.metadata import as_table


def _table(given: Any) -> pa.Table | None:
    if isinstance(given, Mapping):
        if given and all(isinstance(row, Mapping) for row in given.values()):
            table = as_table(list(given.values()), len(given), False)
            return table and table.add_column(0, "id", pa.array(as_ids(list(given), "item_metadata")))
        return as_table(
            given, max((len(cells) for cells in given.values() if hasattr(cells, "__len__")), default=0), False
        )
    if hasattr(given, "reset_index") and item_column(list(map(str, given.columns))) is None:  # pandas
        if given.index.name is not None or given.index.dtype.kind not in "iu":
            given = given.rename_axis("id").reset_index()
    return as_table(given, len(given) if hasattr(given, "__len__") else 0, False)


def lined_up(given: Any, items: np.ndarray, log_column: object) -> pa.Table | None:
    """A row for each item, null where it has none. `log_column` names the log's items, if it has a name."""
    if given is None or (table := _table(given)) is None:
        return None
    names = table.column_names
    named = item_column(names, log_column)
    keys, wanted = table.column(named or 0), pa.array(items)
    way_out = f"Name the column of item ids 'id'. The columns are: {listing(names, 20)}."
    if pa.types.is_nested(keys.type):
        raise ValueError(f"item_metadata has no column of item ids. {way_out}")
    rows = pc.index_in(*(ids.cast(pa.large_string()) for ids in (wanted, keys)))
    if len(rows) - rows.null_count <= (len(table) // 2 if named is None and 2 * rows.null_count > len(rows) else 0):
        raise ValueError(
            f"Column {names[named or 0]!r} of the items' metadata does not hold the log's items, such as "
            f"{wanted[0].as_py()!r}. {way_out}"
        )
    try:
        require_distinct(as_ids(keys.cast(pa.large_string()), "the ids"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"In column {names[named or 0]!r} of the items' metadata: {error}") from None
    return table.remove_column(named or 0).take(rows) if len(names) > 1 else None
