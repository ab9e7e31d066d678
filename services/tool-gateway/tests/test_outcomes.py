"""Writes whose outcome is unknown, and writes that are undone."""

import asyncio

import pytest

from surerun_internal.v1.gateways_pb2 import (
    COMMIT_STATUS_COMMITTED,
    COMMIT_STATUS_NOT_COMMITTED,
    COMMIT_STATUS_UNKNOWN,
    Undo,
)
from surerun_kernel.errors import Conflict, Invalid, NotFound, Unavailable
from surerun_tool_gateway.backends import failed
from surerun_tool_gateway.memory import MemoryJournal

TIMEOUT = failed(COMMIT_STATUS_UNKNOWN, "tool_timeout", "No answer.", retryable=True)
WITH_LOOKUP = """
kind: Tool
name: refund
http: {url: "http://tool.test", lookup: {path: /refunds, match: {reference: "{$key}"}}}
bind: {headers: {X-User: caller.subject}}
"""
FIVE = {"amount": 5}


async def time_out(world, source):
    world.apply(source)
    world.answers["refund"] = TIMEOUT
    response = await world.invoke("refund", FIVE)
    world.answers["refund"] = "R-2"
    return response


async def test_an_unknown_write_is_not_sent_again_whatever_the_runtime_asks(world):
    first = await time_out(world, "{kind: Tool, name: refund}")
    second = await world.invoke("refund", FIVE, attempt=2)

    assert (first.commit_status, first.failure.retryable, second) == (COMMIT_STATUS_UNKNOWN, False, first)
    assert len(world.sent["refund"]) == 1


@pytest.mark.parametrize(("then", "now", "sends"), [("true", "true", 2), ("true", "false", 1), ("false", "true", 1)])
async def test_a_key_is_trusted_only_if_the_release_and_the_present_both_say_so(world, then, now, sends):
    await time_out(world, f"{{kind: Tool, name: refund, idempotent: {then}}}")
    world.apply(f"{{kind: Tool, name: refund, idempotent: {now}}}")
    await world.invoke("refund", FIVE, attempt=2)
    assert [dispatch.operation_key for dispatch in world.sent["refund"]] == ["run_1-2"] * sends


async def test_a_key_is_never_sent_with_other_arguments(world):
    await time_out(world, "{kind: Tool, name: refund, idempotent: true}")
    response = await world.invoke("refund", {"amount": 6}, attempt=2)
    assert (response.commit_status, response.failure.retryable) == (COMMIT_STATUS_UNKNOWN, False)
    assert world.arguments("refund") == [FIVE]


async def test_each_later_attempt_looks_for_a_write_that_commits_late(world):
    responses = [await time_out(world, WITH_LOOKUP), await world.invoke("refund", FIVE, attempt=2)]
    world.proof = "R-1"
    found = await world.invoke("refund", FIVE, attempt=3)

    assert [(r.commit_status, r.failure.retryable) for r in responses] == [(COMMIT_STATUS_UNKNOWN, True)] * 2
    assert (found.result, found.commit_status, len(world.sent["refund"])) == ("R-1", COMMIT_STATUS_COMMITTED, 1)
    asked = [(d.arguments, d.headers, d.operation_key) for d in world.looked_up]
    assert asked == [(FIVE, {"X-User": "ana"}, "run_1-2")] * 2


async def test_a_lookup_comes_before_a_retry_and_before_a_denial(world):
    await time_out(world, WITH_LOOKUP + "idempotent: true")
    world.apply(WITH_LOOKUP + "idempotent: true\nscope: refunds")
    denied = await world.invoke("refund", FIVE, attempt=2)
    world.proof = "R-1"

    assert (denied.commit_status, denied.failure.retryable) == (COMMIT_STATUS_UNKNOWN, True)
    assert (await world.invoke("refund", FIVE, attempt=3)).result == "R-1"
    assert len(world.sent["refund"]) == 1


@pytest.mark.parametrize(
    ("resolution", "given", "told", "sends"),
    [
        ("committed", {"result": {"id": "R-1"}}, '{"id":"R-1"}', 1),
        ("not_committed", {"reason": "The bank has nothing."}, "did not happen. The bank has nothing.", 1),
        ("retry", {}, "R-2", 2),
        ("look_up", {}, "R-1", 1),
    ],
)
async def test_a_person_resolves_an_unknown_write_once(world, resolution, given, told, sends):
    await time_out(world, WITH_LOOKUP)
    (effect,) = await world.unknown()
    world.proof = "R-1"

    wake = (await world.resolve(resolution, effect["id"], **given)).wake

    event = world.memory.events[-1]
    assert (wake.id, wake.kind, wake.step) == (f"{event.entity}@{event.revision}", event.operation, 2)
    response = await world.invoke("refund", FIVE, attempt=2)
    assert (response.result or response.failure.message).endswith(told)
    assert (effect["arguments"], len(world.sent["refund"]), await world.unknown()) == (FIVE, sends, [])
    with pytest.raises(Conflict):
        await world.resolve("retry")


async def test_a_lookup_that_finds_nothing_resolves_nothing(world):
    await time_out(world, WITH_LOOKUP)
    decided = await world.resolve("look_up")
    assert (decided.effect.commit_status, decided.HasField("wake")) == ("unknown", False)


