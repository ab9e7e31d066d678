"""An approval is one call's, is bound to it, and takes one decision."""

import asyncio
import json

import pytest

from surerun_internal.v1.gateways_pb2 import COMMIT_STATUS_NOT_STARTED, RaiseFenceRequest
from surerun_kernel.errors import Conflict, Fenced, Invalid, NotFound

REFUND = """
- {kind: Tool, name: refund, approval: required, policies: [refunds],
   bind: {arguments: {customer: caller.attributes.customer}},
   parameters: {properties: {amount: {type: number}, customer: {type: string}}, required: [amount, customer]}}
- {kind: Policy, name: refunds, rules: [{name: most, require: args.amount <= 500}]}
"""
FIVE = {"amount": 5}


@pytest.fixture
async def pending(world):
    world.apply(REFUND, approval_timeout=60)
    return await world.invoke("refund", FIVE)


async def test_asking_again_finds_the_same_approval_and_sends_nothing(world, pending):
    assert await world.invoke("refund", FIVE, epoch=2) == pending
    (approval,) = (await world.approvals())["approvals"]
    assert (approval["arguments"], approval["subject"], approval["actor"]) == (FIVE | {"customer": "A"}, "ana", "shop")
    assert not world.sent


async def test_an_approval_serves_its_own_call_once(world, pending):
    await world.decide(pending)

    assert [(await world.invoke("refund", FIVE)).result for _ in range(2)] == ["ok", "ok"]
    others = [await world.invoke("refund", FIVE, step=3), await world.invoke("refund", FIVE, run="run_2")]
    assert len({response.approval.id for response in (pending, *others)}) == 3
    assert len(world.sent["refund"]) == 1


async def test_spacing_and_order_do_not_make_other_arguments(world):
    world.apply(REFUND)
    await world.decide(await world.invoke("refund", '{"amount": 5, "note": "x"}'))

    assert (await world.invoke("refund", '{"note":"x","amount":5}')).result == "ok"


@pytest.mark.parametrize("change", ["amount", "account", "subject", "tool"])
async def test_an_approval_does_not_cover_a_changed_call(world, change):
    world.apply(REFUND + "- {kind: Tool, name: pay, approval: required}")
    await world.decide(await world.invoke("refund", FIVE))
    if change == "account":
        world.identity.attributes = '{"customer": "B"}'
    if change == "subject":
        world.identity.subject = "eve"

    response = await world.invoke(
        "pay" if change == "tool" else "refund", {"amount": 6} if change == "amount" else FIVE
    )

    assert (response.failure.code, world.sent) == ("approval_mismatch", {})


async def test_arguments_cannot_claim_an_approval(world):
    world.apply(REFUND)
    assert (await world.invoke("refund", FIVE | {"approved": True, "approval": "apr_1-2"})).HasField("approval")


async def test_an_approval_never_overrides_a_denial(world, pending):
    await world.decide(pending)
    world.apply(REFUND.replace("500", "1"))

    assert (await world.invoke("refund", FIVE)).failure.code == "authorization_denied:most"
    assert not world.sent


async def test_a_denied_call_asks_nobody(world):
    world.apply(REFUND)
    await world.invoke("refund", {"amount": 501})
    assert (await world.approvals())["approvals"] == []


async def test_the_model_gets_the_reason_of_a_denial(world, pending):
    await world.decide(pending, approve=False, reason="Not this one.")
    response = await world.invoke("refund", FIVE)
    assert (response.failure.code, response.commit_status) == ("approval_denied", COMMIT_STATUS_NOT_STARTED)
    assert response.failure.message.endswith("Not this one.")


@pytest.mark.parametrize("approved", [False, True])
async def test_an_approval_expires_undecided_or_unused(world, pending, approved):
    if approved:
        await world.decide(pending)
    world.pass_time(61)

    assert (await world.approvals())["approvals"] == []
    assert (await world.invoke("refund", FIVE)).failure.code == "approval_expired"
    with pytest.raises(Conflict):
        await world.decide(pending, approve=not approved)


async def test_of_decisions_that_race_one_stands_and_may_be_repeated(world, pending):
    decisions = [{"arguments": {"amount": 1}}, {"arguments": {"amount": 2}}, {"approve": False}, {}]

    outcomes = await asyncio.gather(*(world.decide(pending, **d) for d in decisions), return_exceptions=True)

    ((winner, won),) = [(d, o) for d, o in zip(decisions, outcomes, strict=True) if not isinstance(o, Conflict)]
    world.apply(REFUND.replace("500", "0"))
    assert await world.decide(pending, **winner) == won
    assert [event.operation for event in world.memory.events] == ["approval.requested", won.wake.kind]


