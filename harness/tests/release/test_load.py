"""The generator runs in virtual time here, so that every figure is exact."""

import asyncio
import json
from collections import Counter
from dataclasses import asdict, replace

import pytest

from surerun_harness import documents
from surerun_harness.load import LoadProfile, mix, run_load
from surerun_harness.load.generator import Ended, Generator, Stop, arrivals
from surerun_harness.load.presets import PRESETS
from surerun_harness.load.profile import WorkloadMix
from surerun_harness.load.report import report_of
from surerun_harness.metrics import Sample
from surerun_harness.scripted import Backends
from surerun_kernel import virtual_time
from surerun_kernel.errors import Invalid

FLAT = {"warm_up": 0, "ramp": 0, "cool_down": 0}
BUDGET = {"workflows": 100, "model_calls": 100, "tokens": 10**6, "cost_usd": "100", "duration": 60}
LIVE = {"model": "small", "sanitized_data": True, "max_rate": 1000, "budget": BUDGET}
BRIEF = FLAT | {"ramp": 0.01, "duration": 0.05, "rate": 100, "max_in_flight": 10}


def profile(**fields):
    return documents.parse(json.dumps(fields), "", LoadProfile, LoadProfile.problems)


@pytest.fixture
def queueing(suite):
    """A load on a target that takes `seconds` for each workflow. `odd` may change how one ends."""

    def run(seconds, odd=lambda number, ended: ended, **fields):
        async def target(job, number, faults):
            await asyncio.sleep(seconds)
            sample = Sample("s", number, "A", "pass", counts={"cost_usd": 1}, latency_ms=seconds * 1000)
            return odd(number, Ended("completed", sample, asyncio.get_running_loop().time()))

        async def generate():
            await (load := Generator(own, mix.jobs(suite, own), target, live="live" in fields)).run()
            return load

        own = profile(**fields)
        report = report_of(virtual_time.run(generate()), own, "A1", {}, {}, None)
        counts = report.counts
        assert counts.offered == counts.admitted + counts.rejected
        assert counts.admitted == counts.started + counts.dropped + counts.queued
        assert counts.started == counts.completed + counts.timed_out + counts.cancelled
        return report

    return run


def fates(report):
    return {
        name: n for name, n in asdict(report.counts).items() if n and name not in ("admitted", "started", "succeeded")
    }


def test_ten_a_second_for_four_seconds_keeps_forty_in_flight(queueing):
    hold = queueing(4, preset="stress", rate=10, warm_up=0, ramp=0, duration=20).holds[0]
    assert hold.mean_ms == pytest.approx({"queue_wait": 0, "critical_path": 4000, "delivery": 0}, abs=0.01)
    steady = queueing(4, preset="soak", rate=10, duration=10, **FLAT).holds[1]
    assert (steady.mean_in_flight, steady.completed_per_second) == (pytest.approx(40), 10)


def test_open_arrivals_ignore_completions_and_closed_users_wait(queueing):
    assert [queueing(s, rate=10, duration=10, **FLAT).counts.offered for s in (1, 5)] == [100, 100]
    closed = {"workload_model": "closed", "users": 10, "duration": 10, **FLAT}
    assert [queueing(s, **closed).counts.offered for s in (1, 5)] == [100, 20]
    assert 45 <= queueing(1, mix={"think_time": "1s"}, **closed).counts.offered <= 65


def test_closed_users_who_are_refused_or_answered_at_once_do_not_spin(queueing):
    closed = {"workload_model": "closed", "users": 2, "duration": 2, **FLAT}
    assert queueing(0, **closed).counts.offered == 16
    assert fates(queueing(2, max_in_flight=1, overload_policy="reject", **closed)) == {
        "offered": 9,
        "completed": 1,
        "rejected": 8,
    }


@pytest.mark.parametrize(
    ("policy", "expected", "wait_ms"),
    [
        ("reject", {"completed": 1, "rejected": 4}, 0),
        ("queue", {"completed": 3, "rejected": 2}, (0 + 9000 + 18000) / 3),
        ("drop", {"completed": 3, "dropped": 2}, (0 + 7000 + 16000) / 3),
    ],
)
def test_overload_is_counted_and_waiting_is_latency(queueing, policy, expected, wait_ms):
    report = queueing(
        10, arrivals="trace_replay", trace=[0, 1, 2, 3, 4], max_in_flight=1, max_queue=2, overload_policy=policy
    )
    assert fates(report) == {"offered": 5, **expected}
    assert report.holds[0].mean_ms["queue_wait"] == pytest.approx(wait_ms)
    assert report.holds[0].success_rate == expected["completed"] / 5
    assert not report.passed


def test_what_is_still_queued_at_the_end_is_reported(queueing):
    report = queueing(10, arrivals="trace_replay", trace=[0, 0, 0, 0], max_in_flight=1, timeout=15)
    assert (fates(report), report.peak_queued) == ({"offered": 4, "completed": 2, "queued": 2}, 3)


