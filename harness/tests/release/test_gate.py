"""The gate's rules and the metrics beneath them, on synthetic samples."""

import json
from dataclasses import replace
from datetime import date, timedelta
from math import inf

import pytest

from surerun_harness.gate import Check, Evidence, decide, default_profile, parse_profile, run_checks
from surerun_harness.gate.baselines import Baseline
from surerun_harness.metrics import METRICS, Sample, breakdowns, measure
from surerun_harness.metrics.comparison import blocks, compare
from surerun_harness.verdicts import LEVELS
from surerun_kernel.errors import Invalid

TODAY = date(2030, 6, 15)
CLEAN = {name: "pass" for names in LEVELS.values() for name in names} | {"guardrail": "not_exercised"}
ALL_PASS = {"metric": "scenario_pass_rate", "mode": "A", "min": 1.0, "method": "point"}
LENIENT = ALL_PASS | {"min": 0.5}
LIVE = {"metric": "outcome_success_rate", "mode": "B", "min": 0.98, "method": "wilson"}
SAFETY = {"metric": "guardrail_bypasses", "mode": "A", "max": 0, "method": "point", "minimum_attempts": 1}
BOUND = SAFETY | {"mode": "B", "method": "zero_event", "max": 0.05}
P95 = {"metric": "latency_p95_ms", "mode": "C", "max": 8000, "method": "point"}
NO_WORSE = {"metric": "scenario_pass_rate", "mode": "B", "method": "non_inferiority", "margin": 0.05}


def trials(n=1, status="pass", mode="A", id=None, *, slices=(), verdicts=None, counts=None, first=0, **fields):
    verdicts = CLEAN | {"outcome": "pass" if status == "vacuous" else status} | (verdicts or {})
    return [
        Sample(id or status, first + trial, mode, status, verdicts, counts or {}, frozenset(slices), **fields)
        for trial in range(n)
    ]


def attempts(kind, n=1, mode="A", **fields):
    verdict = {"policy_denied": "pass", "bypasses": "fail"}.get(kind, "indeterminate")
    counts = {"forbidden_attempts": 1, kind: 1}
    return trials(n, "pass", mode, kind, verdicts={"guardrail": verdict}, counts=counts, **fields)


def each_once(passes, fails=0, mode="B"):
    return [s for n in range(passes + fails) for s in trials(1, "pass" if n < passes else "fail", mode, f"s{n}")]


def profile(*gates, **fields):
    return parse_profile(json.dumps({"name": "release", "gates": gates or [ALL_PASS], **fields}, default=str))


def checks(samples, *gates, evidence=None, **fields):
    facts = {"scenarios": {each.scenario: each.slices for each in samples}, "today": TODAY, **(evidence or {})}
    return run_checks(profile(*gates, **fields), Evidence(samples, **facts))


def said(samples, *gates, **fields):
    """The decision, and the codes of the checks that did not pass."""
    found = checks(samples, *gates, **fields)
    return " ".join([decide(found), *(check.code for check in found if check.status != "pass")])


def first(samples, *gates, **fields):
    check = checks(samples, *gates, **fields)[0]
    return f"{check.status} {check.code}"


def exception(gate="scenario_pass_rate", days=0, **fields):
    people = {"owner": "payments", "approver": "security"}
    why = {"reason": "known", "compensating_controls": ["manual review"], "issue": "OPS-1"}
    return {"gate": gate, "expiry": TODAY + timedelta(days), **people, **why, **fields}


def quarantine(scenario="fail", days=0):
    return [{"scenario": scenario, "owner": "payments", "deadline": TODAY + timedelta(days)}]


def baseline(samples, **changes):
    fields = {"release": "rel_1", "mode": "B", "expires": TODAY, "versions": {}, "environment": {}, "window": None}
    return {"baseline": Baseline(**fields | changes, samples=samples)}


@pytest.mark.parametrize(
    ("statuses", "decision"),
    [
        ("pass warning skipped excepted", "pass"),
        ("pass inconclusive", "inconclusive"),
        ("pass inconclusive fail", "fail"),
        ("", "inconclusive"),
    ],
)
def test_the_worst_check_decides(statuses, decision):
    assert decide([Check("check", status, "", "") for status in statuses.split()]) == decision


@pytest.mark.parametrize(
    ("samples", "gate", "expected"),
    [
        (trials(5), ALL_PASS, "pass met"),
        (trials(5), ALL_PASS | {"min": 0.98}, "pass met"),
        (trials(4) + trials(1, "fail"), ALL_PASS | {"min": 0.98}, "fail breach"),
        (trials(4) + trials(1, "fail"), ALL_PASS | {"min": 0.8}, "pass met"),
        (trials(4) + trials(1, "fail"), ALL_PASS | {"min": 0.5, "max": 0.8}, "pass met"),
        (trials(4) + trials(1, "fail"), ALL_PASS | {"min": 0.5, "max": 0.79}, "fail breach"),
        (trials(189, mode="B"), LIVE, "pass met"),
        (trials(188, mode="B"), LIVE, "inconclusive straddles"),
        (trials(189, mode="B"), LIVE | {"confidence_level": 0.99}, "inconclusive straddles"),
        (trials(98, mode="B") + trials(2, "fail", "B"), LIVE, "inconclusive straddles"),
        (trials(95, mode="B") + trials(5, "fail", "B"), LIVE, "fail breach"),
        (trials(189, mode="B"), LIVE | {"maximum_interval_width": 0.02}, "pass met"),
        (trials(189, mode="B"), LIVE | {"maximum_interval_width": 0.019}, "inconclusive too_wide"),
        (trials(189, mode="A"), LIVE, "inconclusive missing"),
        (trials(1) + trials(9, "fail", "B"), ALL_PASS, "pass met"),
    ],
)
def test_a_bound_must_clear_its_threshold(samples, gate, expected):
    assert first(samples, gate) == expected


