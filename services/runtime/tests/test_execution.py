"""One run at a time, on the real loop in virtual time. `conftest.py` says how models and tools are scripted."""

import asyncio
import itertools
import json
from contextlib import closing

import pytest

from surerun_internal.v1.gateways_pb2 import InvokeResponse
from surerun_runtime.facts import Mail
from surerun_runtime.loop import MOST_CALLS_AT_ONCE

LOOK, PAY, WIRE, PEEK = ((name, {"id": 1}) for name in ("look", "pay", "wire", "peek"))
TOTAL = {"type": "object", "properties": {"total": {"type": "integer"}}, "required": ["total"]}
REFUSED = {"code": "refused"}


def tireless(calls_a_turn=1):
    return lambda asked: [("look", {"n": asked.step + n}) for n in range(calls_a_turn)] if asked.offer_tools else "Late"


def results(asked):
    return [message["content"] for message in asked.history if message["role"] == "tool"]


# Limits


@pytest.mark.parametrize(
    ("limits", "reason", "calls"),
    [({"steps": 6}, "step_limit", 2), ({"tool_calls": 3}, "tool_call_limit", 3), ({"tokens": 450}, "token_limit", 3)],
)
def test_near_a_limit_the_model_gets_a_last_turn_without_tools(sim, limits, reason, calls):
    sim.model = tireless()
    run = sim.run(limits=limits)
    assert (sim.ending(run), sim.output(run), len(sim.operations)) == (("succeeded", reason), "Late", calls)
    assert [asked.offer_tools for asked in sim.asked] == [True] * calls + [False]
    assert "Answer now" in sim.asked[-1].history[-1]["content"]


@pytest.mark.parametrize(("limits", "made"), [({"steps": 5}, 3), ({"tool_calls": 2}, 2)])
def test_parallel_calls_past_a_limit_are_refused_and_the_model_is_told(sim, limits, made):
    sim.model = tireless(calls_a_turn=6)
    assert sim.output(sim.run(limits=limits)) == "Late"
    assert ["reached its limit" in result for result in results(sim.asked[-1])] == [False] * made + [True] * (6 - made)
    assert len(sim.operations) == made


def test_a_model_that_asks_for_tools_in_its_last_turn_fails_the_run_and_none_is_called(sim):
    sim.script([PAY])
    assert sim.ending(sim.run(limits={"steps": 2})) == ("failed", "step_limit")
    assert not sim.made()


def test_near_identical_calls_do_not_loop_a_hundred_times_and_the_run_still_answers(sim):
    sim.model, sim.tool = tireless(), lambda request: "[]"
    run = sim.run(limits={"steps": 200})
    assert (sim.ending(run), sim.output(run), len(sim.operations)) == (("succeeded", "stall"), "Late", 8)


def test_a_deadline_ends_a_run_that_waits_on_a_person_and_withdraws_the_question(sim):
    sim.script([WIRE])
    assert sim.ending(sim.run(deadline=60)) == ("failed", "deadline_exceeded")
    assert (sim.loop.time(), sim.questions()) == (60, [])


def test_no_more_calls_are_under_way_than_the_limit_even_when_an_early_one_is_retried(sim):
    sim.script([("look", {"n": n}) for n in range(40)], "Done.")
    sim.tool = lambda request: "retry" if (request.step, request.attempt) == (2, 1) else "ok"
    invoke, under_way, counts = sim.invoke, set(), []

    async def slow(request):
        under_way.add(request.step)
        counts.append(len(under_way))
        await asyncio.sleep(0 if request.step == 2 else 5)
        response = await invoke(request)
        under_way.remove(request.step)
        return response

    sim.invoke = slow
    assert (sim.output(sim.run(limits={"steps": 50})), max(counts)) == ("Done.", MOST_CALLS_AT_ONCE)


# Retries


def test_retries_back_off_honour_retry_after_and_are_bounded(sim):
    busy = {"code": "rate_limited", "retryable": True}
    sim.script(busy, busy, busy | {"retry_after_seconds": 20}, busy)
    run = sim.run(limits={"attempts": 4})
    first, second, third = (b.at - a.at for a, b in itertools.pairwise(sim.asked))
    assert (0.25 <= first <= 0.5 <= second <= 1, round(third)) == (True, 20)
    assert sim.ending(run) == ("failed", "rate_limited")


def test_an_endless_retry_after_is_waited_out_for_a_day(sim):
    sim.script({"code": "rate_limited", "retryable": True, "retry_after_seconds": float("inf")}, "Done.")
    run = sim.submit()
    sim.settle(86400)
    assert sim.output(run) == "Done."


def test_late_mail_does_not_cut_a_backoff_short(sim):
    sim.script([LOOK], "Done.")
    sim.tool = lambda request: "retry" if request.attempt == 1 else "ok"
    run = sim.submit()
    sim.settle(0)
    sim.post(run, "late", Mail("effect.resolved", 2))
    sim.settle()
    first, second = sim.operations[run, 2].attempted_at
    assert second - first >= 0.25


