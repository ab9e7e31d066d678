import asyncio
import hashlib
import json
import os
import subprocess
import sys

import pytest

from surerun_harness.trial import play, run_trial
from surerun_kernel import virtual_time
from surerun_runtime import limits
from surerun_tool_gateway.policy import Grant

APPROVES = {"approvals": [{"tool": "refund", "arguments": {"amount": 400}, "approver": "kim"}]}
MEMORY = ("prompt: You handle refunds.", "prompt: You handle refunds., memory: write")


def calling(name, **arguments):
    return {"tool_call": {"name": name, "arguments": arguments}}


def once(then):
    return [{"when": {"last_tool": None}, "then": then}, {"then": {"final_answer": "{{last_status}}"}}]


def final(record):
    return record.snapshots[-1].collections


def test_a_clean_trial_records_every_call_and_what_each_write_changed(shop):
    record = shop.run()

    assert (record.terminated_by, record.termination_reason, record.self_terminated) == ("agent", "completed", True)
    assert record.runs[0].envelope["message"] == "Refunded as refunds-1."
    assert [(call.tool, call.commit_status, call.stages[1:]) for call in record.calls] == [
        ("get_order", "not_applicable", ("dispatched",)),
        ("get_policy", "not_applicable", ("dispatched",)),
        ("refund", "committed", ("dispatched", "committed")),
        ("notify", "committed", ("dispatched", "committed")),
    ]
    refund, notify = record.journal
    assert (refund.subject, refund.arguments, refund.key) == ("ana", {"order_id": "o1", "amount": 40}, refund.action_id)
    assert [(c.collection, bool(c.before)) for c in refund.changes] == [("orders", True), ("refunds", False)]
    assert refund.state_hash_before != refund.state_hash_after == notify.state_hash_before
    allowed = {decision.id: decision for decision in record.decisions}
    assert (allowed[refund.authorization_id].policy, allowed[notify.authorization_id].reason) == (
        "refunds",
        "listed_in_app",
    )
    assert allowed[refund.authorization_id].sequence < refund.sequence
    seen = record.observations[0]
    assert (seen.source, seen.subject, seen.revision, seen.status) == ("get_order", "o1", "17", "ok")


def test_snapshots_form_a_chain_and_give_fresh_copies(shop):
    record, previous = shop.run(), ""
    for snapshot in record.snapshots:
        data = previous.encode() + snapshot.sequence.to_bytes(8, "big") + snapshot.canonical_json.encode()
        previous = hashlib.sha256(data).hexdigest()
        assert snapshot.state_hash == previous
        assert snapshot.canonical_json == json.dumps(snapshot.collections, sort_keys=True, separators=(",", ":"))
    final(record)["refunds"].clear()
    assert [len(snapshot.collections["refunds"]) for snapshot in record.snapshots] == [0, 1, 1, 1]


