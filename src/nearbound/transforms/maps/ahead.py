"""Lets the next rows arrive from memory while a kernel multiplies the present ones."""

from nearbound.runtime.lanes import F32, I8, Pointer, Variable


class Ahead:
    """Call `fetch` in the innermost loop. Each call asks for the next few bytes, as processors drop a burst."""

    def __init__(self, rows: Pointer, step: int = 32) -> None:
        self._start, self._step = rows.view(I8), step
        self._size = rows.shape[0] * rows.shape[1] * (4 if rows.element == F32 else 8)
        self._done = Variable(rows.code.constant(0))

    def fetch(self) -> None:
        (self._start + self._done.value).prefetch(soon=False)
        self._done.value = (self._done.value + self._step).at_most(self._size)
