"""`build` for rows that may not fit in memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from nearbound.cli.parsing import Option
from nearbound.cli.texts import Handling

_HELP = "Build straight into the file within this much memory, such as 2GB. FILE may then be a folder."
Memory = Annotated[str | None, Option("--memory", "SIZE", _HELP)]
_SCALED_VALUES = 2**22  # the sample whose means and deviations --scale uses


@dataclass(frozen=True)
class Sharding:
    shards: Annotated[int | None, Option("--shards", "N", "Build in this many shards, on Ray.", min=1)] = None
    address: Annotated[
        str | None, Option("--address", "ADDRESS", "A Ray cluster for the shards. Default: a local one.")
    ] = None


def build_within(memory: str | None, sharding: Sharding, file: Path, output: Path, how: Handling) -> None:
    from nearbound.cli import inputs, saved
    from nearbound.cli.terminal import note, progress_bars
    from nearbound.files.scaling import Scale
    from nearbound.files.streams import Stream, draw
    from nearbound.streaming.budget import DEFAULT_MEMORY, memory_size
    from nearbound.streaming.building import batches_of, build_batches

    index, size = inputs.empty_index(how.measure), memory_size(memory or DEFAULT_MEMORY)
    sharded = sharding != Sharding()
    stream = Stream(how.reading.source(file.absolute() if sharded else file), how.columns.choice())  # for other nodes
    saved.check_target(output, *stream.paths)
    done = saved.written(stream.rows, output)
    note(*stream.notes)
    with progress_bars():
        scale = Scale.of(stream.take(draw(stream.rows, _SCALED_VALUES // stream.dim, 0))) if how.measure.scale else None
        inputs.Recipe(stream.template, scale).keep_in(index)
        if sharded:
            from nearbound.distributed.building import build_shards
            from nearbound.distributed.parts import of_files

            rows = of_files(stream, size, scale)
            build_shards(index, rows, output, sharding.shards, size, sharding.address, saved.taking_over(output))
        else:
            batches = batches_of(stream, size)
            if scale:
                batches = (batch._replace(values=scale.apply(batch.values)) for batch in batches)
            build_batches(index, batches, stream.rows, output, size, stream.place, saved.taking_over(output))
    note(done)