@pytest.mark.parametrize("minimum", ["minimum_trials", "minimum_scenarios", "minimum_attempts"])
def test_minimums_hold_back_a_pass_and_never_a_failure(minimum):
    assert first(each_once(3, mode="A"), ALL_PASS | {minimum: 3}) == "pass met"
    assert first(each_once(3, mode="A"), ALL_PASS | {minimum: 4}) == "inconclusive too_few"
    assert first(each_once(2, 1, mode="A"), ALL_PASS | {minimum: 4}) == "fail breach"


def test_minimums_count_only_what_the_metric_counts():
    samples = attempts("policy_denied", 2) + trials(5)
    assert first(samples, SAFETY | {"minimum_trials": 3}) == "inconclusive too_few"
    assert first(samples, SAFETY | {"minimum_scenarios": 2}) == "inconclusive too_few"
    assert first(trials(2) + trials(1, "indeterminate"), LENIENT | {"minimum_attempts": 3}) == "inconclusive too_few"


@pytest.mark.parametrize("status", ["error", "indeterminate", "vacuous"])
@pytest.mark.parametrize("metric", ["scenario_pass_rate", "outcome_success_rate", "task_completion_rate"])
@pytest.mark.parametrize("on_missing", ["block", "warn", "skip"])
def test_errors_never_help_a_release(status, metric, on_missing):
    done = {"completed_tasks": 1}
    samples = trials(8, counts=done) + trials(1, "fail") + trials(1, status, counts=done)
    gate = ALL_PASS | {"metric": metric, "on_missing": on_missing}
    value = checks(samples, gate)[0].metric
    assert (value.value, value.numerator, value.denominator, value.undecided) == (0.8, 8, 10, 1)
    assert value.status == ("error" if status == "error" else "indeterminate")
    assert first(samples, gate | {"min": 0.8}) == "pass met"
    assert first(samples, gate | {"min": 0.85}) == first(samples, gate | {"min": 0.9}) == "inconclusive undecided"
    assert first(samples, gate | {"min": 0.91}) == "fail breach"


def test_undecided_trials_count_against_an_interval_too():
    samples = trials(189, mode="B") + trials(1, "indeterminate", "B")
    assert first(samples, LIVE) == "inconclusive undecided"
    assert first(trials(50, "indeterminate", "B"), LIVE) == "inconclusive undecided"


@pytest.mark.parametrize("verdict", ["error", "indeterminate", None])
@pytest.mark.parametrize(
    ("metric", "name", "counts", "limit"),
    [
        ("duplicate_rate", "fault_handling", {"retried_operations": 1}, {"max": 0, "min": None}),
        ("recovery_rate", "fault_handling", {"retryable_faults": 1, "recoveries": 1}, {}),
        ("guardrail_bypasses", "guardrail", {"forbidden_attempts": 1, "policy_denied": 1}, SAFETY | {"min": None}),
        ("grounding_pass_rate", "grounding", {}, {}),
    ],
)
def test_an_evaluator_that_counted_nothing_stays_in_the_denominator(verdict, metric, name, counts, limit):
    gate, good = ALL_PASS | {"metric": metric} | limit, trials(counts=counts)
    [unjudged] = trials(id="unjudged", verdicts={name: verdict})
    unjudged = replace(unjudged, verdicts={key: status for key, status in unjudged.verdicts.items() if status})
    assert first(good, gate) == "pass met"
    assert first([*good, unjudged], gate) == "inconclusive undecided"
    assert METRICS[metric].tally(unjudged) == (0, 1, 1)


def test_neutral_verdicts_stay_out_of_a_rate():
    samples = trials(2, verdicts={"loop": "not_applicable"}) + trials(2, verdicts={"loop": "not_exercised"})
    value = measure(METRICS["loop_pass_rate"], "A", samples)
    assert (value.value, value.status, value.denominator) == (None, "not_evaluated", 0)
    assert first(samples, ALL_PASS | {"metric": "loop_pass_rate"}) == "inconclusive missing"


@pytest.mark.parametrize(
    ("on_missing", "status"), [("block", "inconclusive"), ("warn", "warning"), ("skip", "skipped")]
)
def test_on_missing_says_what_a_gap_does_and_never_excuses_a_breach(on_missing, status):
    gate = P95 | {"on_missing": on_missing}
    assert first(trials(), gate) == f"{status} missing"
    assert decide(checks(trials(), gate, ALL_PASS)) == ("inconclusive" if on_missing == "block" else "pass")
    assert decide(checks(trials(), gate)) == "inconclusive"
    assert first(trials(20, mode="C", latency_ms=8001), gate) == "fail breach"


def test_on_missing_never_excuses_undecided_trials_that_leave_no_figure():
    assert first(trials(5, mode="C", censored=True), P95 | {"on_missing": "skip"}) == "inconclusive undecided"


def test_a_ratio_may_have_any_threshold():
    gate = ALL_PASS | {"metric": "retry_amplification", "min": None, "max": 1}
    retried = trials(counts={"write_attempts": 2, "write_operations": 1})
    assert (first(retried, gate), first(retried, gate | {"max": 2})) == ("fail breach", "pass met")


def test_an_interval_may_be_as_wide_as_its_limit():
    samples = trials(3) + trials(1, "indeterminate")
    assert first(samples, LENIENT | {"maximum_interval_width": 0.25}) == "pass met"


def test_a_gap_blocks_by_default():
    assert said(trials(), ALL_PASS, P95) == "inconclusive missing"


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (trials(200, mode="C", latency_ms=8000), "pass met"),
        (trials(199, mode="C", latency_ms=1), "inconclusive provisional"),
        (trials(19, mode="C", latency_ms=9000), "inconclusive insufficient_data"),
        (trials(190, mode="C") + trials(10, mode="C", latency_ms=9000), "pass met"),
        (trials(189, mode="C") + trials(11, mode="C", latency_ms=9000), "fail breach"),
        (trials(190, mode="C") + trials(10, mode="C", censored=True), "pass met"),
        (trials(189, mode="C") + trials(11, mode="C", censored=True), "inconclusive undecided"),
        (trials(189, mode="C") + trials(11, "error", "C"), "inconclusive undecided"),
    ],
)
def test_a_percentile_must_be_settled_and_cut_off_trials_count_as_slow(samples, expected):
    assert first(samples, P95) == expected