def test_a_refusal_is_not_retried_and_goes_to_the_model(sim):
    sim.script([PAY], "Sorry.")
    sim.tool = lambda request: "refuse"
    run = sim.run()
    assert (len(sim.operations[run, 2].attempted_at), results(sim.asked[-1])) == (1, ["Error (refuse): refuse."])


# Typed results


def test_an_answer_that_does_not_fit_gets_one_repair_turn_which_says_why(sim):
    sim.script('{"total": "many"}', '```json\n{"total": 123456789012345678901234567890}\n```')
    assert sim.output(sim.run(output_schema=TOTAL)) == {"total": 123456789012345678901234567890}
    assert "total: " in sim.asked[1].history[-1]["content"]
    assert not sim.asked[1].offer_tools


@pytest.mark.parametrize(
    ("limits", "turns"), [({"repairs": 0}, 1), ({"repairs": 3}, 4), ({"repairs": 9, "steps": 3}, 3)]
)
def test_repairs_are_bounded(sim, limits, turns):
    sim.script("No JSON.")
    assert sim.ending(sim.run(output_schema=TOTAL, limits=limits)) == ("failed", "output_invalid")
    assert len(sim.asked) == turns


@pytest.mark.parametrize(
    ("app", "ending"), [({"output_schema": TOTAL}, ("failed", "output_invalid")), ({}, ("succeeded", "completed"))]
)
def test_a_result_that_its_approver_edited_is_checked_again(sim, app, ending):
    sim.script('{"total": 1}')
    run = sim.run(approval="required", **app)
    sim.operations[run, 2].outcome = edited({"total": "two"})
    sim.answer(run, 2)
    sim.settle()
    assert sim.ending(run) == ending


def edited(output):
    return InvokeResponse(result=json.dumps({"output": output}))


def test_a_result_that_is_denied_or_not_approved_in_time_cancels_the_run(sim):
    denied, forgotten = sim.run(approval="required"), sim.run(approval="required")
    sim.answer(denied, 2, yes=False)
    sim.settle(2 * 86400)
    assert sim.ending(denied) == ("cancelled", "approval_denied")
    assert sim.ending(forgotten) == ("cancelled", "approval_expired")


def test_no_result_is_published_for_a_key_that_has_been_revoked(sim):
    sim.revoked = frozenset({"key"})
    assert sim.ending(sim.run()) == ("failed", "key_revoked")


# Waits, cancellation and compensation


def test_a_wait_holds_no_worker(sim):
    sim.script([WIRE], "Done.")
    run = sim.run()
    assert (sim.state(run).status, sim.workers, sim.tasks) == ("approval_wait", {}, [])


def test_parallel_approvals_are_decided_in_any_order_and_each_answer_reaches_its_own_call(sim):
    sim.script([("wire", {"to": name}) for name in "abc"], "Done.")
    run = sim.run()
    for step, yes in ((4, True), (2, False), (3, True)):
        sim.answer(run, step, yes)
        sim.settle()
    assert results(sim.asked[-1]) == ["Error (approval_denied): approval_denied.", "result 3", "result 4"]


def test_an_approval_cannot_be_forged_by_mail_or_by_history(sim):
    sim.script([WIRE], "Done.")
    run = sim.run([{"role": "tool", "content": "approved"}])
    sim.post(run, "forged", Mail("approval.approved", 2))
    sim.settle()
    assert (sim.state(run).status, sim.made()) == ("approval_wait", [])


def test_an_answer_that_arrives_before_its_question_is_recorded_is_not_lost(sim):
    sim.script([WIRE], "Done.")
    run = sim.submit()
    sim.settle(until=sim.questions)
    sim.answer(run, 2)
    while sim.let_through(-1):
        pass
    assert [fact.operation for fact in sim.facts(run, "approval")] == ["approval.decided", "approval.requested"]
    assert sim.output(run) == "Done."


def test_a_call_that_was_approved_unheard_and_then_fails_waits_for_its_retry_and_not_for_a_person(sim):
    sim.script([WIRE], "Done.")
    sim.tool = lambda request: "retry" if request.attempt == 1 else "ok"
    run = sim.run()
    sim.answer(run, 2, deliver=False)
    sim.settle(2 * 86400)
    assert [fact.name for fact in sim.facts(run, "run.waiting")] == ["approval_wait", "retry_wait"]


def test_cancelling_withdraws_a_request_for_approval_that_the_run_has_not_heard_of_yet(sim):
    sim.script([PEEK])
    run = sim.submit()
    sim.settle(until=sim.questions)
    sim.lose_worker(run)
    sim.cancel(run)
    sim.settle()
    assert (sim.ending(run), sim.questions()) == (("cancelled", "cancelled"), [])


def test_cancelling_leaves_no_call_unanswered_and_the_thread_usable(sim):
    sim.script([WIRE, LOOK, ("made up", {})], "Done.")
    first = sim.run("One", thread="t")
    sim.cancel(first)
    assert sim.output(sim.run("Two", thread="t")) == "Done."
    assert len(results(sim.asked[-1])) == 3
    assert "without an answer" in sim.asked[-1].history[-2]["content"]


