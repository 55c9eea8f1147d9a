"""Text input for the commands: its options, and telling it from vectors."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nearbound.cli.options import Columns, Reading
from nearbound.cli.terminal import note

if TYPE_CHECKING:
    from nearbound.files.texts import Texts

FORMATS = "a folder of text files, a file with a text on each line, or a table with a column of texts"


@dataclass(frozen=True)
class TextInput:
    text_column: Annotated[
        str | None, Option("--text-column", metavar="COLUMN", help="Read texts, from this column of a table.")
    ] = None
    lines: Annotated[bool, Option("--lines", help="Read texts, one from each line.")] = False

    def applies(self, path: Path, columns: Columns, reading: Reading) -> bool:
        """Whether a data file or folder is to be read as texts. --columns asks for vectors."""
        from nearbound.files.texts import holds_texts

        return self != TextInput() or (not columns.vector and holds_texts(reading.source(path)))

    def read(self, path: Path, columns: Columns, reading: Reading, *filtered: str, **options: Any) -> "Texts":
        """Read the texts, and tell the user how. The options are those of `read_texts`."""
        from nearbound.files.texts import read_texts

        if self.lines and self.text_column:
            raise ValueError("--lines reads whole lines, so --text-column does not apply.")
        found = read_texts(
            reading.source(path), columns.choice(*filtered), self.text_column, lines=self.lines, **options
        )
        for line in found.notes:
            note(line)
        return found
