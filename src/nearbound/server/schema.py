"""The bodies of requests and replies. Their docstrings and descriptions become the OpenAPI document."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

_FIRST_FAULT = Field(fail_fast=True)  # or a long list of wrong items would make as many errors
_Integers = Annotated[list[int], _FIRST_FAULT]
_Floats = Annotated[list[float], _FIRST_FAULT]
Id = int | str
Ids = Annotated[list[Id], _FIRST_FAULT]
History = Ids | Annotated[list[tuple[Id, float]], _FIRST_FAULT]
_WHERE = (
    'A filter on the metadata: {"lang": "ko"}, or tests that all hold, such as [["year", ">=", 2020]], '
    "or a list of such lists, of which one holds."
)


class Sparse(BaseModel):
    """A vector as the columns that are not zero, counted from 0, and their values."""

    model_config = ConfigDict(extra="forbid", strict=True)

    indices: _Integers
    values: _Floats


# Integers are tried first and stay integers, since floats would round the 64-bit signatures of the hamming metric.
Vector = Annotated[
    _Integers | _Floats | Annotated[list[bool], _FIRST_FAULT] | Sparse, Field(union_mode="left_to_right")
]


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    forms: ClassVar[dict[str, str]]  # the field for one query, and the field for a batch of them

    k: int = Field(10, ge=1, description="How many results to give for each query.")
    where: dict[str, Any] | list[Any] | None = Field(None, description=_WHERE)
    only: Ids | None = Field(None, description="Give none but these ids.")
    exclude: Ids | None = Field(None, description="Give none of these ids.")
    recall: float | None = Field(None, gt=0, le=1, description="Overrides the index's. An exact index stays exact.")
    metadata: bool | Annotated[list[str], _FIRST_FAULT] = Field(
        False, description="Add each result's metadata: true for all columns, or a list of columns."
    )

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        names = (*self.forms, *self.forms.values())
        if [*map(vars(self).get, names)].count(None) != len(names) - 1:
            raise ValueError(f"give exactly one of {', '.join(name for pair in self.forms.items() for name in pair)}")
        return self

    def queries(self) -> tuple[str, list[Any], bool]:
        """The form of the queries, the queries, and whether they came as a batch."""
        for form, many in self.forms.items():
            if (batch := getattr(self, many)) is not None or (one := getattr(self, form)) is not None:
                break
        return (form, [one], False) if batch is None else (form, batch, True)


class Search(Question):
    """Give one of vector, vectors, text and texts."""

    forms: ClassVar = {"vector": "vectors", "text": "texts"}

    vector: Vector | None = None
    vectors: Annotated[list[Vector], _FIRST_FAULT] | None = None
    text: str | None = None
    texts: Annotated[list[str], _FIRST_FAULT] | None = None


class Similar(Question):
    """Give one of id and ids."""

    forms: ClassVar = {"id": "ids"}

    id: Id | None = None
    ids: Ids | None = None


class Recommend(Question):
    """Give one of user, users, history and histories. A history lists the items of a user who is not in the model."""

    forms: ClassVar = {"user": "users", "history": "histories"}

    user: Id | None = None
    users: Ids | None = None
    history: History | None = Field(None, description="Items, or pairs of an item and its rating or count.")
    histories: Annotated[list[History], _FIRST_FAULT] | None = None


class Answer(BaseModel):
    """The results for one query, closest first. There can be fewer than k."""

    ids: list[Id]
    distances: list[float | None] = Field(description="Smaller is closer. An infinite distance is null.")
    similarities: list[float | None] = Field(description="Larger is closer.")
    metadata: list[dict[str, Any]] | None = Field(None, description="Present if it was asked for.")


class Answers(BaseModel):
    """The reply to a batch, in its order."""

    results: list[Answer]


class Problem(BaseModel):
    detail: str