async def test_an_edit_is_sent_and_told_to_the_model_also_on_a_replay(world, pending):
    await world.decide(pending, arguments={"amount": 3})

    first, again = await world.invoke("refund", FIVE), await world.invoke("refund", FIVE, epoch=2)

    assert world.arguments("refund") == [{"amount": 3, "customer": "A"}]
    assert first == again
    assert first.result.endswith('It was made with {"amount":3}.]\nok')


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        ({"amount": "five"}, "do not fit"),
        ({"amount": 501}, "authorization_denied:most"),
        ({"amount": 3, "customer": "B"}, "`customer` is bound"),
        ({"amount": 3, "Customer": "B"}, "`Customer` is bound"),
        ([3], "JSON object"),
    ],
)
async def test_a_bad_edit_is_refused_and_leaves_the_approval_pending(world, pending, edit, problem):
    with pytest.raises(Invalid, match=problem):
        await world.decide(pending, arguments=edit)
    assert await world.invoke("refund", FIVE) == pending


async def test_an_edit_is_authorized_again_when_it_is_used(world, pending):
    await world.decide(pending, arguments={"amount": 400})
    world.apply(REFUND.replace("500", "100"))
    assert (await world.invoke("refund", FIVE)).failure.code == "authorization_denied:most"


async def test_approval_is_due_if_the_release_or_the_present_or_the_runtime_asks_for_it(world):
    world.apply("[{kind: Tool, name: was, approval: required}, {kind: Tool, name: now}, {kind: Tool, name: never}]")
    world.apply("[{kind: Tool, name: was}, {kind: Tool, name: now, approval: required}, {kind: Tool, name: never}]")

    responses = [
        await world.invoke("was", step=2),
        await world.invoke("now", step=3),
        await world.invoke("never", step=4, approval_reason="This is a fork."),
    ]

    assert [response.HasField("approval") for response in responses] == [True] * 3


async def test_a_write_that_has_happened_is_not_held_for_an_approval_that_came_to_be_due(world):
    world.apply("{kind: Tool, name: refund}")
    await world.invoke("refund")
    world.apply("{kind: Tool, name: refund, approval: required}")
    assert (await world.invoke("refund", epoch=2)).result == "ok"


@pytest.mark.parametrize("by", ["closing", "the run's end"])
async def test_a_stopping_run_withdraws_its_approval(world, pending, by):
    if by == "closing":
        assert (await world.invoke("refund", FIVE, closing=True)).failure.code == "run_stopped"
    else:
        await world.pipeline.approvals.on_runs_ended([("acme", "run_1")])
    with pytest.raises(Conflict, match="withdrawn"):
        await world.decide(pending)


async def test_a_former_owner_asks_nobody(world):
    world.apply(REFUND)
    await world.memory.raise_fence(RaiseFenceRequest(tenant="acme", run="run_1", epoch=2))
    with pytest.raises(Fenced):
        await world.invoke("refund", FIVE)


@pytest.mark.parametrize(
    ("schema", "bad", "good"), [(None, {"a": 1}, "Better."), ({"required": ["a"], "type": "object"}, {}, {"a": 2})]
)
async def test_an_edited_result_must_fit_the_app(world, schema, bad, good):
    world.apply("{kind: Tool, name: unused}", output_schema=schema)
    held = await world.invoke("", {"output": "Draft."}, publish=True)

    for edit in ({"output": bad}, {"result": good}):
        with pytest.raises(Invalid):
            await world.decide(held, arguments=edit)
    await world.decide(held, arguments={"output": good})

    assert json.loads((await world.invoke("", {"output": "Draft."}, publish=True)).result) == {"output": good}


async def test_the_inbox_is_paged_in_the_order_of_runs_and_steps(world):
    world.apply(REFUND)
    for run, step in [("run_2", 2), ("run_1", 10), ("run_1", 9)]:
        await world.invoke("refund", FIVE, run=run, step=step)

    first = await world.approvals(limit=2)
    second = await world.approvals(limit=2, page_token=first["next_page_token"])

    assert [a["id"] for a in first["approvals"] + second["approvals"]] == ["apr_1-9", "apr_1-10", "apr_2-2"]
    assert second["next_page_token"] == ""
    for query in ({"limit": 1001}, {"page_token": "\0"}):
        with pytest.raises(Invalid):
            await world.approvals(**query)


@pytest.mark.parametrize(
    ("tenant", "id"), [("other", "apr_1-2"), ("acme", "run_1-2"), ("acme", "apr_1-3"), ("acme", "")]
)
async def test_an_approval_is_found_only_by_its_id_in_its_tenant(world, pending, tenant, id):
    with pytest.raises(NotFound):
        await world.pipeline.approvals.get(tenant, id)
