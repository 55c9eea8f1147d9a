import csv
import io
import json
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nearbound

TABLE = (
    'id,title,text,stars\r\nr1,Cats,"The cat; sat, on\r\nthe mat",-1\r\nr2,급식,학교 급식을; 먹었다,4\r\n\r\n'
    'r3,Again,"The cat; sat on\r\nthe ""mat""",5\r\nr4,Sum,=dog; barks,2\r\n'
)


@pytest.fixture
def command(run_line):
    """Runs a command line, and returns the rows that it prints or, if it is to fail, its message."""
    Path("docs/sub").mkdir(parents=True)
    Path("docs/a.md").write_text(
        "# Rivers\n\n" + "Filler words here. " * 40 + "The Han river runs through Seoul.", "utf-8"
    )
    Path("docs/sub/b.txt").write_text("급식\n학교 급식을 먹었다 river\n", "utf-8")
    Path("docs/sub/c.txt").write_text("급식\n학교 급식을 먹었다 river!\n", "utf-8")
    Path("docs/photo.png").write_bytes(b"\x89PNG")
    Path("lines.txt").write_text("red cat\n\nred dog 2\nRed cat.\n")
    Path("table.csv").write_bytes(TABLE.encode())

    def command(line, fails=False):
        out, err = run_line(line, fails)
        return err if fails else json.loads(out) if "--json" in line else list(csv.DictReader(io.StringIO(out)))

    return command


def column(rows, name="neighbor"):
    return [row[name] for row in rows]


def test_search_of_a_folder_prints_titles_and_snippets(command):
    (row,) = command("search docs --text seoul")
    assert (row["query"], row["neighbor"], row["title"]) == ("seoul", "a.md", "Rivers")
    assert row["snippet"].endswith("runs through Seoul.")
    assert column(command("search docs --text 급식 --text zebra --weighting bm25")) == ["sub/b.txt", "sub/c.txt"]
    assert column(command("search docs lines.txt")) == []


def test_a_title_comes_from_front_matter_and_is_not_repeated(command):
    Path("docs/d.md").write_text('---\ntags:\n  - pets\ntitle: "Cats"\n---\n\nThe cat sat.\n')
    Path("docs/e.md").write_text("---\ndate: 2024\n---\n# Dogs\nThe dog ran.\n")
    for asked in ("--text the", "--id d.md"):
        shown = {row["neighbor"]: (row["title"], row["snippet"]) for row in command(f"search docs {asked}")}
        assert (shown["d.md"], shown["e.md"]) == (("Cats", "The cat sat."), ("Dogs", "The dog ran."))


def test_lines_and_tables_are_recognised(command):
    assert column(command("similar lines.txt -k 1")) == ["3", "0", "0"]
    rows = command("search table.csv --text cat --where 'stars>0' --show stars")
    assert [(row["neighbor"], row["title"], row["stars"]) for row in rows] == [("r3", "Again", "5")]
    assert column(command("search table.csv --text dog"), "snippet") == ["'=dog; barks"]
    assert column(command("similar table.csv --text-column text --id r1")) == ["r3"]
    assert column(command("search table.csv --id r2 --text-column title")) == ["r2"]
    assert len(command("similar table.csv --metric euclidean -k 1")[0]) == 4  # by its numbers, as any table with some
    Path("words.csv").write_text("name,note\na,red; cat\nb,red; dog\n")
    assert column(command("similar words.csv")) == ["b", "a"]


def test_text_that_is_not_utf8_is_named(command):
    Path("docs/old.txt").write_bytes("급식".encode("cp949"))
    message = command("search docs --text 급식", fails=True)
    assert "old.txt" in message and "--encoding" in message
    assert column(command("search docs/old.txt --text 급식 --encoding cp949")) == ["0"]


def test_a_saved_index_of_texts_is_built_changed_and_described(command):
    command("build table.csv -o saved --weighting bm25")
    Path("more.csv").write_text("text,id,title\nzebra,r5,A title that is longer than its text\nnew cat,r1,T\n")
    assert "already has the id 'r1'" in command("add saved more.csv", fails=True)
    assert "has no ids" in command("add saved lines.txt", fails=True)
    command("add saved more.csv --replace")
    command("remove saved --where stars=5")
    assert column(command("search saved --text 'zebra cat'")) == ["r5", "r1"]
    facts = command("info saved --json")
    assert (facts["rows"], facts["weighting"], facts["text_column"]) == (4, "bm25", "text")
    assert "not built with tfidf" in command("similar saved --weighting tfidf", fails=True)
    command("build saved -o again")
    assert nearbound.load("again").describe()["weighting"] == "bm25"

    command("build docs -o folder")
    command("add folder lines.txt")
    assert column(command("search folder --text dog")) == ["lines.txt"]


