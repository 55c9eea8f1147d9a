"""What the server will take on, and how it says no."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Limits:
    body: int = 4_000_000  # bytes in a request
    batch: int = 256  # queries in a request
    k: int = 1000
    pending: int = 512  # requests that are being read, are waiting or are being searched
    wait: float = 10.0  # seconds for a body to arrive, and again for its search to start

    def __post_init__(self) -> None:
        if not all(limit > 0 for limit in astuple(self)):
            raise ValueError(f"Every limit must be above 0, unlike in {self}.")


class Refusal(Exception):
    """A request that gets an error status and a reason."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status
