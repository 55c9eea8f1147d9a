"""A table saved or typed in another way gives the same vectors, or a message that names the cause."""

import numpy as np
import pytest

from nearbound.files.choice import Choice
from nearbound.files.source import Source
from nearbound.files.vectors import read_vectors

VALUES = [[1.5, -2.25, 1000.5], [0.125, 4, 6]]
NAMES = ["cat", "dog"]


@pytest.fixture
def read(tmp_path):
    def read(text, name="data.csv", choice=None, like=None, **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_vectors(Source(tmp_path / name, **options), choice or Choice(), like and like.template)

    return read


def ids(vectors):
    return None if vectors.ids is None else vectors.ids.to_pylist()


SAME = {
    "clean": "name,a,b,c\ncat,1.5,-2.25,1000.5\ndog,0.125,4,6\n",
    "no header": "cat,1.5,-2.25,1000.5\ndog,0.125,4,6",
    "windows": "\ufeffname,a,b,c\r\ncat,1.5,-2.25,1000.5\r\ndog,0.125,4,6\r\n",
    "old mac": "name,a,b,c\rcat,1.5,-2.25,1000.5\rdog,0.125,4,6\r",
    "tabs": "name\ta\tb\tc\ncat\t1.5\t-2.25\t1000.5\ndog\t0.125\t4\t6\n",
    "pipes": "name|a|b|c\ncat|1.5|-2.25|1000.5\ndog|0.125|4|6\n",
    "aligned": "name  a     b      c\ncat   1.5   -2.25  1000.5\ndog   0.125 4      6\n",
    "german": "sep=;\nname;a;b;c\ncat;1,5;-2,25;1.000,5\ndog;0,125;4;6\n",
    "french": "cat;1,5;-2,25;1\u202f000,5\ndog;0,125;4;6\n",
    "quoted decimal commas": 'name,a,b,c\ncat,"1,5","-2,25","1000,5"\ndog,"0,125",4,6\n',
    "typed": 'name, a, b, c\n cat , +1.5 ,−2.25,"1,000.5"\ndog,.125,４,6e0\n',
    "titles": "Pets\nSizes, in 2024\n\nname,a,b,c\ncat,1.5,-2.25,1000.5\ndog,0.125,4,6\n",
    "padded title": "Pets,,,\nYear:,2024,,\n,,,\nname,a,b,c\ncat,1.5,-2.25,1000.5\ndog,0.125,4,6\n",
    "empty rows": "\n\nname,a,b,c\n\ncat,1.5,-2.25,1000.5\n,,,\n  \n# a remark\ndog,0.125,4,6\n\n",
    "empty columns": ",name,a,b,c,\n,cat,1.5,-2.25,1000.5,\n,dog,0.125,4,6,\n",
    "separator ends the rows": "name,a,b,c\ncat,1.5,-2.25,1000.5,\ndog,0.125,4,6,\n",
    "other text": 'name,a,note,b,c\ncat,1.5,"1 | 2;\n3, ""x""",-2.25,1000.5\ndog,0.125,,4,6\n',
    "pandas": ",name,a,b,c\n0,cat,1.5,-2.25,1000.5\n1,dog,0.125,4,6\n",
    "pandas twice": ",Unnamed: 0,name,a,b,c\n0,7,cat,1.5,-2.25,1000.5\n1,3,dog,0.125,4,6\n",
    "pandas default names": ",0,1,2\ncat,1.5,-2.25,1000.5\ndog,0.125,4,6\n",
    "pandas list": 'name,size,embedding\ncat,3,"[1.5, -2.25, 1000.5]"\ndog,3,"[0.125, 4, 6]"\n',
    "pandas array": 'name,v\ncat,"[ 1.5  -2.25\n 1000.5]"\ndog,[0.125 4.  6. ]\n',
    "r": '"a"\t"b"\t"c"\n"cat"\t1.5\t-2.25\t1000.5\n"dog"\t0.125\t4\t6\n',
    "label": "name,a,b,c,Label\ncat,1.5,-2.25,1000.5,1\ndog,0.125,4,6,0\n",
    "glove": "cat 1.5 -2.25 1000.5\ndog 0.125 4 6\n",
    "word2vec": "2 3\ncat 1.5 -2.25 1000.5 \ndog 0.125 4 6 \n",
}


@pytest.mark.parametrize("separator", ["\t", ", ", " ; ", " | "])
@pytest.mark.parametrize("header", [[], [["name", "a", "b"]]])
def test_a_number_in_a_name_does_not_make_spaces_the_separator(read, separator, header):
    vectors = read("\n".join(map(separator.join, [*header, ["Room 12", "1.5", "2"], ["Hall 3", "4", "5.5"]])))
    assert (ids(vectors), vectors.values.tolist()) == (["Room 12", "Hall 3"], [[1.5, 2], [4, 5.5]])


def test_other_separators_may_stand_among_numbers_that_spaces_part(read):
    assert read("1.5 -2.25 1000.5 cat, old\n0.125 4 6 dog, big\n").values.tolist() == VALUES
    assert read("cat 1,5\ndog 2,25\n").values.tolist() == [[1.5], [2.25]]
    assert read("cat\t1.5 -2.25 1000.5\ndog\t0.125 4 6\n").values.tolist() == VALUES


def test_repeated_dates_do_not_name_the_rows_in_place_of_distinct_names(read):
    assert ids(read("day,name,a\n2020-01-01,x,1.5\n2020-01-01,y,2\n2020-01-02,z,3\n")) == ["x", "y", "z"]


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_every_spelling_gives_the_same_vectors(read, text):
    vectors = read(text)
    assert vectors.values.tolist() == VALUES
    assert ids(vectors) == NAMES


@pytest.mark.parametrize(
    ("text", "values", "expected_ids"),
    [
        ("1,2,3\n4,0,1\n", [[1, 2, 3], [4, 0, 1]], None),
        ("1,2\n2,4\n3,1\n", [[1, 2], [2, 4], [3, 1]], None),
        ("x\n5\n7\n", [[5], [7]], None),
        ("0,1,2,3\n.5,1.5,2,3\n", [[0.5, 1.5, 2, 3]], None),
        ("country,1990,1995,2000,2005\nPeru,3.8,3.3,2.9,2.7\n", [[3.8, 3.3, 2.9, 2.7]], ["Peru"]),
        ("country,2020,1990,2005\nPeru,3,4,5\n", [[3, 4, 5]], ["Peru"]),
        ("ID,x,y\n007,1,2\n8,3,4\n", [[1, 2], [3, 4]], ["007", "8"]),
        ("x,movieId,y\n1,20,2\n3,10,4\n", [[1, 2], [3, 4]], [20, 10]),
        ("번호,x,y\n20,1,2\n10,3,4\n", [[1, 2], [3, 4]], [20, 10]),
        ("name,shop_id,x\na,1,2\nb,1,4\n", [[2], [4]], ["a", "b"]),
        ("901,.5,.25\n17,1.5,2.5\n", [[0.5, 0.25], [1.5, 2.5]], [901, 17]),
        ("customer,e1,e2\n901,.5,.25\n17,1.5,2.5\n", [[0.5, 0.25], [1.5, 2.5]], [901, 17]),
        ("age,height,weight\n30,1.7,60.5\n41,1.8,70.5\n", [[30, 1.7, 60.5], [41, 1.8, 70.5]], None),
        ("key,heat_index,NO\n1,2,.5\n1,3,.25\n", [[1, 2, 0.5], [1, 3, 0.25]], None),
        ("n,x\n" + "".join(f"{i},7\n" for i in range(10)), [[7]] * 10, list(range(10))),
        ("a,b,kind\nTrue,false,x\nFALSE,true,x\n", [[True, False], [False, True]], None),
        ("a,b\n18446744073709551615,1\n3,9007199254740993\n", [[2**64 - 1, 1], [3, 2**53 + 1]], None),
        (
            'name 1 2\n" 3 4\n, 5 6\n# 7 8\n. . . 9 1\n',
            [[1, 2], [3, 4], [5, 6], [7, 8], [9, 1]],
            ["name", *'",#', ". . ."],
        ),
        ("2 2\n1 .5 1\n2 3 4\n", [[0.5, 1], [3, 4]], [1, 2]),
    ],
)
def test_headers_and_ids_are_told_from_values(read, text, values, expected_ids):
    vectors = read(text)
    assert vectors.values.tolist() == values
    assert ids(vectors) == expected_ids


def test_floats_keep_every_bit(read):
    values = np.random.default_rng(0).normal(size=(50, 3)) * [1e-300, 1, 1e300]
    assert read("\n".join(",".join(map(repr, row)) for row in values.tolist())).values.tolist() == values.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b\nx,y\n", "no columns of numbers.*a, b"),
        ("a,b\n1,2\n\n3\n5,6\n", "line 4 has 1 cell where 2"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "line 2 has 4 cells where 2"),
        ("1,2\n1,2,3\n4,5,6\n", "line 1 has 2 cells where 3"),
        ("cat 1 2\ndog 1 2 3\ncow 3 4\n", "line 2 has 4 cells where 3"),
        ("Title\na,b\n1,2\n \n3,\n", "line 5, column 'b' is empty"),
        ("a,b\n1,2\n3,NaN\n", "line 3, column 'b' holds 'NaN'"),
        ("a,b\n1,2\n3,1e999\n", "line 3, column 'b' holds '1e999'"),
        ("a,b\n1,n/a\n3,n/a\n4,2\n", "line 2, column 'b' holds 'n/a'"),
        ("cat,NA,NA\ndog,1,2\n", "line 1, column 2 holds 'NA'"),
        ("1.5,oops,3\n1,2,3\n4,5,6\n", "line 1, column 2 holds 'oops'"),
        ("a,b\n1,$2.50\n3,$4\n", r"line 2, column 'b' holds '\$2.50'.*--exclude"),
        ("a;b\n1,500;2\n3;4\n", "line 2, column 'a' holds '1,500'.*--decimal"),
        ("a;b\n1,5;2.5\n3;4\n", "line 2, column 'a' holds '1,5'.*--decimal"),
        ("400,450,600,700\n.1,.2,.3,.4\n", "could be column names or data"),
        ('a,b\n1,"x\n2,y\n', "line 2 opens a quotation mark"),
        ("a;b\n1.500;2\n", "holds '1.500'.*--decimal"),
        ("name,a\ncat,1,5\ndog,2,5\n", "line 2 has 3 cells where 2"),
        ("0,1,2\n0.5,1.5,2\n", "line 1 could be column names or data.*--header"),
        ('v\n"[1, 2]"\n"[1, 2]"\n"[3]"\n', "line 4, column 'v' has 1 values where other rows have 2"),
        ('v\n"[1, 2]"\n"[1 ... 2]"\n', "line 3, column 'v'"),
        ("이름,a\n가,1\n".encode("cp949"), "--encoding: cp949.*Shift JIS"),
        ("a,b\n1,2\n".encode("utf-16"), "--encoding.*utf-16"),
    ],
)
def test_bad_input_names_the_file_and_the_place(read, text, message):
    with pytest.raises(ValueError, match=f"data.csv: .*{message}"):
        read(text)