def test_a_saved_index_of_vectors_serves_as_data(command):
    Path("first.csv").write_text("name,x,y\na,0,0\nb,3,4\n")
    Path("second.csv").write_text("name,y,x\nc,1,9\n")
    command("build first.csv -o first --metric euclidean")
    command("build second.csv -o second")
    command("add first second")
    command("build first -o third")
    third = nearbound.load("third")
    assert third.get("c").vectors.tolist() == [9, 1] and third.describe()["metric"] == "euclidean"
    assert column(command("search third second -k 1")) == ["c"]
    command("build second.csv -o scaled --scale")
    assert "--scale" in command("add first scaled", fails=True)
    assert "index of vectors" in command("search first --text a", fails=True)
    assert "index of vectors" in command("add first lines.txt --lines", fails=True)


def test_other_saved_objects_are_described_and_not_searched(command):
    nearbound.reduce.PCA(1).fit(np.eye(3)).save("reducer")
    assert command("info reducer --json")["kind"] == "PCA"
    assert "a reducer" in command("similar reducer", fails=True) and "a reducer" in command(
        "remove reducer --id 1", fails=True
    )


def test_dedup_lists_groups_and_copies_what_stays_as_it_is_written(command):
    rows = command("dedup table.csv")
    assert [(row["group"], row["id"], row["kept"]) for row in rows] == [("1", "r1", "true"), ("1", "r3", "false")]
    command("dedup table.csv --cleaned clean.csv -o groups.parquet")
    assert Path("clean.csv").read_bytes() == (TABLE[: TABLE.index("r3")] + TABLE[TABLE.index("r4") :]).encode()
    assert pq.read_table("groups.parquet")["similarity"].to_pylist() == [None, 1]
    command("dedup table.csv --cleaned clean.parquet")
    assert pq.read_table("clean.parquet")["id"].to_pylist() == ["r1", "r2", "r4"]
    command("dedup lines.txt --cleaned clean.txt")
    assert Path("clean.txt").read_text() == "red cat\n\nred dog 2\n"
    command("dedup docs --cleaned clean")
    assert sorted(path.name for path in Path("clean").rglob("*.*")) == ["a.md", "b.txt"]
    command("build docs -o saved")
    command("dedup saved --cleaned fewer")
    assert (len(nearbound.load("saved")), len(nearbound.load("fewer"))) == (3, 2)


@pytest.mark.parametrize(
    "lines",
    [
        ["name,email,city", "Kim,a@x.org,Seoul", "Kim,b@x.org,Busan", "Lee,c@x.org,Seoul"],
        ["customer_id,city", "1,Seoul", "2,Seoul", "3,"],
        ["product;qty;price", "fig;1;3,5", "fig;2;7", "fig;-2;7"],
        ["a,b,c,d,e,f,g,h", "1,2,3,4,5,6,7,8", "2,2,3,4,5,6,7,8", "3,2,3,4,5,6,7,9"],
        ["1.5 2", "3 4", "6 8"],
    ],
)
def test_dedup_of_records_drops_only_rows_that_are_equal_throughout(command, lines):
    Path("records.csv").write_text("\n".join([*lines, lines[-2], lines[-3], ""]))
    assert column(command("dedup records.csv"), "id") == ["0", "4", "1", "3"]
    command("dedup records.csv --cleaned clean.csv")
    assert Path("clean.csv").read_text().splitlines() == lines


def test_dedup_of_records_takes_any_cells_and_a_choice_of_columns(command):
    big = [Decimal(10**20 + n) for n in (0, 1, 0, 0)]
    cells = {"key": list("wxyz"), "big": big, "tags": [["a"], ["a"], ["a"], None], "note": ["-5", "-5", "-5", "=x"]}
    pq.write_table(pa.table(cells), "typed.parquet")
    assert command("dedup typed.parquet") == []
    assert column(command("dedup typed.parquet --id-column key"), "id") == ["w", "y"]
    assert column(command("dedup typed.parquet --whole-rows --columns big"), "id") == ["0", "2", "3"]
    command("dedup typed.parquet --exclude key --cleaned clean.csv")
    assert column(csv.DictReader(io.StringIO(Path("clean.csv").read_text("utf-8"))), "note") == ["-5", "-5", "'=x"]


def test_dedup_of_records_ignores_only_what_nobody_sees(command):
    Path("names.csv").write_text("name,size\nRen\xe9 Kim,M\n Rene\u0301\xa0Kim,M \nRen\xe9 Kim,m\n", "utf-8")
    assert column(command("dedup names.csv"), "id") == ["0", "1"]


CONTACTS = [
    ["Customer ID", "Name", "Address", "ZIP", "Spent", "Joined"],
    [1, "Ann Lee", "4 Elm St, Old Town, Maine", "02134", 12.5, date(2024, 3, 1)],
    [2, "=Bo Kim", "9 Oak Rd", "90210", 7, date(2023, 1, 2)],
    [3, "ANN LEE", "4 Elm Street, Old Town, Maine", "02134", 12.5, date(2024, 3, 1)],
]


