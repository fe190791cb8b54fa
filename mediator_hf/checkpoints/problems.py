"""Gather every fault in the inputs, so that one run reports them all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from mediator_hf.notes import first_lines
from mediator_hf.runtime.errors import CheckpointError, MediatorError


class Problems:
    """This is a list of faults.

    Each is one line that starts with the name of the input at fault.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, owner: str, faults: Iterable[str]) -> None:
        self.lines += [f"{owner}: {fault}" for fault in faults]

    def blames(self, owner: str) -> bool:
        """Return whether a fault has been recorded for this input."""
        return any(line.startswith(f"{owner}: ") for line in self.lines)

    @contextmanager
    def of(self, owner: str) -> Iterator[None]:
        """Record a CheckpointError, a fault to each line, and carry on after the block."""
        try:
            yield
        except CheckpointError as error:
            self.add(owner, str(error).splitlines())

    def raise_any(self) -> None:
        """Raise one CheckpointError that lists all the faults, if there are any."""
        if len(self.lines) == 1:
            raise CheckpointError(self.lines[0])
        if self.lines:
            raise CheckpointError(
                "\n- ".join([f"{len(self.lines)} problems:", *first_lines(self.lines)])
            )


@contextmanager
def reading(what: str, kind: type[MediatorError] = CheckpointError) -> Iterator[None]:
    """Blame `what` for any failure: parsers raise all kinds of exception on a damaged file."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise kind(f"cannot read {what}: {cause}") from error
