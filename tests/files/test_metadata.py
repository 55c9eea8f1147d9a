import math
from datetime import date, datetime

import pyarrow as pa
import pytest

from nearbound.files.choice import Choice
from nearbound.files.source import Source
from nearbound.files.vectors import read_vectors


def read(tmp_path, cells, known=()):
    (tmp_path / "a.csv").write_text("id;m;x\n" + "".join(f"r{n};{cell};1.5\n" for n, cell in enumerate(cells)), "utf-8")
    return read_vectors(Source(tmp_path / "a.csv"), Choice(metadata=["m"]), metadata=pa.schema(known))


@pytest.mark.parametrize(
    ("cells", "expected", "remark"),
    [
        (["1,200.5", " 3 ", "n/a"], [1200.5, 3.0, None], None),
        (["1", "inf"], [1.0, math.inf], None),
        (["TRUE", "", "false"], [True, None, False], None),
        (["2020/1/5", "2020. 11. 30.", "2020-02-03"], [date(2020, 1, 5), date(2020, 11, 30), date(2020, 2, 3)], None),
        (["2020-01-05 09:30", ""], [datetime(2020, 1, 5, 9, 30), None], None),
        (["NA", "KR", ""], ["NA", "KR", None], None),
        (["10001", "02134"], ["10001", "02134"], "line 3, column 'm' holds '02134'"),
        (["1", "1" * 22], ["1", "1" * 22], "text, not numbers"),
        (["5", "$6"], ["5", "$6"], "text, not numbers"),
        (["01/02/2024", "03/04/2024"], ["01/02/2024", "03/04/2024"], "text, not dates"),
    ],
)
def test_cells_decide_the_type(tmp_path, cells, expected, remark):
    vectors = read(tmp_path, cells)
    assert repr(vectors.metadata["m"].to_pylist()) == repr(expected)
    assert remark in vectors.notes[-1] if remark else len(vectors.notes) == 1


@pytest.mark.parametrize(
    ("kind", "cell", "expected"),
    [(pa.int64(), "2020.0", 2020), (pa.int64(), "2.5", 2.5), (pa.string(), "12", "12"), (pa.bool_(), "TRUE", True)],
)
def test_a_known_column_keeps_its_kind(tmp_path, kind, cell, expected):
    assert repr(read(tmp_path, [cell, ""], {"m": kind}).metadata["m"].to_pylist()) == repr([expected, None])
