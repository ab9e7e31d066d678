"""Schedules, and when they tick."""

from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import Field, JsonValue, field_validator

from surerun.jsonform import nearest
from surerun_kernel.definitions.declared import Declared, Reference
from surerun_kernel.definitions.values import Name, Seconds

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_FORM = 'write the minute, hour, day of month, month and day of week, such as "0 9 * * MON-FRI", or "@daily"'


class Schedule(Declared):
    kind: Literal["Schedule"] = "Schedule"
    name: Name
    app: Name
    cron: Annotated[str, Field(max_length=500)]
    timezone: Annotated[str, Field(max_length=64)] = "UTC"
    input: JsonValue
    deadline: Seconds | None = None
    thread: Annotated[str, Field(max_length=255)] = ""
    paused: bool = False
    overlap: Literal["skip", "allow"] = "skip"
    """What a tick does while the previous run has not ended."""
    catch_up: Seconds = 3600
    """How late a tick may still start its run."""

    @field_validator("cron")
    @classmethod
    def _ticks_at_some_time(cls, cron: str) -> str:
        cron = _SHORTHANDS.get(cron, cron)
        if len(cron.split()) != 5:
            raise ValueError(_FORM)
        try:
            if next(CronSim(cron, datetime(2000, 1, 1)), None) is None:
                raise ValueError("no date matches this expression")
        except CronSimError as error:
            raise ValueError(f"{str(error).lower()}; {_FORM}") from None
        return cron

    @field_validator("timezone")
    @classmethod
    def _is_a_time_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            hint = nearest(name, available_timezones()).rstrip("?")
            raise ValueError(f"not the name of a time zone, such as Europe/Paris.{hint}") from None
        return name

    @field_validator("thread")
    @classmethod
    def _is_printable(cls, thread: str) -> str:
        if not thread.isprintable():
            raise ValueError("a thread's name has only printable characters")
        return thread

    @field_validator("catch_up")
    @classmethod
    def _leaves_time_to_start(cls, seconds: float) -> float:
        if not 60 <= seconds <= 7 * 86400:
            raise ValueError("give from 1m to 7d")
        return seconds

    def references(self) -> list[Reference]:
        return [Reference("App", self.app, ("app",))]

    def ticks(self, after: datetime) -> Iterator[datetime]:
        """In UTC, and strictly rising.

        Around a change of the clocks, cronsim may give a time in the hour that has passed, or several for one moment.
        """
        for local in CronSim(self.cron, after.astimezone(ZoneInfo(self.timezone))):
            if (tick := local.astimezone(UTC)) > after:
                yield (after := tick)

    def tick_to_run(self, due: datetime, now: datetime) -> datetime | None:
        """The latest of the ticks from `due` to `now`, unless even that one is later than `catch_up` allows."""
        earliest = now - timedelta(seconds=self.catch_up)
        latest = deque(takewhile(lambda tick: tick <= now, self.ticks(max(due, earliest))), maxlen=1)
        return latest[0] if latest else due if due >= earliest else None
