"""Runs, their logs and their mailboxes in memory. It keeps the contract of `store.py`, for the same `Execution`."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from surerun_internal.v1.runtime_pb2 import Admission, Turn
from surerun_kernel.clock import Clock
from surerun_kernel.errors import Fenced
from surerun_kernel.statuses import ENDED
from surerun_runtime import facts
from surerun_runtime.facts import Fact, Mail
from surerun_runtime.replay import Log, replay
from surerun_runtime.state import RunKey, RunState


@dataclass(slots=True)
class Row:
    log: Log
    due_at: int | None
    """None while the run is owned, waits for mail alone, or has ended."""
    thread: tuple[str, str] | None = None
    epoch: int = 0
    owned: bool = False
    ended: bool = False
    mailbox: dict[str, Mail] = field(default_factory=dict)
    mail_read: int = 0

    @property
    def has_mail(self) -> bool:
        return len(self.mailbox) > self.mail_read


class MemoryJournal:
    """See `ports.Journal`."""

    def __init__(self, store: "MemoryStore", key: RunKey) -> None:
        self._store = store
        self._key = key
        self._row = store.rows[key]
        self.epoch = self._row.epoch
        self._mail_read = self._row.mail_read
        self._staged: list[Fact] = []
        self._status = "running"

    def stage(self, fact: Fact, state: RunState, now: int) -> None:
        self._staged.append(fact)
        self._status = state.status

    async def commit(self) -> None:
        row, staged = self._row, self._staged
        if not staged:
            return
        if not row.owned or row.epoch != self.epoch:
            raise Fenced(f"Run {self._key.run} has another owner.")
        row.log.facts.extend(staged)
        row.mail_read, self._staged = self._mail_read, []
        row.owned, row.ended = self._status == "running", self._status in ENDED
        if row.ended:
            self._store.advance_thread(row)
        elif not row.owned:
            row.due_at = self._store.clock() if row.has_mail else staged[-1].retry_at or None

    async def take_mail(self) -> list[Mail]:
        mail = list(self._row.mailbox.values())[self._mail_read :]
        self._mail_read += len(mail)
        return mail

    async def earlier_turns(self, turn: Turn) -> AsyncIterator[RunState]:
        turns = self._store.threads.get((self._key.tenant, turn.thread_key), {})
        for number in sorted((number for number in turns if number < turn.number), reverse=True):
            yield await self._store.replay(turns[number])


class MemoryStore:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.rows: dict[RunKey, Row] = {}
        self.threads: dict[tuple[str, str], dict[int, RunKey]] = {}

    def record(self, key: RunKey, app: str, release: str, admission: Admission) -> None:
        """Queues the run, unless it is here already."""
        if key in self.rows:
            return
        queued = Fact(facts.QUEUED, admission.SerializeToString(), started_at=self.clock())
        row = self.rows[key] = Row(Log(app, release, [queued]), due_at=self.clock())
        if admission.HasField("turn") and not admission.HasField("fork"):
            row.thread = key.tenant, admission.turn.thread_key
            self.threads.setdefault(row.thread, {})[admission.turn.number] = key
            self.advance_thread(row)

    def claim(self, key: RunKey) -> MemoryJournal | None:
        """None unless the run is due."""
        row = self.rows[key]
        if row.due_at is None or row.due_at > self.clock():
            return None
        row.owned, row.due_at, row.epoch = True, None, row.epoch + 1
        return MemoryJournal(self, key)

    def lose_owner(self, key: RunKey) -> None:
        """What a lapsed lease leads to: the run is due, and its owner can commit no more."""
        if (row := self.rows[key]).owned:
            row.owned, row.due_at = False, self.clock()

    def post(self, key: RunKey, mail_id: str, mail: Mail) -> None:
        row = self.rows.get(key)
        if row and not row.ended and mail_id not in row.mailbox:
            row.mailbox[mail_id] = mail
            row.due_at = None if row.owned else self.clock()

    def advance_thread(self, row: Row) -> None:
        """Tells the first turn of the row's thread that has not ended that it may begin."""
        turns, number = self.threads[row.thread] if row.thread else {}, 1
        while number in turns and self.rows[turns[number]].ended:
            number += 1
        if number > 1 and number in turns:
            self.post(turns[number], "turn", Mail("turn"))

    async def replay(self, key: RunKey) -> RunState:
        return await replay(key, self._read)

    async def _read(self, key: RunKey) -> Log:
        return self.rows[key].log