def test_options_settle_what_is_ambiguous(read):
    assert read("a;b\n1,500;2\n", decimal=",").values.tolist() == [[1.5, 2]]
    assert read("a;b\n1,500;2\n", decimal=".").values.tolist() == [[1500, 2]]
    assert read("0,1,2\n0.5,1.5,2\n", header=True).values.tolist() == [[0.5, 1.5, 2]]
    assert read("0,1,2\n0.5,1.5,2\n", header=False).values.tolist() == [[0, 1, 2], [0.5, 1.5, 2]]


@pytest.mark.parametrize(("encoding", "name"), [("cp949", "똠방"), ("cp932", "表①"), ("utf-16", "é")])
def test_encodings(read, encoding, name):
    assert ids(read(f"name,a\n{name},1\n".encode(encoding), encoding=encoding)) == [name]


@pytest.mark.parametrize(
    ("choice", "values", "expected_ids"),
    [
        (Choice(columns=["C, a"]), [3, 1], [9]),
        (Choice(columns=["b:d", "2"], exclude=["c"]), [2, 4, 1], [9]),
        (Choice(columns=["id,a"]), [9, 1], None),
        (Choice(exclude=["a", "d"]), [2, 3], [9]),
        (Choice(id_column="b"), [1, 3, 4], [2]),
    ],
)
def test_choosing_columns(read, choice, values, expected_ids):
    vectors = read("id,a,b,c,d\n9,1,2,3,4\n", choice=choice)
    assert vectors.values.tolist() == [values]
    assert ids(vectors) == expected_ids