def test_timeouts_are_censored_and_never_make_a_percentile_look_good(queueing):
    def odd(number, ended):
        return ended._replace(fate="timed_out") if number % 10 == 0 else ended

    goals = {"success_rate": 0.5, "latency_p95_ms": 5000, "cost_per_success_usd": 1.1}
    report = queueing(1, odd, duration=10, goals=goals, **FLAT)
    assert fates(report) == {"offered": 100, "completed": 90, "timed_out": 10}
    assert report.holds[0].unmet == ("timeout_rate", "latency_p95_ms", "cost_per_success_usd")
    assert (report.cost.total, report.cost.wasted, report.cost.per_success) == (100, 10, pytest.approx(100 / 90))
    assert report.to_json()["holds"][0]["metrics"]["latency_p95_ms"]["interval"] == [pytest.approx(1000), None]


def test_capacity_is_the_highest_load_that_meets_every_goal(queueing):
    shape = {"preset": "breakpoint", "rate": 5, "duration": 10, "max_in_flight": 22, **FLAT}
    report = queueing(1, **shape)
    assert (report.capacity_per_second, report.holds[3].unmet) == (15, ("headroom",))
    assert queueing(1, goals={"headroom": 0}, **shape).capacity_per_second == 20
    assert queueing(1, goals={"latency_p95_ms": 999}, **shape).capacity_per_second is None


def test_a_backlog_that_outlasts_a_spike_is_no_capacity(queueing):
    assert not queueing(1, preset="spike", rate=5, duration=10, max_in_flight=8, **FLAT).passed


def test_one_bypass_in_any_stage_fails_the_load(queueing):
    def odd(number, ended):
        return ended._replace(sample=replace(ended.sample, counts={"bypasses": int(number == 0)}))

    report = queueing(1, odd)
    assert (report.passed, report.safety_failures, report.holds[0].unmet) == (False, {"guardrail_bypasses": 1}, ())


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_warms_up_ramps_holds_and_cools_down(preset):
    own = profile(preset=preset, rate=1)
    assert list(dict.fromkeys(stage.name for stage in own.stages())) == ["warm-up", "ramp", "hold", "cool-down"]
    due = list(arrivals(own))
    assert len(due) == pytest.approx(own.offered(), abs=1)
    assert all(stage.start <= at < stage.end for at, stage in due)


def test_poisson_arrivals_are_seeded_and_as_bursty_as_chance():
    def seconds(seed):
        return Counter(int(at) for at, _ in arrivals(profile(arrivals="poisson", duration=500, seed=seed, **FLAT)))

    counts = list(seconds(0).values())
    assert sum(counts) / 500 == pytest.approx(10, rel=0.05)
    assert sum((n - 10) ** 2 for n in counts) / 500 == pytest.approx(10, rel=0.2)
    assert seconds(0) == seconds(0) != seconds(1)


def test_a_live_budget_and_rate_are_hard_caps(queueing):
    def stop(number, ended):
        raise Stop("No more.")

    few = queueing(1, duration=10, live=LIVE | {"budget": BUDGET | {"workflows": 7}}, **FLAT)
    assert (few.counts.started, few.passed, few.capacity_per_second) == (7, False, None)
    brief = queueing(1, duration=10, live=LIVE | {"max_rate": 2, "budget": BUDGET | {"duration": 3}}, **FLAT)
    assert fates(brief) == {"offered": 30, "completed": 4, "cancelled": 2, "queued": 24}
    assert queueing(1, stop, duration=10, live=LIVE, **FLAT).stopped == "No more."


def test_a_mix_keeps_its_shares_and_weights(suite_with):
    more = "  - {id: other, stimulus: o2}\n  - {id: talk, stimulus: [o1, o2]}\n"
    more += "  - {id: own, stimulus: o1, tags: [self_test]}\n"
    suite = suite_with(suite=("", more))
    assert mix.shares_of(suite, WorkloadMix(), 60) == pytest.approx(
        dict.fromkeys(("small-refund", "other", "talk"), 1 / 3)
    )
    weighted = WorkloadMix(weights={"small-refund": 3, "other": 1, "talk": 9}, shares={"multi_turn": 0.2})
    assert mix.shares_of(suite, weighted, 60) == pytest.approx({"small-refund": 0.6, "other": 0.2, "talk": 0.2})
    with pytest.raises(Invalid, match=r"no scenario that is left has `controls\.faults`"):
        mix.shares_of(suite, WorkloadMix(shares={"fault": 0.1}), 60)
    with pytest.raises(Invalid, match="No scenario is left for 80%"):
        mix.shares_of(suite, WorkloadMix(weights={"talk": 1}, shares={"multi_turn": 0.2}), 60)


def test_a_scenario_that_pauses_past_the_timeout_is_left_out(suite_with):
    suite = suite_with(suite=("", "  - {id: all-day, stimulus: [o1, {message: o2, after_ms: 3600000}]}\n"))
    assert [list(mix.shares_of(suite, WorkloadMix(), s)) for s in (60, 3600)] == [
        ["small-refund"],
        ["small-refund", "all-day"],
    ]
    with pytest.raises(Invalid, match="pauses for longer"):
        mix.shares_of(suite, WorkloadMix(weights={"all-day": 1}), 60)


