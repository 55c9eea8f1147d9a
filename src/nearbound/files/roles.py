"""Knows the columns of a log of ratings or other interactions, by the names that people give them."""

import re
from collections.abc import Sequence

from nearbound.files.source import fold

_ID = r"( (id|ids|idx|index|key|no|num|number|name|code|uid|uuid|hash)|id)?"
_WORDS = {
    "user": (
        "user|customer|client|member|visitor|reviewer|reader|listener|viewer|player|buyer|account|profile|person|"
        "uid|session|basket|order|invoice|사용자|유저|고객|회원|ユーザー?|顧客|会員"
    ),
    "item": (
        "item|movie|film|product|book|song|track|artist|article|game|anime|recipe|business|content|video|sku|asin|"
        "parent asin|isbn|stock|iid|상품|아이템|영화|도서|商品|アイテム|映画"
    ),
    "ratings": r"(\w+ )?(ratings?|stars?)( \w+)?|overall|평점|별점|評価|評点",
    "counts": (
        r"(\w+ )?(\w*count|plays|clicks|views|listens|visits|purchases|quantity|qty|hours|minutes|seconds|duration|"
        r"playtime|amount|frequency|confidence)( \w+)?|(play|watch|dwell) time|횟수|수량|回数|数量"
    ),
    "weight": r"(\w+ )?(score|weight|value|strength|preference|rate|grade|vote|label|liked?|feedback)|점수|点数",
    "time": r"(\w+ )*(time ?stamp|date ?time|time|date|ts|at)( \w+)?|시간|일시|날짜|日時|日付",
}


ROLES = tuple(_WORDS)


def is_named(name: object, role: str) -> bool:
    """Whether a column's name says that it holds a "user", an "item", "ratings", "counts", a "weight" or a "time"."""
    if not isinstance(name, str):
        return False
    words = fold(
        re.sub(r"(?<=[a-z])(?=[A-Z])|[./]", " ", name).partition(":")[0]
    )  # userId, and RecBole's user_id:token
    return bool(re.fullmatch(f"({_WORDS[role]}){_ID * (role in ('user', 'item'))}", words))


def kind_of_weight(name: object) -> str | None:
    """ "ratings" or "counts", if the name tells."""
    return next((kind for kind in ("counts", "ratings") if is_named(name, kind)), None)


def item_columns(names: Sequence[str], first: object = None) -> list[int]:
    """The columns that may hold the ids in a table of items, likeliest first. `first` is the name to expect."""
    tests = (
        lambda name: name == first,
        lambda name: is_named(name, "item") and name.lower().endswith("id"),
        lambda name: name.lower() == "id",
        lambda name: is_named(name, "item"),
    )
    return list(dict.fromkeys(position for test in tests for position, name in enumerate(names) if test(name)))
