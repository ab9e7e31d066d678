"""Whether the history of one run's ownership is linearizable.

The specification is a register of (epoch, owner, revision). A claim raises the epoch and names its owner. An append
raises the revision, and succeeds only under the present epoch. Both numbers only rise, so there is just one order
in which the operations can have taken effect, and no search is needed: the log must be that order, and every read
must fit into it at a point that agrees with the reader's clock.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Append(NamedTuple):
    """An event of the run's log."""

    revision: int
    epoch: int
    claims: bool


class Read(NamedTuple):
    """The register as an observer saw it, some time between `began` and `ended`."""

    began: float
    ended: float
    epoch: int
    owner: str | None
    revision: int


def violations(log: Sequence[Append], reads: Sequence[Read]) -> Iterator[str]:
    yield from _of_the_log(log)
    yield from _of_real_time(reads)
    epochs = {append.revision: append.epoch for append in log}
    owners: dict[int, set[str]] = {}
    for epoch, owner, revision in dict.fromkeys((read.epoch, read.owner, read.revision) for read in reads):
        if owner:
            owners.setdefault(epoch, set()).add(owner)
        if revision not in epochs:
            yield f"revision {revision} was read, and is not in the log"
        elif not epochs[revision] <= epoch <= epochs.get(revision + 1, epoch):
            yield f"epoch {epoch} was read at revision {revision}, which the log contradicts"
    yield from (f"epoch {epoch} had {len(names)} owners" for epoch, names in owners.items() if len(names) > 1)


def _of_the_log(log: Sequence[Append]) -> Iterator[str]:
    claimed = 0
    for place, append in enumerate(log, 1):
        if append.revision != place:
            yield f"revision {append.revision} is at place {place}"
        if append.claims:
            if append.epoch <= claimed:
                yield f"epoch {append.epoch} was claimed after epoch {claimed}"
            claimed = append.epoch
        elif place > 1 and append.epoch != claimed:
            yield f"epoch {append.epoch} appended revision {append.revision} while epoch {claimed} held the run"


def _of_real_time(reads: Sequence[Read]) -> Iterator[str]:
    """No read sees less than one that had ended before it began."""
    by_end = sorted(reads, key=lambda read: read.ended, reverse=True)
    epoch = revision = 0
    for read in sorted(reads, key=lambda read: read.began):
        while by_end and by_end[-1].ended < read.began:
            earlier = by_end.pop()
            epoch, revision = max(epoch, earlier.epoch), max(revision, earlier.revision)
        if read.epoch < epoch or read.revision < revision:
            yield f"epoch {read.epoch}, revision {read.revision} was read after epoch {epoch}, revision {revision}"
            return