def test_an_unknown_column_lists_the_known(read):
    with pytest.raises(ValueError, match=r"no column 'z'\. Its columns are: name, a, b, c"):
        read(SAME["clean"], choice=Choice(exclude=["z"]))


def test_the_note_says_how_the_file_was_read(read):
    assert read(SAME["label"]).notes == [
        "data.csv: 2 rows of 3 values from columns a, b, c; ids from column name; not used: column Label"
    ]
    assert "'Total', is read as data" in read("name,a\nx,1\ny,2\nTotal,3\n").notes[-1]


@pytest.mark.parametrize(
    ("text", "expected_ids"),
    [
        ("C, Name ,extra,A,b\n3.5,q,9,1,2.5\n", ["q"]),
        ("q,1,2.5,3.5\n", ["q"]),
        ("1,2.5,3.5\n", None),
        ('v\n"[1, 2.5, 3.5]"\n', None),
    ],
)
def test_queries_take_the_columns_of_the_data(read, text, expected_ids):
    queries = read(text, "queries.csv", like=read(SAME["clean"]))
    assert queries.values.tolist() == [[1, 2.5, 3.5]]
    assert ids(queries) == expected_ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,z\n1,2,3\n", "lacks these columns of the data: c"),
        ("1,2\n", "have 2 dimensions but the data has 3"),
        (".5,1,2,3\n", "have 4 dimensions"),
    ],
)
def test_queries_that_do_not_fit(read, text, message):
    with pytest.raises(ValueError, match=f"queries.csv: .*{message}"):
        read(text, "queries.csv", like=read(SAME["clean"]))