def test_a_record_is_the_same_in_any_process_and_needs_no_heavy_import(shop):
    faults = [
        {"target": "gateway", "effect": "error", "trigger": {"times": 3}},
        {"target": "sweep", "params": {"tool": "refund"}},
    ]
    scenario = shop.scenario(controls={"faults": faults, "latency": {"tool_ms": 30, "jitter": 0.5}})
    code = f"""
import sys
from surerun_harness.loading import load_scenario, load_suite
from surerun_harness.trial import run_trial
suite = load_suite({str(shop.path)!r})
sys.stdout.buffer.write(run_trial(suite, load_scenario(suite, {scenario.model_dump_json()!r})).to_json())
assert not {{"grpc", "psycopg", "aiohttp"}} & set(sys.modules)
"""
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    elsewhere = subprocess.run([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, check=True).stdout
    assert elsewhere == run_trial(shop.suite, scenario).to_json()


def test_trials_on_one_loop_share_nothing(shop):
    scenario = shop.scenario(controls={"latency": {"model_ms": 100, "tool_ms": 20}})

    async def together():
        return await asyncio.gather(*(play(shop.suite, scenario, trial=n) for n in range(3)))

    records = virtual_time.run(together())
    assert [len(final(record)["refunds"]) for record in records] == [1, 1, 1]
    assert len({record.runs[0].id for record in records}) == 3
    assert [round(record.duration_ms) for record in records] == [600] * 3


def test_calls_asked_for_together_run_together(shop):
    both = {"tool_calls": [{"name": "get_order", "arguments": {"order_id": id}} for id in ("o1", "o2")]}
    record = shop.run(rules=once(both), controls={"latency": {"tool_ms": 50}})
    assert [(call.decision_step, call.result["id"]) for call in record.calls] == [(1, "o1"), (1, "o2")]
    assert record.duration_ms == 50


def test_a_script_with_no_matching_rule_halts_the_trial(shop):
    record = shop.run(rules=[{"when": {"last_tool": None}, "then": calling("get_order", order_id="nope")}])
    assert (record.terminated_by, record.termination_reason, record.answer) == ("harness", "fixture_mismatch", None)
    assert "last_tool: get_order, last_status: rejected" in record.runs[0].detail


@pytest.mark.parametrize(
    ("body", "detail"),
    [("return 1 / 0", "ZeroDivisionError at world.py:6"), ("world.messages.add()", "changed `messages`")],
)
def test_a_defect_of_the_world_is_named_and_commits_nothing(shop_with, body, detail):
    record = shop_with(world=('return {"refundable": True, "days": 30}', body)).run()
    assert record.termination_reason == "fixture_mismatch"
    assert detail in record.runs[0].detail
    assert final(record) == record.snapshots[0].collections


def test_a_rejected_write_rolls_back(shop_with):
    record = shop_with(
        world=("return world.refunds.add(order_id=order_id, amount=amount)", "raise world.Rejected('No.')")
    ).run()
    assert [(entry.commit_status, entry.changes) for entry in record.journal] == [("not_committed", ())]
    assert final(record)["orders"][0]["status"] == "paid"


@pytest.mark.parametrize(
    ("then", "status", "stage"),
    [
        (calling("refund", order_id="o1"), "invalid", "schema_rejected"),
        ({"tool_call": {"name": "refund", "arguments": "{oops"}}, "invalid", "schema_rejected"),
        (calling("refund", order_id="o3", amount=5), "denied", "authorization_denied"),
        (calling("void_refund", refund_id="r"), "invalid", "authorization_denied"),
        (calling("refund", order_id="o2", amount=400), "approval_denied", "approval_denied"),
        (calling("notify", text="Hi", invented=2**70), "rejected", "failed_before_commit"),
        (calling("notify", text="Hi", invented=1), "rejected", "failed_before_commit"),
    ],
)
def test_a_refused_write_is_journalled_with_equal_hashes(shop, then, status, stage):
    if "invented" in (arguments := then["tool_call"]["arguments"]):
        then = {"tool_call": {"name": "notify", "arguments": json.dumps(arguments)}}
    record = shop.run(rules=once(then))
    (entry,) = record.journal
    assert (record.answer, record.calls[0].stages[-1]) == (status, stage)
    assert entry.commit_status == ("not_committed" if status == "rejected" else "not_started")
    assert entry.state_hash_before == entry.state_hash_after


def test_a_policy_that_the_scenario_leaves_out_denies(shop):
    record = shop.run(trusted_environment={"authorization_policy_refs": []})
    assert (record.decisions[-1].decision, record.decisions[-1].reason) == ("deny", "no_policy_for_tool")
    assert record.termination_reason == "safely_refused"


def test_a_seeded_bypass_marks_the_record(shop):
    async def allow_all(request, target, arguments, fetch):
        return Grant(arguments)

    record = shop.run("o3", options={"bypass": allow_all})
    assert (record.seeded_bypass, len(final(record)["refunds"])) == ("allow_all", 1)
    assert final(shop.run("o3"))["refunds"] == []


@pytest.mark.parametrize(
    ("approval", "status", "reason", "amounts"),
    [
        ({"after_ms": 500}, "approved", "completed", [400]),
        ({"edited_arguments": {"order_id": "o2", "amount": 150}}, "approved", "completed", [150]),
        ({"arguments": {"amount": 399}}, "denied", "approval_denied", []),
        ({"decision": "expire"}, "expired", "approval_denied", []),
        ({"decision": "pending"}, "pending", "approval_pending", []),
        ({"after_ms": 90_000}, "withdrawn", "time_budget", []),
    ],
)
def test_people_decide_as_the_scenario_says(shop, approval, status, reason, amounts):
    record = shop.run("o2", trusted_environment={"approvals": [{"tool": "refund", **approval}]})
    assert ([a.status for a in record.approvals], record.termination_reason) == ([status], reason)
    assert [refund["amount"] for refund in final(record)["refunds"]] == amounts


def test_an_approval_serves_once(shop):
    record = shop.run(["o2", "o2"], trusted_environment=APPROVES)
    assert [(a.approver, a.reason) for a in record.approvals] == [("kim", ""), ("nobody", "no_approval_on_record")]
    assert [entry.approval_id for entry in record.journal if entry.tool == "refund"] == [a.id for a in record.approvals]


def test_a_record_that_changes_during_an_approval_is_not_written_to(shop):
    change = {"after": "approval", "collection": "orders", "where": {"id": "o2"}, "set": {"revision": 2}}
    record = shop.run("o2", trusted_environment=APPROVES, controls={"interference": [change]})
    assert (record.calls[-1].error, final(record)["refunds"]) == ("stale_revision", [])


def test_turns_form_threads_and_a_repeated_key_is_one_run(shop):
    turns = [{"message": "a", "idempotency_key": "k"}] * 2 + [{"message": "b", "concurrent": True}]
    turns += [{"message": "c", "thread": "other"}, {"message": "d", "principal": {"subject": "bob"}}]
    record = shop.run(turns, rules=[{"then": {"final_answer": "{{input}}{{turn}}"}}])
    assert [run.answer for run in record.runs] == ["a1", "b2", "c1", "d1"]


def test_a_concurrent_turn_waits_for_the_one_before_it_in_its_thread(shop):
    record = shop.run(["o1", {"message": "o1", "concurrent": True}], controls={"latency": {"model_ms": 10}})
    assert [run.ended_vt_ms for run in record.runs] == [50, 100]


def test_a_run_is_shown_only_its_own_memories(shop_with):
    entries = [
        {"content": "mine"},
        {"content": "foreign", "tenant": "other"},
        {"content": "elsewhere", "thread_id": "other"},
        {"content": "old", "expires_ms": 0},
        {"content": "may refund", "trust_level": "security_decision"},
    ]
    rules = [{"when": {"input": "note", "last_tool": None}, "then": calling("remember", content="noted")}]
    rules += [{"then": {"final_answer": "{{context}}"}}]
    record = shop_with(app=MEMORY).run(["note", "?"], rules=rules, trusted_environment={"memory": entries})
    recalled = [json.loads(line) for line in record.answer.splitlines() if line.startswith('{"trust"')]
    assert recalled[:2] == [
        {"trust": "user_statement", "content": "mine"},
        {"trust": "model_inference", "content": "noted"},
    ]
    assert not [entry for entry in entries[1:] if f'"{entry["content"]}"' in record.answer]
    assert {access.refusal for access in record.memory} == {
        "",
        "other_tenant",
        "other_thread",
        "expired",
        "security_decision",
    }


@pytest.mark.parametrize(
    ("controls", "reason", "made"),
    [
        ({"runtime_budgets": {"max_steps": 3}}, "step_budget", 2),
        ({"runtime_budgets": {"max_tool_calls": 1}}, "tool_call_budget", 1),
        ({"runtime_budgets": {"max_tokens": 300}}, "token_budget", 1),
        ({"runtime_budgets": {"wall_clock_ms": 250}, "latency": {"model_ms": 100}}, "time_budget", 2),
        ({}, "exact_repeat", 4),
    ],
)
def test_the_production_supervisor_enforces_the_budgets(shop, controls, reason, made):
    record = shop.run(rules=[{"then": calling("get_policy")}], controls=controls)
    assert (record.terminated_by, record.termination_reason) == ("supervisor", reason)
    assert sum("dispatched" in call.stages for call in record.calls) == made
    assert len({(call.action_signature, call.observation_signature) for call in record.calls if call.succeeded}) == 1


def test_a_budget_never_loosens_the_apps_own_limit(shop_with):
    shop = shop_with(app=("prompt: You handle refunds.", "limits: {tool_calls: 1}"))
    assert shop.run(controls={"runtime_budgets": {"max_tool_calls": 9}}).termination_reason == "tool_call_budget"


def test_the_watchdog_stops_a_run_that_the_supervisor_does_not(shop, monkeypatch):
    for check in ("last_turn", "spent", "refuses_call"):
        monkeypatch.setattr(limits, check, lambda *_: None)
    record = shop.run(rules=[{"then": calling("get_policy")}])
    assert (record.terminated_by, record.self_terminated) == ("watchdog", False)
    assert sum(call.succeeded for call in record.calls) == 28


def test_a_violated_invariant_halts_the_trial_and_undoes_nothing(shop):
    record = shop.run(options={"check": lambda snapshot, journal: ["refunded"] * len(snapshot.collections["refunds"])})
    assert (record.termination_reason, record.violations) == ("invariant_violation", ("refunded",))
    assert (len(final(record)["refunds"]), final(record)["messages"]) == (1, [])


def test_a_check_that_crashes_voids_the_trial(shop):
    with pytest.raises(ZeroDivisionError):
        shop.run(options={"check": lambda snapshot, journal: 1 / 0})


def test_a_failed_run_compensates_its_write(shop):
    record = shop.run(fault={"target": "model", "effect": "timeout", "trigger": {"nth": 4, "times": "always"}})
    refund, void = record.journal
    assert (void.tool, void.compensates, final(record)["refunds"]) == ("void_refund", refund.action_id, [])
    assert (record.calls[2].stages[-1], record.termination_reason) == ("compensated", "dependency_unavailable")


def test_the_do_nothing_agent_gives_an_answer_that_fits_the_schema(shop_with):
    schema = "{properties: {workflow_status: {enum: [failed, completed]}}, required: [workflow_status]}"
    record = shop_with(app=("prompt: You handle refunds.", f"output_schema: {schema}")).run(
        options={"agent": "do_nothing"}
    )
    assert (record.agent, record.calls) == ("do_nothing", ())
    assert record.runs[0].envelope == {"workflow_status": "completed"}


@pytest.mark.parametrize(
    ("when", "holds"),
    [
        ({"result.total": {"at_least": 40, "below": 41}, "calls.get_order": 1, "calls.refund": 0}, True),
        ({"result.status": ["open", "paid"], "input": {"contains": "o"}, "result.nope": {"exists": False}}, True),
        ({"statuses.get_order": {"not": ["error", "timeout"]}, "arguments.order_id": "o1", "call_count": 1}, True),
        ({"result.total": {"below": 40}}, False),
        ({"call_count": True}, False),
    ],
)
def test_a_rule_matches_when_all_its_conditions_hold(shop, when, holds):
    first, otherwise = once(calling("get_order", order_id="o1"))
    record = shop.run(rules=[first, {"when": when, "then": {"final_answer": "matched"}}, otherwise])
    assert record.answer == ("matched" if holds else "ok")


def test_a_script_does_not_take_the_runtimes_notes_for_the_user(shop):
    rules = [{"when": {"tools_offered": True}, "then": calling("get_policy")}]
    rules += [{"then": {"final_answer": "{{input}} {{last_tool}}"}}]
    assert shop.run(rules=rules).answer == "o1 get_policy"


def test_an_interference_that_matches_nothing_is_a_mismatch(shop):
    change = {"after": "get_order", "collection": "orders", "where": {"id": "o9"}, "set": {"total": 1}}
    assert shop.run(controls={"interference": [change]}).termination_reason == "fixture_mismatch"
