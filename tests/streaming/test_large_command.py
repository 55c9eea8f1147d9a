import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import embeddings

ROWS = embeddings(9000, 12) * np.arange(1, 13)


@pytest.fixture
def command(tmp_path, run_line):
    """In a folder with the same table in parts/ and in whole.parquet."""
    table = pa.table({"name": [f"n{n}" for n in range(9000)], "year": np.arange(9000) % 5, "vector": list(ROWS)})
    (tmp_path / "parts").mkdir()
    for name, part in {"whole": table, "parts/a": table[:5000], "parts/b": table[5000:], "few": table[:4]}.items():
        pq.write_table(part, f"{name}.parquet")
    return run_line


@pytest.mark.parametrize("options", ["", "--scale --metric euclidean"])
def test_a_streamed_index_answers_as_an_ordinary_one(command, tiny_memory, options):
    said = command(f"build parts -o large.nearbound --memory 2MB {options}").err
    command(f"build whole.parquet -o usual.nearbound {options}")

    assert "parts: 9,000 rows of 12 values from column vector; ids from column name; metadata from column year" in said
    for change in ("info {}", "remove {} --where year=1", "add {} few.parquet --replace"):
        answers = []
        for name in ("large.nearbound", "usual.nearbound"):
            command(change.format(name))
            answers.append(command(f"search {name} few.parquet --where 'year<3' --show all").out)
        assert answers[0] == answers[1] and answers[0].count("\n") == 41
    assert "already has the id 'n0'" in command("add large.nearbound few.parquet", 1).err


def test_refusals(command, tmp_path):
    (tmp_path / "a.csv").write_text("1,2\n")

    assert "at least 600 MB, not 2 bytes" in command("build parts -o x --memory 2", 1).err
    assert "cannot be read in pieces" in command("build a.csv -o x --memory 2GB", 1).err
    assert "is not an index" in command("build parts -o a.csv", 1).err
    command("build parts -o parts/b.parquet", 1)
    assert len(pq.read_table("parts")) == 9000 and not (tmp_path / "x").exists()