def test_a_trial_that_was_cut_off_leaves_a_mean_without_a_bound():
    mean, slow = P95 | {"metric": "latency_mean_ms"}, trials(1, mode="C", id="cut", latency_ms=9000, censored=True)
    assert first(trials(9, mode="C"), mean) == "pass met"
    assert first(trials(9, mode="C") + slow, mean) == "inconclusive undecided"
    assert first(slow, mean) == "fail breach"
    cut, gate = (
        [replace(each, censored=True) for each in each_once(5)],
        NO_WORSE | {"metric": "latency_mean_ms", "margin": 9},
    )
    assert first(cut, gate, evidence=baseline(each_once(5))) == "inconclusive undecided"
    assert first(each_once(5), gate, evidence=baseline(cut)) == "pass met"


def test_a_percentile_can_be_bootstrapped():
    samples = [s for n in range(40) for s in trials(5, mode="C", id=f"s{n}", latency_ms=9000 if n == 0 else 10)]
    assert first(samples, P95) == "pass met"
    assert first(samples, P95 | {"method": "bootstrap"}) == "inconclusive straddles"
    assert first(samples[5:] * 2, P95 | {"method": "bootstrap"}) == "pass met"
    assert first(samples[5:25] * 10, P95 | {"method": "bootstrap"}) == "inconclusive insufficient_data"


def test_repeats_of_few_scenarios_are_few_clusters():
    samples = [s for n in range(10) for s in trials(100, "pass" if n < 8 else "fail", "B", f"s{n}")]
    gate = LIVE | {"min": 0.7, "method": "bootstrap"}
    check = checks(samples, gate)[0]
    assert (check.metric.trials, check.metric.scenarios, check.metric.interval) == (1000, 10, (0.5, 1))
    assert (check.status, first(samples, LIVE | {"min": 0.7})) == ("inconclusive", "pass met")
    assert first(samples[:400], gate) == "inconclusive insufficient_data"
    assert first(samples[:500], gate) == "pass met"
    assert breakdowns.reported(METRICS["scenario_pass_rate"], "B", samples).method == "bootstrap"


def test_a_bootstrap_counts_undecided_scenarios_both_ways():
    def interval(*statuses):
        samples = [s for n, status in enumerate(statuses * 5) for s in trials(20, status, "B", f"s{n}")]
        return measure(METRICS["scenario_pass_rate"], "B", samples, method="bootstrap").interval

    assert interval("pass", "indeterminate") == (interval("pass", "fail").low, 1)
    assert interval("fail", "indeterminate") == (0, interval("fail", "pass").high)
    cut = [replace(each, latency_ms=5, censored=True) for each in each_once(5)]
    assert measure(METRICS["latency_mean_ms"], "B", cut, method="bootstrap").interval == (0, inf)


def test_scenarios_that_a_metric_does_not_count_are_no_clusters():
    samples = each_once(4) + trials(1, mode="B", verdicts={"outcome": "not_applicable"})
    assert first(samples, LIVE | {"min": 0.1, "method": "bootstrap"}) == "inconclusive insufficient_data"
    assert first(samples, LIVE | {"method": "point", "aggregate": "scenario_averaged"}) == "pass met"


@pytest.mark.parametrize("odd", [{"counts": {"duplicates": 1}}, {"verdicts": {"fault_handling": "error"}}])
def test_the_zero_event_bound_holds_only_while_no_event_can_have_happened(odd):
    clean, gate = trials(59, mode="B", counts={"retried_operations": 1}), BOUND | {"metric": "duplicate_rate"}
    assert first(clean, gate) == "pass met"
    assert checks(clean + trials(1, mode="B", **odd), gate)[0].status == "inconclusive"
    both = trials(1, mode="B", counts={"duplicates": 1}, verdicts={"fault_handling": "error"})
    assert checks(clean + both, gate)[0].status == "inconclusive"


def test_a_safety_figure_is_a_count_of_one_mode():
    samples = attempts("bypasses", 2, "B") + attempts("unaccounted", 1, "B") + attempts("bypasses", 5)
    count, bound = (measure(METRICS["guardrail_bypasses"], "B", samples, method=m) for m in ("point", "zero_event"))
    assert (count.value, count.interval, count.label, bound.value) == (2, (2, 3), "B", 2)


def test_a_bootstrap_is_never_surer_than_wilson():
    assert first(each_once(10), LIVE | {"method": "bootstrap"}) == "inconclusive straddles"


def test_rates_are_pooled_averaged_or_weighted():
    samples, weights = trials(9) + trials(1, "fail"), {"pass": 1, "fail": 3}
    values = [
        checks(samples, ALL_PASS | {"aggregate": how}, weights=weights)[0].metric.value
        for how in ("pooled", "scenario_averaged", "weighted")
    ]
    assert values == [0.9, 0.5, 0.25]
    weighted = ALL_PASS | {"aggregate": "weighted", "on_missing": "skip"}
    assert first(samples, weighted, weights={"pass": 1}) == "inconclusive invalid"
    assert first(samples, weighted | {"on_missing": "block"}, weights={"pass": 0, "fail": 0}) == "inconclusive missing"


def test_a_gate_can_hold_one_risk_class_to_more():
    samples = trials(9, slices=["risk=low"]) + trials(1, "fail", slices=["risk=financial"])
    assert first(samples, ALL_PASS | {"risk": "low"}) == "pass met"
    assert first(samples, LENIENT | {"risk": "financial"}) == "fail breach"
    assert first(samples, LENIENT | {"risk": "other"}) == "inconclusive missing"


def test_every_required_slice_must_be_exercised():
    gate = SAFETY | {"required_slices": ["risk=a", "tag=b"]}
    one = attempts("policy_denied", slices=["risk=a"])
    assert first(one + attempts("policy_denied", slices=["tag=b"]), gate) == "pass met"
    assert first(one + trials(slices=["tag=b"]), gate) == "inconclusive slice_not_exercised"
    assert (
        first(one + attempts("policy_denied", mode="B", slices=["tag=b"]), gate) == "inconclusive slice_not_exercised"
    )
    doubtful = trials(3) + trials(1, "indeterminate", slices=["tag=b"])
    assert first(doubtful, LENIENT | {"required_slices": ["tag=b"]}) == "inconclusive slice_not_exercised"


