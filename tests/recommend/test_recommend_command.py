import csv
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from logs import clubs

from nearbound import Index, Recommender

_LIKED, _PANNED = clubs(30, 30, each=5), clubs(30, 30, each=4, seed=1)
USERS, ITEMS = np.r_[_LIKED[0], _PANNED[0]], np.r_[_LIKED[1], (_PANNED[1] + 1) % 30]
STARS = np.r_[np.resize([5, 4, 4.5], 150), np.resize([1, 2], 120)]


def write(name, header, line):
    rows = (
        line.format(u=u, i=i, r=f"{r:g}", t=10**9 + n, n=n)
        for n, (u, i, r) in enumerate(zip(USERS, ITEMS, STARS, strict=True))
    )
    Path(name).write_text("\n".join(filter(None, [header, *rows])) + "\n", "utf-8")


@pytest.fixture
def recommend(run_line):
    """Runs the command, and returns its rows and its messages."""
    write("ratings.csv", "userId,movieId,rating,timestamp", "{u},{i},{r},{t}")
    Path("movies.csv").write_text("movieId,title,year\n" + "".join(f'{i},"Film, {i}",{1990 + i}\n' for i in range(30)))

    def recommend(line, status=0):
        captured = run_line(f"recommend {line}", status)
        return list(csv.DictReader(io.StringIO(captured.out))), captured.err

    return recommend


def expected(user=7):
    return list(map(str, Recommender(min_rating=3.5).fit(USERS, ITEMS, STARS).recommend(user, 4).ids))


@pytest.mark.parametrize(
    ("name", "header", "line", "options"),
    [
        ("u.data", "", "{u}\t{i}\t{r}\t{t}", ""),
        ("log.dat", "", "{u}::{i}::{r}::{t}", ""),
        ("log.csv", "user,item,rating", "{u}.0,{i}.0,{r}", ""),
        ("log.txt", "", "{u} {i} {r}", ""),
        ("log.csv", "", "{u},{i},{t},{r}", ""),
        ("log.csv", '"User-ID";"ISBN";"Book-Rating"', '"{u}";"{i}";"{r}"', ""),
        ("log.csv", ",stars,date,product_id,customer_id", "{n},{r},2020-01-31,{i},{u}", ""),
        ("log.csv", "id,Kunde,Ware,Note", "{n},{u},{i},{r}", ""),
        ("log.csv", "평점,영화,사용자", "{r},{i},{u}", ""),
        ("log.csv", "0,1,2", "{u},{i},{r}", "--header"),
        ("log.inter", "user_id:token\titem_id:token\trating:float", "{u}\t{i}\t{r}", ""),
        ("log.csv", "", "{i},{u},{r}", "--user-column 2 --item-column 1"),
        ("log.csv", "a,b,c,d", "{n},{r},{i},{u}", "--user-column d --item-column c --weight-column b"),
        ("log.jsonl", "", '{{"item": {i}, "user": {u}, "score": {r}}}', ""),
    ],
)
def test_it_reads_logs_as_people_have_them(recommend, name, header, line, options):
    write(name, header, line)
    rows, messages = recommend(f"{name} --user 7 -k 4 {options}")
    assert [row["item"] for row in rows] == expected()
    assert "270 rows" in messages and "Ratings of 3.5 or more" in messages


@pytest.mark.parametrize("header", ["", "user,song", "listener,what"])
def test_a_log_of_words_alone(recommend, header):
    write("log.csv", header, "user {u},Song {i}")
    rows, messages = recommend("log.csv --item 'Song 3' -k 2")
    assert "270 rows" in messages and [row["item"] for row in rows] == ["Song 3"] * 2


@pytest.mark.parametrize(
    ("column", "options", "likes"),
    [
        ("plays", "", 270),
        ("plays", "--feedback ratings", 150),
        ("rating", "--min-rating 5", 50),
        ("rating", "--weight-column none", 270),
    ],
)
def test_names_and_options_say_what_is_a_like(recommend, column, options, likes):
    write("log.csv", f"user,item,{column}", "{u},{i},{r}")
    assert f"from {likes} likes" in recommend(f"log.csv --user 1 {options}")[1]


def test_titles_filters_and_explanations(recommend):
    rows, _ = recommend("ratings.csv --item 1 --items movies.csv -k 3 --where 'year>=2000'")
    assert all(int(row["similar"]) in range(10, 30, 3) and row["title"] == f"Film, {row['similar']}" for row in rows)
    assert len(rows) == 3
    rows, messages = recommend("ratings.csv --history 2 --history 77 --items movies.csv --show title --explain -k 1")
    assert list(rows[0]) == ["user", "rank", "item", "score", "title", "because"]
    assert rows[0]["because"] == "Film, 2" and "77 has no vector" in messages


def test_it_saves_the_model_and_writes_for_everyone(recommend):
    assert not recommend("ratings.csv --save model.nearbound")[0]
    Path("movies.dat").write_text("".join(f"{i}::Film, The ({i})::Drama\n" for i in range(30)))
    recommend("model.nearbound -o all.parquet -k 4 --items movies.dat")
    table = pyarrow.parquet.read_table("all.parquet")
    assert len(table) == 120 and table["title"].to_pylist()[28:32] == [f"Film, The ({i})" for i in expected()]
    assert len(recommend("model.nearbound --all-items -k 2")[0]) == 60


def test_it_evaluates_beside_the_baseline(recommend):
    pyarrow.parquet.write_table(pa.table(dict(zip(("user", "item"), clubs(), strict=True))), "log.parquet")
    ours, popular = recommend("log.parquet --evaluate --method item2vec --iterations 50")[0]
    assert (ours["model"], popular["model"]) == ("item2vec", "most popular")
    assert float(ours["recall@10"]) > 2 * float(popular["recall@10"])


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("", "ratings.csv --user 99", "user 99 is not in the log"),
        ("", "ratings.csv --item x", "'x' is not written as one"),
        ("", "ratings.csv --item 1 --user 1", "not both"),
        ("", "ratings.csv --where year=1", "need --items"),
        ("", "ratings.csv --save movies.csv", "is not a recommender"),
        ("", "ratings.csv -o ratings.csv", "also an input"),
        ("", "index.nearbound --item 1", "holds no recommender"),
        ("", "index.nearbound --factors 3", "needs the log"),
        ("", "bad.csv", "is empty"),
        ("user,item\n", "bad.csv", "bad.csv: "),
        ("user\n1\n2\n", "bad.csv", "no column of items"),
        ("user,item,rating\n1,1,5\n1,2,good\n", "bad.csv", "line 3, column 'rating' holds 'good'"),
        ("user,item,rating\n1,1,5\n1,,4\n", "bad.csv", "line 3, column 'item' has no id"),
        ("id,title\nx,X\n", "ratings.csv --items bad.csv", "holds the log's items"),
    ],
)
def test_mistakes_get_a_message(recommend, text, line, message):
    Path("bad.csv").write_text(text)
    Index([[1.0]]).save("index.nearbound")
    assert message in recommend(line, status=1)[1]


def test_a_score_that_rounds_to_zero_has_no_sign(recommend):
    Path("log.csv").write_text("user,item,rating\n7,1,5\n8,1,4.5\n8,2,5\n9,3,4\n9,1,1.5\n7,3,2\n")
    scores = [row["score"] for row in recommend("log.csv")[0]]
    assert "0" in scores
    assert "-0" not in scores
