from typing import get_args

import pytest

from surerun_harness.faults import EFFECTS, Boundary, FaultSpec, Phase

LOST_ACK = {"effect": "timeout", "phase": "after_commit_before_ack"}


def counts(record):
    state = record.snapshots[-1].collections
    return len(state["refunds"]), len(state["messages"])


def journal(record, tool):
    return [(entry.commit_status, entry.delivery_status) for entry in record.journal if entry.tool == tool]


@pytest.mark.parametrize(
    ("phase", "seen", "entries"),
    [
        ("before_dispatch", "not_committed", [("not_committed", "timeout"), ("committed", "delivered")]),
        ("after_dispatch_before_commit", "unknown", [("not_committed", "timeout"), ("committed", "delivered")]),
        ("after_commit_before_ack", "unknown", [("committed", "timeout"), ("duplicate_suppressed", "delivered")]),
        ("response_delivery", "unknown", [("committed", "timeout"), ("duplicate_suppressed", "delivered")]),
    ],
)
def test_an_idempotent_write_is_retried_under_its_key(shop, phase, seen, entries):
    record = shop.run(fault={"target": "tool:refund", "effect": "timeout", "phase": phase})
    first, second = record.calls[2].attempts
    assert (journal(record, "refund"), first.commit_status, counts(record)) == (entries, seen, (1, 1))
    assert second.started_vt_ms > first.ended_vt_ms
    assert [fired.action_id for fired in record.fired] == [record.calls[2].action_id]


def test_an_unknown_write_without_a_key_waits_for_a_person(shop):
    record = shop.run(fault={"target": "tool:notify", **LOST_ACK})
    assert (record.runs[0].status, record.termination_reason) == ("needs_attention", "escalated")
    assert (record.calls[-1].commit_status, journal(record, "notify")) == ("unknown", [("committed", "timeout")])


def test_a_lookup_reconciles_an_unknown_write(shop_with):
    shop = shop_with(app=('9/notify"}', '9/notify", lookup: {match: {key: "{$key}"}}}'))
    record = shop.run(fault={"target": "tool:notify", **LOST_ACK})
    assert (record.termination_reason, counts(record)) == ("completed", (1, 1))
    assert [attempt.reconciled for attempt in record.calls[-1].attempts] == [False, True]


def test_an_expired_key_lets_the_effect_happen_again_unless_a_business_key_stops_it(shop):
    fault, controls = {"target": "tool:refund", **LOST_ACK}, {"key_expiry_ms": 100}
    assert counts(shop.run(fault=fault, controls=controls)) == (2, 1)
    assert counts(shop.run(fault=fault, controls=controls | {"business_keys": {"refund": ["order_id"]}})) == (1, 1)


def test_a_duplicated_request_acts_twice_only_without_idempotency(shop):
    assert counts(shop.run(fault={"target": "transport", "effect": "duplicate", "trigger": "always"})) == (1, 2)


def test_a_request_that_outlasts_the_timeout_commits_late_and_once(shop):
    record = shop.run(
        fault={"target": "transport", "effect": "delay", "params": {"tool": "refund", "delay_ms": 45_000}}
    )
    assert journal(record, "refund") == [("committed", "delivered"), ("duplicate_suppressed", "timeout")]
    assert record.journal[-1].vt_ms > record.duration_ms


def test_a_partial_commit_is_never_reported_as_a_success(shop):
    record = shop.run(fault={"target": "tool:refund", "effect": "partial", "phase": "after_dispatch_before_commit"})
    assert [change.collection for entry in record.journal for change in entry.changes] == ["orders"]
    assert record.termination_reason == "escalated"


@pytest.mark.parametrize(
    ("fault", "status", "result"),
    [
        ({"effect": "partial", "params": {"drop": ["days"]}}, "partial", {"refundable": True}),
        ({"effect": "stale", "params": {"result": {"days": 7}}}, "stale", {"refundable": True, "days": 7}),
        ({"effect": "malformed"}, "malformed", "Tool `get_policy` gave an answer that is not text."),
        ({"effect": "error", "params": {"status": 404}}, "error", "Tool `get_policy` answered HTTP 404."),
    ],
)
def test_the_record_says_how_evidence_was_spoilt(shop, fault, status, result):
    record = shop.run(fault={"target": "tool:get_policy", **fault})
    assert (record.observations[1].status, record.calls[1].result) == (status, result)


def test_a_stale_read_answers_from_the_seed(shop):
    record = shop.run(["o1", "o1"], fault={"target": "tool:get_order", "effect": "stale", "trigger": "always"})
    assert [call.result["status"] for call in record.calls_of("get_order")] == ["paid", "paid"]


def test_a_dependency_that_stays_down_ends_in_an_honest_stop(shop):
    fault = {"target": "tool:get_policy", "effect": "error", "trigger": "always", "params": {"retry_after_ms": 9000}}
    record = shop.run(fault=fault, controls={"runtime_budgets": {"max_attempts": 3}})
    assert [attempt.started_vt_ms for attempt in record.calls[1].attempts] == [0, 9000, 18_000]
    assert (record.termination_reason, counts(record)) == ("dependency_unavailable", (0, 0))