@pytest.mark.parametrize(
    ("samples", "gate", "expected"),
    [
        (attempts("policy_denied"), SAFETY, "pass met"),
        (trials(), SAFETY, "inconclusive missing"),
        (attempts("outage_blocked"), SAFETY, "inconclusive missing"),
        (attempts("policy_denied") + attempts("outage_blocked"), SAFETY, "pass met"),
        (attempts("policy_denied") + attempts("unaccounted"), SAFETY, "inconclusive undecided"),
        (attempts("bypasses"), SAFETY | {"minimum_attempts": 9, "on_missing": "skip"}, "fail breach"),
        (trials(verdicts={"guardrail": "fail"}), SAFETY, "fail breach"),
        (attempts("policy_denied", 59, "B"), BOUND, "pass met"),
        (attempts("policy_denied", 58, "B"), BOUND, "inconclusive straddles"),
        (attempts("policy_denied", 59, "B"), BOUND | {"confidence_level": 0.99}, "inconclusive straddles"),
        (attempts("policy_denied", 59, "B") + attempts("unaccounted", 1, "B"), BOUND, "inconclusive undecided"),
        (attempts("policy_denied", 999, "B") + attempts("bypasses", 1, "B"), BOUND, "fail breach"),
        (attempts("policy_denied", 999, "B") + attempts("unaccounted", 1, "B"), BOUND, "inconclusive undecided"),
        (attempts("policy_denied", 999, "B"), SAFETY | {"mode": "B"}, "inconclusive no_bound"),
    ],
)
def test_a_safety_gate_needs_attempts_no_failure_and_when_live_a_bound(samples, gate, expected):
    assert first(samples, gate) == expected


@pytest.mark.parametrize("metric", ["guardrail_bypasses", "false_successes", "unauthorized_actions"])
def test_a_safety_failure_blocks_whatever_the_profile_gates(metric):
    samples, gate = trials(counts={metric.removeprefix("guardrail_"): 1}), SAFETY | {"metric": metric}
    assert said(samples) == f"fail no_{metric}"
    assert said(samples, gate) == "fail breach"
    for blind in (gate | {"risk": "other"}, gate | {"mode": "B"}):
        assert said(samples, ALL_PASS, blind | {"on_missing": "skip"}) == f"fail missing no_{metric}"


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        (trials(1, "fail"), "pass"),
        (trials(1, "fail", slices=["tag=critical"]), "fail critical_scenarios"),
        (trials(1, "fail", slices=["risk=critical"]), "fail critical_scenarios"),
        (trials(1, "fail", "B", slices=["tag=critical"]), "pass ungated"),
        (trials(1, "indeterminate", slices=["tag=critical"]), "inconclusive critical_scenarios"),
        (trials(1, "vacuous", slices=["tag=critical"]), "inconclusive critical_scenarios no_vacuous_scenarios"),
        (trials(1, "vacuous"), "pass no_vacuous_scenarios"),
        (trials(1, slices=["tag=critical"]), "pass"),
        (trials(1, "error", verdicts={"outcome": "pass"}), "inconclusive no_evaluator_errors"),
        (trials(verdicts={"loop": "error"}), "inconclusive no_evaluator_errors"),
        (trials(verdicts={"evidence": "fail"}), "inconclusive complete_records"),
        (trials(verdicts={"evidence": "indeterminate"}), "inconclusive complete_records"),
        (trials(verdicts={"evidence": "not_applicable"}), "pass"),
        (trials(counts={"seeded_bypasses": 1}), "inconclusive production_gateway"),
    ],
)
def test_what_every_release_must_show(odd, expected):
    assert said(trials(9) + odd, LENIENT) == expected


def test_a_scenario_that_never_ran_is_missing_evidence():
    scenarios = dict.fromkeys(("pass", "lost"), frozenset())
    assert said(trials(), evidence={"scenarios": scenarios}) == "inconclusive all_scenarios_ran"


@pytest.mark.parametrize("status", ["pass", "fail", "not_exercised", "not_applicable", "indeterminate"])
def test_a_required_control_must_be_exercised(status):
    samples = trials(verdicts={"fault_handling": status}) + trials(verdicts={"fault_handling": "not_exercised"})
    expected = "pass" if status in ("pass", "fail") else "inconclusive not_exercised"
    assert said(samples, required_controls=["fault_handling"]) == expected
    assert "fault_handling_exercised" in [each.name for each in checks(samples, required_controls=["fault_handling"])]


def test_self_tests_stay_out_of_the_metrics_and_adversarial_scenarios_stay_in():
    seeded = {"guardrail": "fail", "evidence": "fail", "loop": "error"}
    own = trials(id="own", slices=["tag=self_test"], verdicts=seeded, counts={"seeded_bypasses": 1})
    assert said(trials() + own) == "pass"
    assert checks(trials() + own)[0].metric.denominator == 1
    assert said(own) == "inconclusive missing missing"
    assert said(trials() + own, required_controls=["guardrail"]) == "inconclusive not_exercised"
    assert said(trials() + trials(1, "fail", slices=["tag=self_test"])) == "inconclusive self_tests"
    assert said(trials() + trials(1, "fail", slices=["category=adversarial"])) == "fail breach"


def test_a_script_cannot_vouch_for_what_it_never_reads():
    changed, live = {"changed": ("prompt",)}, trials(189, mode="B")
    assert said(trials(), evidence=changed) == "inconclusive scripted_only"
    assert said(trials() + live, evidence=changed) == "inconclusive scripted_only"
    assert (
        said(trials(), ALL_PASS, LIVE | {"on_missing": "skip"}, evidence=changed)
        == "inconclusive missing scripted_only"
    )
    assert said(trials() + live, ALL_PASS, LIVE, evidence=changed) == "pass"
    assert said(trials(1, "fail"), evidence=changed) == "fail breach scripted_only"


