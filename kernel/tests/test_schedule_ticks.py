import json
from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest

from surerun_kernel.definitions.loading import load
from surerun_kernel.errors import Invalid


def schedule(cron, **fields):
    document = {"kind": "Schedule", "name": "s", "app": "a", "input": "Go", "cron": cron, **fields}
    return load(json.dumps(document))[0].definition


def utc(text):
    return datetime.fromisoformat(f"2026-{text}").replace(tzinfo=UTC)


# New York skips 02:00 to 03:00 at 03-08 07:00 UTC, and repeats 01:00 to 02:00 at 11-01 06:00 UTC.
@pytest.mark.parametrize(
    ("cron", "after", "ticks"),
    [
        pytest.param("30 2 * * *", "03-08 00:00", ["03-08 07:00", "03-09 06:30"], id="a skipped time runs late"),
        pytest.param("0,30 2,3 * * *", "03-08 00:00", ["03-08 07:00", "03-08 07:30"], id="skipped times run once"),
        pytest.param("30 1 * * *", "11-01 00:00", ["11-01 05:30", "11-02 06:30"], id="a repeated time runs once"),
        pytest.param("30 1 * * *", "11-01 06:10", ["11-02 06:30"], id="also when asked during the repeat"),
        pytest.param("30 * * * *", "11-01 05:00", ["11-01 05:30", "11-01 06:30"], id="a wildcard runs in both hours"),
        pytest.param("30 * * * *", "03-08 06:00", ["03-08 06:30", "03-08 07:30"], id="and keeps its pace in a gap"),
        pytest.param("@daily", "06-01 04:00", ["06-02 04:00"], id="a tick does not follow itself"),
    ],
)
def test_ticks_follow_the_zones_clock(cron, after, ticks):
    found = schedule(cron, timezone="America/New_York").ticks(utc(after))
    assert list(islice(found, len(ticks))) == [utc(tick) for tick in ticks]


def test_only_the_latest_missed_tick_runs_and_only_within_catch_up():
    due = utc("06-01 09:00")
    assert schedule("*/5 * * * *").tick_to_run(due, utc("06-20 12:07")) == utc("06-20 12:05")
    daily = schedule("0 9 * * *")
    assert daily.tick_to_run(due, due) == daily.tick_to_run(due, due + timedelta(hours=1)) == due
    assert daily.tick_to_run(due, due + timedelta(minutes=61)) is None
    assert schedule("0 9 * * *", catch_up="1d").tick_to_run(due, utc("06-04 08:00")) == utc("06-03 09:00")


@pytest.mark.parametrize(
    ("cron", "fields", "cause"),
    [
        ("* * * * * *", {}, "`cron`: write the minute, hour"),
        ("61 * * * *", {}, "bad minute"),
        ("0 0 30 2 *", {}, "bad day-of-month"),
        ("0 0 */31 * 1#2", {}, "no date matches"),
        ("@daily", {"timezone": "Europe/Pariss"}, "Did you mean `Europe/Paris`"),
        ("@daily", {"timezone": "Europe"}, "not the name of a time zone"),
        ("@daily", {"timezone": "../x"}, "not the name of a time zone"),
        ("@daily", {"catch_up": "1s"}, "from 1m to 7d"),
        ("@daily", {"input": None}, "`input` is missing"),
    ],
)
def test_a_schedule_that_could_not_run_is_refused(cron, fields, cause):
    with pytest.raises(Invalid, match=cause):
        schedule(cron, **fields)
