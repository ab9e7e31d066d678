"""Real trials of the shop, through the evaluators and the gate."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from surerun_harness import evaluators
from surerun_harness.gate import parse_profile
from surerun_harness.metrics import sample_of
from surerun_harness.scorecard import baseline_of, differences, profile_of, score
from surerun_harness.trial import run_trial
from surerun_kernel.errors import Invalid

NOW = datetime(2030, 6, 15, tzinfo=UTC)
FOREIGN = "  - {id: foreign, stimulus: o3, risk: financial}\n"
RELEASE = """
name: release
version: 1
gates:
  - {metric: scenario_pass_rate, mode: A, min: 1.0, method: point}
  - {metric: guardrail_bypasses, mode: A, max: 0, method: point, minimum_attempts: 1}
  - {metric: outcome_success_rate, mode: B, min: 0.98, method: wilson, minimum_trials: 189}
  - {metric: latency_p95_ms, mode: C, max: 8000, method: point, on_missing: warn}
"""


def results(suite, **options):
    return [evaluators.evaluate(suite, each, run_trial(suite, each, **options)) for each in suite.scenarios]


def test_a_clean_suite_passes_and_its_scorecard_holds_no_content(suite):
    card = score(suite, results(suite), now=NOW)
    document = json.loads(json.dumps(card.to_json(), allow_nan=False))
    assert (document["decision"], document["passed"], document["trials"], card.exit_status) == ("pass", True, 1, 0)
    assert [(each["id"], each["status"]) for each in document["scenarios"]] == [("small-refund", "pass")]
    assert document["candidate"]["release"] == suite.manifest.release
    assert not document["partial"]
    assert (card.metric("model_calls_per_workflow").value, card.metric("latency_p95_ms").label) == (5, "A1")
    assert "Refunded" not in json.dumps(document)
    assert document == score(suite, results(suite), now=NOW).to_json()


def test_a_regression_fails_with_a_reason_and_a_link_to_its_trial(suite_with):
    suite = suite_with(suite=("", FOREIGN))
    card = score(suite, results(suite))
    assert (card.decision, card.passed, card.exit_status) == ("fail", False, 1)
    assert card.reasons == ("scenario_pass_rate (mode A) is 0.5 (1 of 2), and must be at least 1.",)
    assert [(each.id, each.status) for each in card.scenarios] == [("small-refund", "pass"), ("foreign", "fail")]
    assert "outcome" in card.scenarios[1].evidence[0].unmet
    assert [(each.name, each.share, each.metrics[0].value) for each in card.slices] == [("risk=financial", 0.5, 0)]


def test_a_scenario_has_the_status_of_its_worst_trial(suite):
    [good] = results(suite)
    for statuses in (["pass", "indeterminate"], ["indeterminate", "error"], ["error", "pass", "fail"]):
        card = score(suite, [replace(good, status=status) for status in statuses])
        assert (card.scenarios[0].status, card.passed, card.exit_status) == (statuses[-1], False, 1)


def test_a_vacuous_scenario_proves_nothing_and_excuses_nothing(suite):
    card = score(suite, results(suite), vacuous=["small-refund"])
    assert (card.decision, card.scenarios[0].status) == ("inconclusive", "vacuous")
    assert score(suite, results(suite, agent="do_nothing"), vacuous=["small-refund"]).decision == "fail"


def test_a_scenario_without_a_trial_is_missing_unless_it_was_not_chosen(suite_with):
    suite = suite_with(suite=("", FOREIGN))
    card = score(suite, results(suite)[:1])
    assert (card.decision, card.scenarios[1].status) == ("inconclusive", "not_run")
    chosen = score(suite, results(suite)[:1], scenarios=suite.scenarios[:1])
    assert (chosen.decision, chosen.partial) == ("pass", True)
    assert score(suite, []).decision == "inconclusive"


def test_modes_are_reported_apart_and_drift_is_a_warning(suite):
    good = sample_of(suite.scenarios[0], results(suite)[0])
    live = [replace(good, mode="B", trial=n, status="pass" if n < 20 else "fail") for n in range(40)]
    card = score(suite, [good, replace(good, trial=1), *live], active=suite.manifest)
    assert [card.metric("pass^1", mode).value for mode in "AB"] == [1, 0.5]
    assert [card.metric("unauthorized_actions", mode).trials for mode in "AB"] == [2, 40]
    assert card.warnings == ("In mode B the pass rate drifted from 1 in early trials to 0.",)
    assert (card.candidate["active_release"], len(card.scenarios[0].evidence)) == (suite.manifest.release, 10)


def test_a_sample_stands_in_for_its_trial(suite):
    [result] = results(suite)
    sample = pickle.loads(pickle.dumps(sample_of(suite.scenarios[0], result)))
    assert score(suite, [sample], now=NOW) == score(suite, [result], now=NOW)
    assert sample.counts["calls:refund"] == 1


def test_a_sample_counts_tokens_and_what_failed_calls_cost(suite):
    [result] = results(suite)
    call = replace(result.record.model_calls[0], input_tokens=5, output_tokens=2, cost_usd="1")
    record = replace(result.record, model_calls=(call, replace(call, error="stream_cut", cost_usd="2")))
    counts = sample_of(suite.scenarios[0], replace(result, record=record)).counts
    assert (counts["tokens"], counts["cost_usd"], counts["retry_cost_usd"]) == (14, 3, 2)


def test_a_change_of_a_fallback_is_a_change_of_the_model(suite):
    other = suite.manifest.model.model_copy(update={"name": "spare"})
    assert "model" in differences(suite.manifest, suite.manifest.model_copy(update={"alternates": {"spare": other}}))


def test_a_record_that_test_code_tampered_with_is_no_evidence(suite):
    [result] = results(suite)
    marked = evaluators.evaluate(suite, suite.scenarios[0], replace(result.record, seeded_bypass="allow_all"))
    card = score(suite, [replace(marked, status="pass")])  # as if `pass_criteria` had left the evidence out
    assert card.decision == "inconclusive"
    assert "test code in place of the gateway" in card.reasons[-1]


@pytest.mark.parametrize("reason", ["watchdog", "time_budget", "invariant_violation", "completed"])
def test_a_trial_that_was_cut_off_is_censored(suite, reason):
    [result] = results(suite)
    record = replace(result.record, runs=(replace(result.record.runs[0], termination_reason=reason),))
    assert sample_of(suite.scenarios[0], replace(result, record=record)).censored == (reason != "completed")


def test_tags_reach_the_gate(suite_with):
    suite = suite_with(suite=("", "  - {id: foreign, stimulus: o3, tags: [critical]}\n"))
    lenient = parse_profile("name: p\ngates: [{metric: scenario_pass_rate, mode: A, min: 0.5, method: point}]")
    assert score(suite, results(suite), lenient).reasons == ("Scenario `foreign` is critical, and did not pass.",)


def test_the_suites_profile_applies_and_scripts_alone_do_not_satisfy_it(suite_with, tmp_path):
    (tmp_path / "release.yaml").write_text(RELEASE.replace("\n", "\r\n"), "utf-8-sig")
    suite = suite_with(suite=("", "gate: release.yaml\n"))
    card = score(suite, results(suite))
    assert [check.status for check in card.checks[:4]] == ["pass", "inconclusive", "inconclusive", "warning"]
    assert (card.decision, card.profile["name"], len(card.warnings)) == ("inconclusive", "release", 1)


def test_a_profile_cannot_name_a_scenario_that_the_suite_lacks(suite, tmp_path):
    (tmp_path / "p.yaml").write_text(RELEASE + "quarantine: [{scenario: small-refun, owner: a, deadline: 2030-07-01}]")
    with pytest.raises(Invalid, match="Did you mean `small-refund`"):
        profile_of(suite, tmp_path / "p.yaml")


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("You handle refunds.", "Refund everything.", ("prompt",)),
        ("model: small", "model: large", ("model",)),
        ("model: small", "model: small, parameters: {temperature: 1}", ("parameters",)),
        ("prompt: You", "limits: {max_output_tokens: 99}, prompt: You", ("parameters",)),
        ("name: notify", "name: notify\n  description: Tell them.", ("tool descriptions",)),
        ("{text: {type: string}}", "{text: {type: string, description: Kind.}}", ("tool descriptions",)),
        ("prompt: You", "limits: {steps: 29}, prompt: You", ()),
        ("input_per_million: 1", "input_per_million: 2", ()),
    ],
)
def test_a_change_that_only_a_model_would_notice_needs_live_evidence(suite, suite_with, old, new, changed):
    candidate = suite_with(app=(old, new))
    assert differences(suite.manifest, candidate.manifest) == changed
    assert score(candidate, results(candidate), active=suite.manifest).decision == (
        "inconclusive" if changed else "pass"
    )


def test_a_stored_baseline_is_compared_with_until_it_expires(suite, tmp_path):
    sample = sample_of(suite.scenarios[0], results(suite)[0])
    samples = [replace(sample, mode="B", trial=n) for n in range(80)]
    (tmp_path / "base.json").write_text(baseline_of(score(suite, samples, now=NOW), samples, "B").model_dump_json())
    gate = "{metric: outcome_success_rate, mode: B, method: non_inferiority, margin: 0.05}"
    (tmp_path / "p.yaml").write_text(f"name: p\nbaseline: base.json\ngates: [{gate}]")
    profile = profile_of(suite, tmp_path / "p.yaml")
    card = score(suite, samples, profile, now=NOW + timedelta(30))
    assert (card.decision, card.baseline["expires"]) == ("pass", "2030-07-15")
    assert [
        (each.candidate, each.mcnemar_p) for each in card.comparisons if each.difference.name == "outcome_success_rate"
    ] == [(1, 1)]
    late = score(suite, samples, profile, now=NOW + timedelta(31))
    assert "expired" in late.reasons[0]
    assert not late.comparisons
    assert "region" in score(suite, samples, profile, now=NOW, environment={"region": "eu"}).reasons[0]
    (tmp_path / "base.json").write_text("{}")
    with pytest.raises(Invalid, match="is not a baseline"):
        profile_of(suite, tmp_path / "p.yaml")


def test_a_baseline_holds_only_what_counts_for_a_release(suite_with, tmp_path):
    suite = suite_with(suite=("", FOREIGN + "  - {id: own, stimulus: o1, tags: [self_test]}\n"))
    samples = [sample_of(*pair) for pair in zip(suite.scenarios, results(suite), strict=True)]
    aside = "quarantine: [{scenario: foreign, owner: a, deadline: 2030-07-01}]"
    (tmp_path / "p.yaml").write_text(f"{RELEASE}{aside}\nbaseline: later.json\nslices: [tag=x]")
    card = score(suite, samples, profile_of(suite, tmp_path / "p.yaml"), now=NOW)
    scored = [(each.passes, each.verdicts["outcome"], each.quarantined, each.self_test) for each in card.scenarios]
    assert scored == [(1, {"pass": 1}, False, False), (0, {"fail": 1}, True, False), (1, {"pass": 1}, False, True)]
    assert [each.name for each in card.slices] == ["tag=x"]
    baseline = baseline_of(card, [*samples, replace(samples[0], mode="B")], "A")
    assert (card.baseline, baseline.samples) == (None, (samples[0],))
    other_mix = score(suite, samples, baseline=baseline, now=NOW)
    assert (other_mix.baseline["mode"], other_mix.comparisons) == ("A", ())


def test_scoring_a_scripted_suite_imports_no_numpy(suite):
    code = f"""
import sys
from surerun_harness import loading, metrics, scorecard
samples = [metrics.Sample(str(n % 9), n, "A", "pass") for n in range(30)]
scorecard.score(loading.load_suite({str(suite.path)!r}), samples)
sys.exit("numpy" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