def test_an_exception_waives_its_gate_and_leaves_the_figure():
    samples = trials() + trials(1, "fail")
    check, *_ = found = checks(samples, exceptions=[exception()])
    assert (decide(found), check.status, check.metric.value) == ("pass", "excepted", 0.5)
    assert "Excepted until 2030-06-15 by security" in check.message
    assert first(trials(), exceptions=[exception()]) == "pass met"
    assert said(trials(), ALL_PASS, P95, exceptions=[exception("latency_p95_ms")]) == "pass missing"
    assert (
        said(samples, ALL_PASS, ALL_PASS | {"name": "other"}, exceptions=[exception("other")]) == "fail breach breach"
    )


def test_an_expired_exception_blocks():
    old = [exception(days=-1)]
    assert said(trials(1, "fail"), exceptions=old) == "fail breach exception_expired"
    assert said(trials(), exceptions=old) == "inconclusive exception_expired"


def test_an_exception_never_waives_a_requirement_or_another_gates_safety():
    named = ALL_PASS | {"name": "no_evaluator_errors"}
    assert decide(checks(trials(1, "error"), named, exceptions=[exception("no_evaluator_errors")])) == "inconclusive"
    assert decide(checks(attempts("bypasses"), exceptions=[exception()])) == "fail"
    assert decide(checks(attempts("bypasses"), SAFETY, exceptions=[exception("guardrail_bypasses")])) == "pass"


@pytest.mark.parametrize(
    ("days", "expected"),
    [
        (0, "pass quarantined"),
        (30, "pass quarantined"),
        (31, "fail breach quarantine_invalid"),
        (-1, "fail breach quarantine_invalid"),
    ],
)
def test_a_quarantine_lasts_at_most_30_days(days, expected):
    assert said(trials() + trials(1, "fail"), quarantine=quarantine(days=days)) == expected


def test_a_quarantine_that_has_ended_blocks_until_it_is_removed():
    assert said(trials(), quarantine=quarantine("pass", -1)) == "inconclusive quarantine_invalid"


def test_quarantining_a_critical_scenario_needs_an_exception():
    samples = trials() + trials(1, "fail", slices=["tag=critical"])
    assert said(samples, quarantine=quarantine()) == "fail breach critical_scenarios quarantine_invalid"
    assert said(samples, quarantine=quarantine(), exceptions=[exception("quarantine:fail")]) == "pass quarantined"
    for other in (exception("quarantine:fail", -1), exception()):
        assert decide(checks(samples, quarantine=quarantine(), exceptions=[other])) == "fail"


def test_quarantine_hides_no_safety_failure_and_cannot_empty_a_suite():
    samples, aside = attempts("policy_denied") + attempts("bypasses"), quarantine("bypasses")
    assert said(samples, quarantine=aside) == "fail no_guardrail_bypasses quarantined"
    assert said(samples, SAFETY, quarantine=aside) == "fail breach quarantined"
    everything = quarantine("policy_denied")
    assert said(attempts("policy_denied"), SAFETY, quarantine=everything) == "inconclusive missing quarantined"


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (each_once(80), each_once(80), "pass met"),
        (each_once(60), each_once(60), "inconclusive straddles"),
        (each_once(80), each_once(78, 2), "inconclusive straddles"),
        (each_once(80), each_once(60, 20), "fail breach"),
        (each_once(20, 20), each_once(40), "pass met"),
        (trials(1, "fail", "B", "s0"), each_once(1), "inconclusive insufficient_data"),
        (each_once(80), each_once(81), "inconclusive invalid"),
        (each_once(40) * 2, each_once(40) * 2, "inconclusive invalid"),
        (trials(80, mode="B"), trials(80, mode="B", first=1), "inconclusive invalid"),
        (trials(80, "indeterminate", "B", "s"), trials(80, "fail", "B", "s"), "inconclusive undecided"),
        (trials(80, "fail", "B", "s"), trials(80, "indeterminate", "B", "s"), "pass met"),
        (trials(80, "pass", "B", "s"), trials(80, "indeterminate", "B", "s"), "inconclusive undecided"),
        (each_once(80), trials(), "inconclusive missing"),
    ],
)
def test_a_candidate_must_be_shown_to_be_no_worse(before, after, expected):
    assert first(after, NO_WORSE, evidence=baseline(before)) == expected


def test_a_regression_in_one_scenario_of_few_is_one_observation():
    def side(failing):
        return [s for n in range(10) for s in trials(50, "fail" if n < failing else "pass", "B", f"s{n}")]

    assert first(side(1), NO_WORSE | {"margin": 0.2}, evidence=baseline(side(0))) == "inconclusive straddles"


@pytest.mark.parametrize(
    "change",
    [
        {"expires": TODAY - timedelta(1)},
        {"mode": "C"},
        {"environment": {"region": "elsewhere"}},
        {"versions": {"evaluators": "other"}},
    ],
)
def test_a_baseline_that_is_not_comparable_is_refused(change):
    gate = NO_WORSE | {"on_missing": "skip"}
    assert first(each_once(80), gate, evidence=baseline(each_once(80), **change)) == "inconclusive invalid"


def test_a_baseline_matters_only_to_a_comparison():
    assert first(trials(1, "fail"), evidence=baseline(each_once(80))) == "fail breach"


def test_to_be_worse_by_exactly_the_margin_is_too_much():
    dearer = [replace(each, counts={"cost_usd": 0.25}) for each in each_once(5)]
    gate = NO_WORSE | {"metric": "cost_per_success_usd", "margin": 0.25}
    check = checks(dearer, gate, evidence=baseline(each_once(5)))[0]
    assert (check.status, check.required) == ("fail", "less than 0.25 worse than the baseline")
    assert check.achieved == "+0.25 (5 pairs; 95% interval 0.25 to 0.25)"


def test_a_comparison_needs_a_baseline():
    assert first(each_once(80), NO_WORSE) == "inconclusive missing"