@pytest.mark.parametrize(
    ("resolution", "given", "error"),
    [
        ("look_up", {}, Invalid),
        ("unspecified", {}, Invalid),
        ("retry", {"result": "R-1"}, Invalid),
        ("retry", {"id": "run_1-3"}, NotFound),
    ],
)
async def test_a_resolution_that_makes_no_sense_changes_nothing(world, resolution, given, error):
    await time_out(world, "{kind: Tool, name: refund}")
    with pytest.raises(error):
        await world.resolve(resolution, **given)
    assert len(await world.unknown()) == 1


async def test_a_replica_that_was_thought_lost_still_proves_its_write_and_wakes_the_run(world):
    world.apply("{kind: Tool, name: refund}")
    sent, answer = asyncio.Event(), asyncio.Future()
    world.answers["refund"] = lambda _: sent.set() or answer
    slow = asyncio.create_task(world.invoke("refund", FIVE))
    await sent.wait()
    second = world.replica("second")
    with pytest.raises(Unavailable):
        await world.invoke("refund", FIVE, on=second)
    with pytest.raises(Conflict, match="in flight"):
        await world.resolve("retry")
    world.memory.lost.add("first")
    assert (await world.invoke("refund", FIVE, on=second)).failure.code == "attempt_lost"

    answer.set_result("R-1")
    await slow

    assert world.memory.events[-1].operation == "effect.resolved"
    assert (await world.invoke("refund", FIVE, attempt=2, on=second)).result == "R-1"
    assert len(world.sent["refund"]) == 1


async def stall_after_the_intent(world, monkeypatch):
    """The first replica has journalled a write and not sent it. Returns what lets it go on, a minute later."""
    world.apply("{kind: Tool, name: refund}")
    journalled, resumed, intend = asyncio.Event(), asyncio.Event(), MemoryJournal.intend

    async def stalling(*arguments):
        entry = await intend(*arguments)
        monkeypatch.undo()
        journalled.set()
        await resumed.wait()
        return entry

    monkeypatch.setattr(MemoryJournal, "intend", stalling)
    stalled = asyncio.create_task(world.invoke("refund", FIVE))
    await journalled.wait()
    world.memory.lost.add("first")
    world.pass_time(60)
    return lambda: resumed.set() or stalled


@pytest.mark.parametrize(("resolution", "sends"), [("retry", 1), ("not_committed", 0)])
async def test_a_replica_that_wakes_does_not_send_what_a_person_has_ruled_out(world, monkeypatch, resolution, sends):
    resume, second = await stall_after_the_intent(world, monkeypatch), world.replica("second")
    await world.invoke("refund", FIVE, on=second)
    await world.resolve(resolution)
    await world.invoke("refund", FIVE, attempt=2, on=second)

    await resume()

    assert len(world.sent["refund"]) == sends


async def test_a_replica_that_wakes_says_that_it_never_sent_a_write_that_was_given_up(world, monkeypatch):
    resume, second = await stall_after_the_intent(world, monkeypatch), world.replica("second")
    await world.invoke("refund", FIVE, on=second)

    await resume()

    assert (world.memory.events[-1].operation, await world.unknown(), world.sent) == ("effect.resolved", [], {})
    assert (await world.invoke("refund", FIVE, attempt=2, on=second)).result == "ok"
    assert len(world.sent["refund"]) == 1


async def test_a_replica_that_wakes_sends_a_write_that_nobody_has_given_up(world, monkeypatch):
    resume = await stall_after_the_intent(world, monkeypatch)
    assert (await resume()).result == "ok"


BOOKING = """
- {kind: Tool, name: book, approval: required, policies: [quiet], bind: {arguments: {user: caller.subject}},
   compensate: {tool: unbook, arguments: {id: result.id, seats: args.seats, user: args.user}}}
- {kind: Tool, name: unbook}
- {kind: Policy, name: quiet, rules: [{name: ids, redact: [id]}]}
"""


async def test_a_write_is_undone_once_from_what_it_really_sent_and_got(world):
    world.apply(BOOKING, unlisted=["unbook"])
    world.answers["book"] = {"id": "B-1"}
    await world.decide(await world.invoke("book", {"seats": 9}), arguments={"seats": 2})
    await world.invoke("book", {"seats": 9})

    undone = [await world.invoke("book", {"seats": 9}, step=5, undo=Undo(step=2)) for _ in range(2)]

    (sent,) = world.sent["unbook"]
    assert (sent.arguments, sent.operation_key) == ({"id": "B-1", "seats": 2, "user": "ana"}, "run_1-5")
    assert [response.commit_status for response in undone] == [COMMIT_STATUS_COMMITTED] * 2
    assert (await world.invoke("book", {"seats": 9}, epoch=2)).commit_status == COMMIT_STATUS_COMMITTED
    assert len(world.sent["book"]) == 1


@pytest.mark.parametrize(
    ("answer", "unbook", "code"),
    [
        (failed(COMMIT_STATUS_NOT_COMMITTED, "tool_rejected", "Full."), "", "nothing_to_undo"),
        ("no id here", "", "invalid_arguments"),
        ({"id": "B-1"}, ", scope: cancel", "authorization_denied:insufficient_scope"),
    ],
)
async def test_a_compensation_is_not_guessed_and_not_above_the_controls(world, answer, unbook, code):
    world.apply(BOOKING.replace("approval: required,", "").replace("name: unbook", f"name: unbook{unbook}"))
    world.answers["book"] = answer
    await world.invoke("book", {"seats": 1})

    assert (await world.invoke("book", step=5, undo=Undo(step=2))).failure.code == code
    assert "unbook" not in world.sent
