"""Text input for the commands: its options, and telling it from vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from nearbound.cli.options import VECTOR_FORMATS, Columns, Measure, Reading
from nearbound.cli.parsing import Argument, Option
from nearbound.cli.terminal import note

if TYPE_CHECKING:
    from nearbound.files.texts import Texts

FORMATS = "a folder of text files, a file with a text on each line, or a table with a column of texts"
AnyData = Annotated[Path, Argument("FILE", f"A saved index; texts, as {FORMATS}; or vectors: {VECTOR_FORMATS}")]
Result = TypeVar("Result")


Weighting = Literal["tfidf", "bm25"]


@dataclass(frozen=True)
class Weighing:
    weighting: Annotated[
        Weighting | None, Option("--weighting", None, "How to weigh the terms of texts. Default: tfidf.")
    ] = None
    model: Annotated[
        str | None,
        Option("--model", "NAME", "Embed texts with a sentence model: its Hugging Face name or its folder."),
    ] = None


@dataclass(frozen=True)
class TextInput:
    text_column: Annotated[
        str | None, Option("--text-column", "COLUMN", "Read texts, from this column of a table.")
    ] = None
    lines: Annotated[bool, Option("--lines", None, "Read texts, one from each line.")] = False

    def applies(self, path: Path, columns: Columns, reading: Reading) -> bool:
        """Whether a data file or folder is to be read as texts. --columns asks for vectors."""
        from nearbound.files.texts import holds_texts

        return self != TextInput() or (not columns.vector and holds_texts(reading.source(path)))

    def either(
        self, path: Path, columns: Columns, reading: Reading, vectors: Callable[[], Result], texts: Callable[[], Result]
    ) -> Result:
        """Go the way that suits a saved index or some data. A table with any column of numbers is taken for vectors."""
        from nearbound.cli import saved
        from nearbound.files.texts import holds_texts, is_plain

        if saved.is_saved(path):
            return texts() if saved.kind_of(path) == "DocumentIndex" else vectors()
        if is_plain(reading.source(path)) or self != TextInput():
            return texts() if self.applies(path, columns, reading) else vectors()
        try:
            return vectors()
        except ValueError:
            if columns.vector or not holds_texts(reading.source(path), beside_numbers=False):
                raise
        return texts()

    def read(self, path: Path, columns: Columns, reading: Reading, *filtered: str, **options: Any) -> "Texts":
        """Read the texts, and tell the user how. The options are those of `read_texts`."""
        from nearbound.files.texts import read_texts

        if self.lines and self.text_column:
            raise ValueError("--lines reads whole lines, so --text-column does not apply.")
        found = read_texts(
            reading.source(path), columns.choice(*filtered), self.text_column, lines=self.lines, **options
        )
        note(*found.notes)
        return found


@dataclass(frozen=True)
class Handling:
    """How to read and to compare rows that may be texts or vectors."""

    text: TextInput
    weighing: Weighing
    measure: Measure
    columns: Columns
    reading: Reading

    @property
    def asks_for_texts(self) -> bool:
        return (self.text, self.weighing) != (TextInput(), Weighing())

    def either(self, path: Path, vectors: Callable[[], Result], texts: Callable[[], Result]) -> Result:
        if self.weighing != Weighing():
            return texts()
        return self.text.either(path, self.columns, self.reading, vectors, texts)