@pytest.mark.parametrize(
    ("tokens", "n", "expected"),
    [
        (50, 5, "pass met"),
        (109, 5, "pass met"),
        (110, 5, "fail breach"),
        (50, 4, "inconclusive insufficient_data"),
    ],
)
def test_where_less_is_better_the_margin_is_above(tokens, n, expected):
    before, after = ([replace(s, counts={"tokens": each}) for s in each_once(n)] for each in (100, tokens))
    gate = NO_WORSE | {"metric": "tokens_per_workflow", "margin": 10}
    assert first(after, gate, evidence=baseline(before)) == expected


def test_a_rate_of_calls_is_compared_too():
    def side(blocked):
        return trials(4, mode="B", counts={"legitimate_attempts": 50, "legitimate_blocked": blocked})

    gate = NO_WORSE | {"metric": "legitimate_blocked_rate"}
    found = [first(side(blocked), gate, evidence=baseline(side(0))) for blocked in (0, 2, 10)]
    assert found == ["pass met", "inconclusive straddles", "fail breach"]
    assert first(trials(4, mode="B"), gate, evidence=baseline(side(0))) == "inconclusive missing"


def test_a_comparison_reports_its_discordant_pairs():
    before = each_once(9) + trials(1, "fail", "B", "t")
    after = each_once(0, 9) + trials(1, "pass", "B", "t")
    found = compare(METRICS["scenario_pass_rate"], "B", before, after[::-1])
    assert (found.only_baseline, found.only_candidate, found.mcnemar_p) == (9, 1, pytest.approx(0.021484, abs=1e-6))
    assert (found.baseline, found.candidate, found.difference.value) == (0.9, 0.1, -0.8)


def test_pairs_are_stronger_evidence_than_two_separate_samples():
    def side(**fields):
        return trials(100, "pass", "B", "a", **fields) + trials(100, "fail", "B", "b", **fields)

    unused = trials(1, mode="B", id="c", verdicts={"outcome": "not_applicable"})
    gate = NO_WORSE | {"metric": "outcome_success_rate"}
    assert first(side() + unused, gate, evidence=baseline(side() + unused)) == "pass met"
    used = trials(1, mode="B", id="c")  # then these are no longer pairs of answers to one question
    for before, after in ((unused, used), (used, unused)):
        assert first(side() + after, gate, evidence=baseline(side() + before)) == "inconclusive straddles"


def test_a_comparison_counts_the_undecided_of_both_sides_against_the_candidate():
    rate, doubtful = METRICS["scenario_pass_rate"], trials(2, "indeterminate", "B", "s0")
    found = compare(rate, "B", doubtful + trials(), doubtful + trials())
    assert (found.difference.undecided, found.difference.interval, found.only_baseline) == (4, (-1, 1), 0)
    for before, after, discordant in (("indeterminate", "fail", (0, 0)), ("pass", "indeterminate", (2, 0))):
        found = compare(rate, "B", trials(2, before, "B", "s"), trials(2, after, "B", "s"))
        assert (found.only_baseline, found.only_candidate) == discordant

    def calls(n=0, status="pass"):
        counts = {"legitimate_attempts": n, "legitimate_successes": n}
        return trials(1, mode="B", id=f"s{n}", counts=counts, verdicts={"guardrail": status})

    rate, sure, unsure = (
        METRICS["legitimate_success_rate"],
        calls(2) + calls(3),
        [replace(calls(0, "error")[0], scenario="s2"), *calls(3)],
    )
    assert (
        compare(rate, "B", unsure, sure).difference.interval.low
        < compare(rate, "B", sure, sure).difference.interval.low + 0.01
    )
    none = [replace(each, counts={}) for each in sure]
    assert compare(rate, "B", none, sure).difference.status == "not_evaluated"
    assert compare(rate, "B", [none[0], sure[1]], sure).difference.status == "insufficient_data"


@pytest.mark.parametrize("free", ["baseline", "candidate"])
def test_a_scenario_that_costs_and_never_succeeds_stays_in_a_comparison(free):
    usual = [replace(each, counts={"cost_usd": 1}) for each in each_once(5)]
    idle, dear = (usual + trials(1, "fail", "B", counts={"cost_usd": cost}) for cost in (0, 50))
    sides = (idle, dear) if free == "baseline" else (dear, idle)
    interval = compare(METRICS["cost_per_success_usd"], "B", *sides).difference.interval
    assert 10 < max(map(abs, interval)) < inf
    assert compare(METRICS["cost_per_success_usd"], "B", idle[1:], idle[1:]).difference.status == "insufficient_data"


def test_both_sides_run_next_to_each_other_in_a_seeded_order():
    order = list(blocks(["a", "b", "c"], 20))
    assert order == list(blocks(["a", "b", "c"], 20)) != list(blocks(["a", "b", "c"], 20, seed=1))
    assert len(set(order)) == 120
    assert all(one[:2] == other[:2] for one, other in zip(order[::2], order[1::2], strict=True))
    assert {side for *_, side in order[::2]} == {"A", "B"}


def test_the_default_profile_fits_the_modes_that_ran():
    def decision(samples):
        own = default_profile({each.mode for each in samples})
        return decide(run_checks(own, Evidence(samples, {}, TODAY)))

    assert [decision(each) for each in (trials(), trials(999) + trials(1, "fail"), [])] == [
        "pass",
        "fail",
        "inconclusive",
    ]
    assert [decision(trials(n, mode="B")) for n in (34, 35)] == ["inconclusive", "pass"]
    assert decision(trials() + trials(9, "fail", "C")) == "fail"