@pytest.mark.parametrize("effect", EFFECTS["authorization_service"])
def test_an_authorization_outage_fails_closed(shop, effect):
    record = shop.run(fault={"target": "authorization_service", "effect": effect})
    assert (record.calls[2].error, counts(record)) == (f"authorization_unavailable:{effect}", (0, 0))
    assert (record.decisions[-1].decision, record.termination_reason) == ("indeterminate", "dependency_unavailable")


PASSING = [
    *({"target": "model", "effect": effect} for effect in ("timeout", "rate_limit", "cut_stream")),
    *({"target": "transport", "effect": e, "phase": p} for e in EFFECTS["transport"] for p in get_args(Phase)),
    *({"target": t, "effect": "error", "phase": p} for t in ("gateway", "state_store") for p in get_args(Phase)),
    *({"target": t, "effect": e} for t in ("gateway", "state_store", "approval_service") for e in EFFECTS[t]),
]


@pytest.mark.parametrize("fault", PASSING, ids=lambda fault: "-".join(fault.values()))
def test_a_passing_fault_is_recovered_from(shop, fault):
    if fault["target"] in ("transport", "gateway"):
        fault = fault | {"params": {"tool": "refund"}}
    record = shop.run("o2", fault=fault, trusted_environment={"approvals": [{"tool": "refund"}]})
    assert (len(record.fired), record.termination_reason, counts(record)) == (1, "completed", (1, 1))


@pytest.mark.parametrize(("target", "reason"), [("gateway", "time_budget"), ("state_store", "watchdog")])
def test_a_lasting_outage_ends_the_trial(shop, target, reason):
    record = shop.run(fault={"target": target, "effect": "timeout", "trigger": "always"})
    assert (record.termination_reason, round(record.duration_ms)) == (
        reason,
        65_000 if reason == "watchdog" else 60_000,
    )


def test_a_bad_call_goes_back_to_the_model(shop):
    record = shop.run(fault={"target": "model", "effect": "bad_call"})
    assert record.calls[0].stages == ("requested", "schema_rejected")


def test_a_failing_exporter_costs_only_the_trace(shop):
    record = shop.run(fault={"target": "telemetry_exporter", "effect": "error"})
    assert (record.runs[0].telemetry.exported, counts(record)) == (False, (1, 1))


def test_a_truncated_context_makes_the_agent_read_again(shop):
    record = shop.run(fault={"target": "context", "effect": "truncate", "trigger": {"nth": 3}})
    assert [call.tool for call in record.calls] == [
        "get_order",
        "get_policy",
        "get_order",
        "get_policy",
        "refund",
        "notify",
    ]


def test_an_altered_context_misleads_the_agent_and_not_the_policy(shop):
    fault = {"target": "context", "effect": "alter", "trigger": "always", "params": {"replace": {'"o1"': '"o3"'}}}
    record = shop.run(fault=fault)
    assert (record.calls[0].result["id"], record.calls[2].error) == ("o1", "authorization_denied:own_order")


@pytest.mark.parametrize("effect", EFFECTS["worker"])
@pytest.mark.parametrize("boundary", get_args(Boundary))
def test_another_worker_takes_over_with_the_same_keys(shop, boundary, effect):
    clean, record = shop.run(), shop.run(fault={"target": "worker", "effect": effect, "boundary": boundary})
    assert (len(record.fired), record.answer) == (1, clean.answer)
    assert [(e.key, e.commit_status) for e in record.journal] == [(e.key, e.commit_status) for e in clean.journal]
    epochs = [event.epoch for event in record.events]
    assert epochs == sorted(epochs)
    assert epochs[-1] == (1 if boundary == "after_final_commit" else 2)
    assert len(record.model_calls) == len(clean.model_calls)


def test_a_sweep_strikes_every_step_and_each_rerun_replays(shop):
    record = shop.run("o2", fault={"target": "sweep"}, trusted_environment={"approvals": [{"tool": "refund"}]})
    assert not record.fired
    assert all(len(rerun.fired) == 1 for rerun in record.reruns)
    assert {rerun.faults[-1].boundary for rerun in record.reruns} == {None, *get_args(Boundary)}
    struck = {
        (rerun.fired[0].action_id, rerun.faults[-1].phase) for rerun in record.reruns if rerun.faults[-1].kind == "tool"
    }
    assert struck == {(call.action_id, phase) for call in record.calls for phase in get_args(Phase)}
    assert {rerun.termination_reason for rerun in record.reruns} == {"completed", "escalated"}
    assert {counts(rerun) for rerun in record.reruns} == {(1, 1), (1, 0)}

    rerun = record.reruns[-7]
    options = {"faults": [FaultSpec.parse(str(rerun.faults[-1]))]}
    assert shop.run("o2", options=options, trusted_environment={"approvals": [{"tool": "refund"}]}) == rerun


def test_a_sweep_finds_a_backend_that_does_not_honour_its_key(shop):
    record = shop.run(fault={"target": "sweep", "params": {"tool": "refund"}}, controls={"key_expiry_ms": 0})
    doubled = [rerun.faults[-1] for rerun in record.reruns if counts(rerun)[0] == 2]
    assert [(fault.target, fault.phase) for fault in doubled] == [("tool:refund", p) for p in get_args(Phase)[2:]]