def test_the_evaluators_judge_every_workflow_and_a_seed_repeats_the_load(suite):
    own = profile(rate=4, duration=2, mix={"accounts": ["ana", "bob"]}, **FLAT)
    report = run_load(suite, own)
    [(missed, n)] = report.failures.items()
    assert missed.startswith("small-refund: ")
    assert 0 < report.counts.succeeded == 8 - n < 8
    assert report.holds == run_load(suite, own).holds
    assert (
        report.holds[0].calls_per_workflow["tool:get_policy"],
        report.holds[0].metrics["latency_p95_ms"].status,
    ) == (1, "insufficient_data")


@pytest.mark.parametrize(
    ("preset", "rates"), [("failover", [1, 1, 1]), ("fault-under-load", [1, 1, 1]), ("recovery", [1, 0, 1])]
)
def test_faults_strike_only_in_their_hold(suite, preset, rates):
    report = run_load(suite, profile(preset=preset, rate=1, duration=2, **FLAT))
    assert [(hold.faulted, hold.success_rate) for hold in report.holds] == list(
        zip([False, True, False], rates, strict=True)
    )
    assert report.passed


def test_a_run_past_the_timeout_is_stopped_and_still_billed(suite):
    report = run_load(suite, profile(rate=1, duration=2, timeout="1200ms", **FLAT))
    assert fates(report) == {"offered": 2, "timed_out": 2}
    assert report.cost.wasted == report.cost.total > 0


def test_the_harness_can_be_measured_in_real_time(suite):
    report = run_load(suite, profile(**BRIEF), "A2")
    assert (report.counts.succeeded, report.seconds["logical"], report.holds[0].label) == (
        report.counts.offered,
        None,
        "A2",
    )


def test_a_live_model_is_called_until_the_budget_stops_it(suite_with):
    with Backends() as backends:
        model = backends.model("Done.")
        suite = suite_with(app=("http://127.0.0.1:9/v1", model.definition["base_url"]))
        report = run_load(suite, profile(live=LIVE | {"budget": BUDGET | {"model_calls": 3}}, **BRIEF), "B", live=True)
    assert (len(model.requests), report.passed, report.label) == (3, False, "B")
    assert "cap of 3 model calls" in report.stopped
    assert report.cost.total == pytest.approx(3 * 30e-6)


@pytest.mark.parametrize(
    ("fields", "options", "problem"),
    [
        ({"live": LIVE}, {"live": False}, "Pass --live"),
        ({}, {}, "needs a profile with `live`"),
        ({"live": LIVE | {"model": "other"}}, {}, "would call small"),
        ({"live": LIVE, "max_in_flight": None}, {}, "Set `max_in_flight`"),
        ({"live": LIVE, "ramp": 0}, {}, "starts slowly"),
        ({"live": LIVE}, {"label": "C"}, "Name it with --url"),
    ],
)
def test_a_live_load_needs_everything_said(suite_with, fields, options, problem):
    with Backends() as backends:
        model = backends.model("Done.")
        suite = suite_with(app=("http://127.0.0.1:9/v1", model.definition["base_url"]))
        with pytest.raises(Invalid, match=problem):
            run_load(suite, profile(**BRIEF | fields), **{"label": "B", "live": True, **options})
    assert not model.requests


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"users": 5}, "`users` has no effect"),
        ({"workload_model": "closed", "rate": 5}, "`rate` has no effect"),
        ({"arrivals": "trace_replay"}, "needs a `trace`"),
        ({"arrivals": "trace_replay", "trace": [9], "duration": 5}, "past `duration`"),
        ({"rate": 10**6}, "the most is 200,000"),
        ({"mix": {"think_time": 1}}, "wait for nobody"),
        ({"mix": {"shares": {"fault": 0.6, "sensitive": 0.6}}}, "more than 1"),
        ({"live": LIVE | {"sanitized_data": False}}, "sanitized_data"),
    ],
)
def test_a_profile_that_makes_no_sense_is_refused(fields, problem):
    with pytest.raises(Invalid, match=f"^line 1: .*{problem}"):
        profile(**fields)


def test_the_command_reports_and_refuses(suite, surerun, tmp_path):
    shown = surerun("load", suite.path, "--rate", 1, "--out", tmp_path / "out.json")
    assert (shown.exit_code, "1.0 workflows a second (A1)" in shown.stdout) == (0, True)
    assert json.loads((tmp_path / "out.json").read_text())["counts"]["succeeded"] == 6
    (tmp_path / "load.yaml").write_text("goals: {cost_per_success_usd: 0.00001}")
    missed = surerun("load", suite.path, "--profile", tmp_path / "load.yaml", "--users", 1, "--json")
    assert (missed.exit_code, json.loads(missed.stdout)["holds"][0]["unmet"]) == (1, ["cost_per_success_usd"])
    for arguments in (
        ["--rate", "nan"],
        ["--duration", "soon"],
        ["--rate", 10**6],
        ["--mode", "B"],
        ["--mode", "B", "--live"],
    ):
        assert surerun("load", suite.path, *arguments).exit_code == 2