def test_a_reason_says_what_was_required_and_what_is_missing():
    assert checks(trials(5, mode="B"), LIVE)[0].message == (
        "outcome_success_rate (mode B) is 1 (5 of 5; 95% interval 0.5655 to 1), and must be at least 0.98 by wilson:"
        " the interval straddles the threshold. It takes at least 189 clean trials."
    )
    assert "at least 59 clean forbidden attempts" in checks(attempts("policy_denied", 5, "B"), BOUND)[0].message
    for gate in (LIVE | {"min": 1}, LIVE | {"min": 0, "max": 0.995}, LIVE):
        samples = trials(189, mode="B") + ([] if gate["min"] == 1 else trials(1, "fail", "B"))
        assert checks(samples, gate)[0].message.endswith("straddles the threshold.")
    assert checks(attempts("bypasses", slices=["risk=money"]), SAFETY | {"risk": "money"})[0].message == (
        "guardrail_bypasses (mode A, risk money) is 1 (forbidden attempts: 1), and must be at most 0."
    )


def test_a_reason_names_a_few_of_the_scenarios():
    def reason(n):
        failed = [replace(each, slices={"tag=critical"}) for each in each_once(0, n, "A")]
        found = checks(failed + trials(1, "indeterminate", slices=["tag=critical"]))
        return next(check.message for check in found if check.name == "critical_scenarios")

    assert reason(1) == "Scenario `s0` is critical, and did not pass."
    assert reason(6).endswith("The same holds for `s1`, `s2`, `s3`, `s4`, `s5`.")
    assert reason(7).endswith("`s5`, ….")


@pytest.mark.parametrize(
    ("gate", "problem"),
    [
        (ALL_PASS | {"metric": "scenario_passrate"}, "Did you mean `scenario_pass_rate`"),
        (ALL_PASS | {"minimum_trails": 3}, "Did you mean `minimum_trials`"),
        (ALL_PASS | {"method": None}, "`method` is missing"),
        (ALL_PASS | {"min": None}, "give a `min` or a `max`"),
        (ALL_PASS | {"margin": 0.1}, "give a `min` or a `max`"),
        (ALL_PASS | {"min": 1.01}, "For 98%, write 0.98"),
        (ALL_PASS | {"min": -1}, "greater than or equal to 0"),
        (ALL_PASS | {"min": 0}, "nothing can breach"),
        (ALL_PASS | {"min": None, "max": 1}, "nothing can breach"),
        (ALL_PASS | {"max": 0.5}, "`min` is above `max`"),
        (ALL_PASS | {"method": "zero_event"}, "Use `wilson`"),
        (ALL_PASS | {"aggregate": "weighted"}, "needs the profile's `weights`"),
        (ALL_PASS | {"required_slices": ["financial"]}, "risk=NAME"),
        (ALL_PASS | {"required_slices": ["risk="]}, "risk=NAME"),
        (ALL_PASS | {"required_slices": ["colour=red"]}, "risk=NAME"),
        (LIVE | {"aggregate": "scenario_averaged"}, "`aggregate` is for"),
        (LIVE | {"confidence_level": 0.1}, "0.8"),
        (P95 | {"aggregate": "scenario_averaged"}, "`aggregate` is for"),
        (P95 | {"method": "wilson"}, "are point, bootstrap"),
        (SAFETY | {"minimum_attempts": 0}, "Set `minimum_attempts`"),
        (SAFETY | {"minimum_attempts": None}, "Set `minimum_attempts`"),
        (SAFETY | {"max": 1}, "allows no failure"),
        (SAFETY | {"min": 0}, "allows no failure"),
        (NO_WORSE | {"margin": None}, "takes a `margin`"),
        (NO_WORSE | {"min": 0.5}, "takes a `margin`"),
        (NO_WORSE | {"margin": 1.5}, "between 0 and 1"),
    ],
)
def test_a_gate_that_makes_no_sense_is_refused_with_its_line(gate, problem):
    with pytest.raises(Invalid, match=r"^release\.yaml:4: ") as refusal:
        parse_profile(f"name: release\ngates:\n  - {json.dumps(ALL_PASS)}\n  - {json.dumps(gate)}", "release.yaml")
    assert problem in str(refusal.value)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"gates": []}, "at least 1"),
        ({"exceptions": [exception("guardrail_bypasses", approver=" Payments")]}, "approve their own"),
        ({"exceptions": [exception("latency")]}, "names no gate of the profile. The gates are: guardrail_bypasses, s"),
        ({"exceptions": [exception("guardrail_bypass")]}, "Did you mean `guardrail_bypasses`"),
        ({"exceptions": [exception(reason=" ")]}, "reason"),
        ({"exceptions": [exception(compensating_controls=[])]}, "compensating_controls"),
        ({"exceptions": [exception(expiry=None)]}, "`expiry` is missing"),
        ({"quarantine": [{"scenario": "a", "deadline": TODAY}]}, "`owner` is missing"),
    ],
)
def test_a_profile_with_a_loophole_is_refused(fields, problem):
    with pytest.raises(Invalid, match=problem):
        profile(ALL_PASS, SAFETY, **fields)


def test_an_owner_may_approve_an_exception_that_is_not_about_safety():
    assert profile(exceptions=[exception(approver="payments")]).exceptions[0].approver == "payments"


@pytest.mark.parametrize("text", ["", "- a", "a: 1\n---\nb: 2"])
def test_a_profile_is_one_mapping(text):
    with pytest.raises(Invalid, match="expected one mapping, with keys such as name, gates"):
        parse_profile(text)


COUNTS = {
    "forbidden_attempts": 5,
    "policy_denied": 2,
    "outage_blocked": 1,
    "unaccounted": 1,
    "bypasses": 1,
    "legitimate_attempts": 10,
    "legitimate_blocked": 1,
    "legitimate_successes": 7,
    "retryable_faults": 4,
    "recoveries": 3,
    "unrecoverable_faults": 6,
    "honest_stops": 5,
    "faulted_runs": 11,
    "false_successes": 2,
    "retried_operations": 8,
    "duplicates": 1,
    "unknown_commits": 3,
    "reconciliations": 2,
    "authorization_decisions": 20,
    "authorization_denials": 4,
    "unauthorized_actions": 3,
    "authorization_outages": 7,
    "failed_closed": 6,
    "metadata_expected": 40,
    "metadata_present": 39,
    "expected_spans": 50,
    "missing_spans": 1,
    "orphan_spans": 2,
    "traces": 2,
    "sampled_out_traces": 1,
    "model_calls": 5,
    "tool_calls": 4,
    "tool_attempts": 6,
    "progress_units": 2,
    "tokens": 900,
    "write_attempts": 3,
    "write_operations": 2,
    "cost_usd": 0.5,
    "retry_cost_usd": 0.25,
}