def test_dedup_of_a_workbook_of_contacts_by_words_writes_a_workbook(command, run_line):
    book = openpyxl.Workbook()
    for row in [["Contacts"], [], *CONTACTS]:
        book.active.append(row)
    book.active["B5"].data_type = "s"
    book.save("contacts.xlsx")
    assert "give --id-column 'Customer ID'" in run_line("dedup contacts.xlsx").err
    line = "dedup contacts.xlsx --id-column 'Customer ID' --whole-rows --min-similarity 0.8"
    found = command(line)
    assert column(found, "id") == ["1", "3"]
    assert float(found[1]["similarity"]) == pytest.approx(13 / 15)
    command(f"{line} --cleaned clean.xlsx")
    sheet = openpyxl.load_workbook("clean.xlsx").active
    title, _, *rows = sheet.values
    assert title[0] == "Contacts" and sheet["B5"].data_type == "s"
    assert [list(row[:5]) for row in rows] == [row[:5] for row in CONTACTS[:3]]
    assert [row[5].date() for row in rows[1:]] == [row[5] for row in CONTACTS[1:3]]


def test_a_spreadsheets_unicode_text_is_a_table_but_other_tabbed_lines_are_texts(command):
    Path("sheet.txt").write_text("no\ttext\n7\tred cat sat\n8\tblue dog ran\n9\tRed cat sat.\n", "utf-16")
    assert column(command("dedup sheet.txt --encoding utf-16"), "id") == ["7", "9"]
    Path("tagged.txt").write_text("ham\tred cat\nspam\tblue dog\nham\tRed cat.\n")
    assert column(command("dedup tagged.txt"), "id") == ["0", "2"]


def test_a_folder_of_mixed_encodings_names_the_odd_file(command):
    Path("docs/old.txt").write_text("메모", "cp949")
    assert "old.txt" in (message := command("search docs --text a", fails=True)) and "save those as UTF-8" in message


def test_later_texts_continue_the_columns_however_they_are_spelled(command):
    Path("first.csv").write_text("id,text,stars,topic\n1,red cat,5,pets\n")
    Path("more.csv").write_text("ID,TEXT,Stars,TOPIC\n2.0,blue dog,4,pets\n")
    Path("bare.csv").write_text("id,stars,topic\n3,4,pets\n")
    command("build first.csv --text-column text -o t.nearbound")
    command("add t.nearbound more.csv")
    texts, metadata = nearbound.load("t.nearbound").get([2])
    assert texts == ["blue dog"] and metadata.to_pylist() == [{"stars": 4, "topic": "pets"}]
    assert "lacks the column 'text'" in command("add t.nearbound bare.csv", fails=True)


def test_dedup_says_when_rows_with_one_text_differ_elsewhere(command, run_line):
    Path("orders.csv").write_text("id,description,buyer,shop\n1,Blue mug,Kim,A\n2,Blue mug,Lee,A\n3,Blue mug,Kim,A\n")
    assert column(command("dedup orders.csv --whole-rows --id-column id"), "id") == ["1", "3"]
    assert "differ in buyer." in run_line("dedup orders.csv").err


def test_dedup_of_vectors(command):
    np.save("rows.npy", np.array([[1, 0], [0, 1], [2, 0], [0, 1.5]], np.float32))
    assert column(command("dedup rows.npy"), "id") == ["0", "2", "1", "3"]
    command("dedup rows.npy --metric euclidean --max-distance 0.5 --cleaned clean.npy")
    assert np.load("clean.npy").tolist() == [[1, 0], [0, 1], [2, 0]]
    Path("stars.csv").write_text("name,stars\na,1\nb,5\n")
    assert "one number in each row" in command("dedup stars.csv --min-similarity 0.9", fails=True)
    Path("wide.csv").write_text(",".join(f"d{n}" for n in range(8)) + "\n1,2,3,4,5,6,7,8\n2,4,6,8,10,12,14,17\n")
    assert column(command("dedup wide.csv"), "id") == ["0", "1"]
    Path("words.vec").write_text("3 2\nof 1 0\nthe 0 1\nto 2 0\n")
    command("dedup words.vec --cleaned clean.vec")
    assert Path("clean.vec").read_text() == "2 2\nof 1 0\nthe 0 1\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dedup lines.txt --cleaned lines.txt", "also an input"),
        ("dedup docs --cleaned docs/clean", "a new one, outside"),
        ("dedup table.csv --cleaned a.csv -o a.csv", "the same file"),
        ("dedup table.csv --cleaned a.npy", "must end in .csv"),
        ("dedup lines.txt --metric euclidean", "need --max-distance"),
        ("dedup docs --whole-rows", "not a table"),
        ("dedup table.csv --whole-rows --max-distance 0.5", "no measure of likeness"),
        ("dedup table.csv --columns title", "give --whole-rows"),
        ("search docs river", "put --text before"),
        ("search docs --text a --scale", "for vectors"),
        ("search table.csv --text a --text-column nope", "has no column 'nope'"),
    ],
)
def test_refusals_name_the_cause(command, line, message):
    assert message in command(line, fails=True)