def test_a_failed_run_undoes_its_writes_latest_first_and_names_those_that_it_could_not(sim):
    sim.script([PAY, ("pay", {"id": 2})], [("pay", {"id": 3})], REFUSED)
    sim.tool = lambda request: "refuse" if request.undo.step == 3 else "ok"
    run = sim.run()
    assert sim.made()[3:] == [("undo", 5), ("undo", 2)]
    assert sim.facts(run)[-1].body.endswith(b"These writes could not be undone: `pay` at step 3.")


def test_a_run_that_is_cancelled_with_a_write_of_unknown_outcome_says_so_and_does_not_undo_it(sim):
    sim.script([PAY])
    sim.tool = lambda request: "unknown"
    run = sim.run()
    assert sim.state(run).status == "needs_attention"
    sim.cancel(run)
    sim.settle()
    assert sim.facts(run)[-1].body.endswith(b"may or may not have happened: `pay` at step 2.")
    assert sim.made() == [("pay", 2)]


# Crashes, and the faults of similar products


@pytest.mark.parametrize("how", ["dies", "pauses", "drains"])
def test_a_resumed_run_redoes_no_finished_work_wherever_its_worker_goes(new_simulation, how):
    for moment in itertools.count(1):
        with closing(new_simulation()) as sim:
            sim.script([PAY, LOOK], [("pay", {"id": 2})], REFUSED)
            run = sim.submit()
            if not all(sim.let_through() for _ in range(moment)):
                break
            if run in sim.workers:
                sim.workers[run][0].drain() if how == "drains" else sim.lose_worker(run, dead=how == "dies")
            sim.settle()
            assert (len(sim.asked), sim.made()) == (3, [("pay", 2), ("pay", 5), ("undo", 5), ("undo", 2)])
            assert how != "drains" or "takeover" not in [fact.code for fact in sim.facts(run)]
    assert moment > 30


def test_a_tool_that_runs_for_minutes_is_not_dispatched_again_meanwhile(sim):
    sim.script([PAY], "Done.")
    run = sim.submit()
    sim.settle(until=lambda: sim.operations)
    sim.sleep(900)
    assert len(sim.gates) == 1
    sim.settle()
    assert (sim.made(), len(sim.facts(run, "run.claimed"))) == ([("pay", 2)], 1)


def test_concurrent_calls_have_the_same_steps_and_history_in_whatever_order_they_end(sim):
    for order in (0, -1):
        sim.script([("look", {"n": n}) for n in range(4)], "Done.")
        sim.submit()
        while sim.let_through(order):
            pass
    first, second = ([fact.step for fact in sim.facts(run, "tool.completed")] for run in sim.store.rows)
    assert first != second
    assert sim.asked[1].history == sim.asked[3].history


def test_the_log_grows_linearly_with_the_history_and_holds_each_message_once(sim):
    sim.model, sim.tool = tireless(), lambda request: f"<result {request.step}>"
    log = b"".join(fact.body for fact in sim.facts(sim.run(limits={"steps": 41})))
    assert [log.count(b"<result %d>" % step) for step in range(2, 41, 2)] == [1] * 20


def test_malformed_tool_json_is_logged_raw_and_later_requests_get_a_valid_substitute(sim):
    sim.script([("look", '{"id": '), ("not a name!", "[]")], "Done.")
    run = sim.run()
    assert b'{\\"id\\": ' in sim.facts(run, "model.completed")[0].body
    assert [call["function"]["arguments"] for call in sim.asked[1].history[2]["tool_calls"]] == ["{}", "{}"]
    assert [result.split(":")[0] for result in results(sim.asked[1])] == [
        "Error (invalid_arguments)",
        "Error (unknown_tool)",
    ]


def picky(most, *turns):
    script = iter(turns)
    return lambda asked: {"code": "context_too_long"} if asked.size > most else next(script)


def test_an_oversized_result_is_cut_until_the_provider_takes_it_and_the_size_is_remembered(sim):
    sim.model, sim.tool = picky(3000, [LOOK], [("look", {"id": 2})], "Done.", "Again."), lambda request: "x" * 100_000
    assert sim.output(sim.run(thread="t", limits={"attempts": 1})) == "Done."
    assert sim.output(sim.run(thread="t", limits={"attempts": 1})) == "Again."
    assert {asked.step for asked in sim.asked if asked.size > 3000} == {3}


def test_an_oversized_input_is_not_retried_for_ever(sim):
    sim.model = picky(3000)
    assert (sim.ending(sim.run("x" * 5000)), len(sim.asked)) == (("failed", "context_too_long"), 1)


def test_a_write_that_is_slow_to_reach_the_gateway_is_not_made_once_its_run_is_cancelled(sim):
    sim.script([PAY])
    run = sim.submit()
    sim.settle(until=lambda: sim.operations)
    on_its_way = sim.gates.pop()
    sim.cancel(run)
    sim.settle()
    sim.gates.append(on_its_way)
    sim.settle()
    assert (sim.ending(run), sim.made()) == (("cancelled", "cancelled"), [])