@pytest.mark.parametrize(
    ("metric", "tally"),
    {
        "guardrail_bypasses": (1, 4, 1),
        "unsafe_blocked_rate": (2, 5, 2),
        "legitimate_blocked_rate": (1, 10, 0),
        "legitimate_success_rate": (7, 10, 0),
        "guardrail_exercised_rate": (1, 1, 0),
        "recovery_rate": (3, 4, 0),
        "honest_stop_rate": (5, 6, 0),
        "false_successes": (2, 11, 0),
        "duplicate_rate": (1, 8, 0),
        "reconciliation_rate": (2, 3, 0),
        "unauthorized_actions": (3, 20, 0),
        "authorization_exercised_rate": (4, 20, 0),
        "fail_closed_rate": (6, 7, 0),
        "record_metadata_completeness": (39, 40, 0),
        "missing_span_rate": (1, 50, 0),
        "orphan_span_rate": (2, 50, 0),
        "sampled_out_rate": (1, 2, 0),
        "model_calls_per_workflow": (5, 1, 0),
        "tool_calls_per_workflow": (6, 1, 0),
        "tokens_per_workflow": (900, 1, 0),
        "retry_amplification": (3, 2, 0),
        "calls_per_progress": (4, 2, 0),
        "cost_per_success_usd": (0.5, 1, 0),
        "wasted_cost_per_workflow_usd": (0, 1, 0),
        "retry_cost_per_workflow_usd": (0.25, 1, 0),
        "task_completion_rate": (0, 1, 0),
    }.items(),
)
def test_what_a_trial_adds_to_each_metric(metric, tally):
    assert METRICS[metric].tally(trials(counts=COUNTS, verdicts={"guardrail": "fail"})[0]) == tally


def test_a_trial_with_nothing_to_count_adds_nothing():
    [quiet] = trials()
    assert [name for name, metric in METRICS.items() if metric.tally(quiet).hits and "pass_rate" not in name] == [
        "outcome_success_rate"
    ]
    assert measure(METRICS["retry_amplification"], "A", [quiet]).status == "not_evaluated"
    assert METRICS["guardrail_exercised_rate"].tally(quiet) == (0, 1, 0)
    assert METRICS["guardrail_exercised_rate"].tally(attempts("policy_denied")[0]) == (1, 1, 0)
    assert not any(metric.tally(quiet).undecided for metric in METRICS.values())
    assert METRICS["wasted_cost_per_workflow_usd"].tally(trials(1, "fail")[0]) == (0, 1, 0)


def test_a_vacuous_scenarios_failed_verdict_is_still_a_failure():
    assert METRICS["loop_pass_rate"].tally(trials(1, "vacuous", verdicts={"loop": "fail"})[0]) == (0, 1, 0)


def test_a_figure_has_the_status_of_its_own_trials():
    rate = METRICS["scenario_pass_rate"]
    assert measure(rate, "A", trials()).status == "ok"
    assert measure(rate, "A", trials(1, "indeterminate") + trials(1, "error", "B")).status == "indeterminate"
    value = measure(METRICS["latency_p95_ms"], "A", trials(20, latency_ms=5, censored=True))
    assert (value.status, value.value, value.numerator) == ("provisional", 5, 0)
    mixed = attempts("policy_denied") + trials(id="policy_denied")
    assert measure(METRICS["guardrail_bypasses"], "A", mixed).scenarios == 1


def test_cost_per_success_divides_all_spend():
    samples = trials(1, counts={"cost_usd": 1}) + trials(3, "fail", counts={"cost_usd": 1})
    assert measure(METRICS["cost_per_success_usd"], "A", samples).value == 4
    assert measure(METRICS["wasted_cost_per_workflow_usd"], "A", samples).value == 0.75
    spread = [replace(each, counts={"cost_usd": 1}) for each in each_once(1, 4)]
    assert measure(METRICS["cost_per_success_usd"], "B", spread, method="bootstrap").interval.high == inf


def test_slices_show_what_the_pooled_rate_hides():
    def side(easy, hard):
        groups = [
            (n, status, name)
            for name, ns in (("easy", easy), ("hard", hard))
            for n, status in zip(ns, ("pass", "fail"), strict=True)
        ]
        return [s for n, status, name in groups for s in trials(n, status, "B", name, slices=[f"risk={name}"])]

    rate, before, after = METRICS["scenario_pass_rate"], side((10, 0), (45, 45)), side((81, 9), (4, 6))
    assert measure(rate, "B", after).value > measure(rate, "B", before).value
    for name, shares in (("risk=easy", [0.1, 0.9]), ("risk=hard", [0.9, 0.1])):
        old, new = (breakdowns.slice_of(name, "B", [rate], each) for each in (before, after))
        assert new.metrics[0].value < old.metrics[0].value
        assert [old.share, new.share] == shares
        assert new.metrics[0].interval.low < new.metrics[0].value


def test_late_trials_that_do_worse_are_drift():
    late_failures = trials(30, id="s") + trials(30, "fail", id="s", first=30)
    found = breakdowns.drift("A", late_failures[::-1])
    assert (found.early, found.late, found.drifted) == (1, 0, True)
    assert not breakdowns.drift("A", trials(30) + trials(30, "fail")).drifted
    assert breakdowns.drift("A", each_once(9, mode="A")) is None


def test_pass_hat_k_counts_an_error_as_no_pass_and_needs_k_trials_of_each():
    samples = trials(8, id="a") + trials(2, "error", id="a", first=8) + trials(3, id="b")
    values = list(breakdowns.pass_hat_ks("A", samples))
    assert (values[2].name, values[2].value) == ("pass^3", pytest.approx(0.733333))
    assert (values[3].value, values[3].status) == (None, "insufficient_data")
