"""Approvals, through the API and the command line."""

import json

import pytest

from surerun import AsyncClient, Conflict, Denied, NotFound
from surerun_harness.scripted import app, call, definitions
from surerun_internal.v1.decisions_pb2 import DecideApprovalRequest, DecideApprovalResponse, Decider
from surerun_kernel.rpc.link import Link

embedded = pytest.mark.profile("embedded")


def echo(request):
    return " | ".join(request.results)


async def listed(client, run=None):
    return [approval async for approval in client.approvals(run)]


@embedded
async def test_a_call_waits_for_its_approval_and_then_happens_once(tenant, client, http, backends):
    refund = backends.tool("refund", "R-1", approval="required")
    await tenant.deploy(backends.model(call("refund", amount=5), echo), refund)
    run = await client.run("app", "Help")
    (approval,) = (await (await http.get(f"/v1/approvals?run={run.id}")).json())["approvals"]
    assert (run.status, refund.requests) == ("approval_wait", [])
    assert (approval["tool"], approval["arguments"], approval["status"]) == ("refund", {"amount": 5}, "pending")

    path = f"/v1/approvals/{approval['id']}"
    approved = await http.post(f"{path}/approve", json={})

    assert (await approved.json())["status"] == "approved"
    assert (await client.get(run.id, wait=30)).output == "R-1"
    assert [(await http.post(f"{path}/{verb}", json={})).status for verb in ("approve", "deny")] == [200, 409]
    assert len(refund.effects) == 1


@embedded
async def test_parallel_calls_are_decided_in_any_order_from_the_command_line(cluster, tenant, client, backends):
    refund = backends.tool("refund", lambda request: f"paid {request.arguments['amount']}", approval="required")
    await tenant.deploy(backends.model([call("refund", amount=n) for n in (1, 2, 3)], echo), refund)
    run = await client.run("app", "Help")
    first, second, third = await listed(client)

    await client.deny(third.id, "Too much.")
    edit = cluster.command(
        "approvals", "approve", second.id, "--arguments", '{"amount": 9}', "--json", SURERUN_KEY=tenant.key
    )
    await client.approve(first.id)

    assert json.loads(edit.stdout)["edited_arguments"] == {"amount": 9}
    assert (await tenant.reaches(run.id, "succeeded")).output.split(" | ") == [
        "paid 1",
        '[A person changed the arguments before approving this call. It was made with {"amount":9}.]\npaid 9',
        "Error (approval_denied): A person denied this call: Too much.",
    ]


@embedded
async def test_only_an_approver_of_the_tenant_decides_or_sees_a_held_result(cluster, tenant, stranger, backends):
    model = backends.model("Draft.")
    await tenant.client.apply(definitions(app(model) | {"approval": "required"}, model))
    keys = [await tenant.client.create_key("ana"), await tenant.client.create_key("bo", scopes="approve")]
    async with (
        AsyncClient(cluster.connection.grpc, keys[0].key) as ana,
        AsyncClient(cluster.connection.grpc, keys[1].key) as approver,
    ):
        run = await ana.run("app", "Help")
        (own,) = await listed(ana, run.id)
        assert (own.arguments, (await ana.approval(own.id)).arguments) == (None, None)
        for refused, error in [
            (ana.approve(own.id), Denied),
            (listed(ana), Denied),
            (stranger.client.approve(own.id), NotFound),
            (stranger.client.approval(own.id), NotFound),
            (listed(stranger.client, run.id), NotFound),
        ]:
            with pytest.raises(error):
                await refused
        assert (await approver.approval(own.id)).arguments == {"output": "Draft."}

        await approver.approve(own.id, arguments={"output": "Final."})

        assert (await ana.wait(run.id)).output == "Final."


@embedded
async def test_a_result_that_nobody_approves_in_time_cancels_its_run(tenant, client, backends):
    model = backends.model("Draft.")
    await client.apply(definitions(app(model) | {"approval": "required", "approval_timeout": "200ms"}, model))

    run = await tenant.reaches((await client.submit("app", "Help")).id, "cancelled")

    assert (run.error.code, run.output) == ("approval_expired", None)
    assert [approval.status for approval in await listed(client, run.id)] == ["expired"]


@embedded
async def test_cancelling_a_run_withdraws_its_approval(tenant, client, backends):
    refund = backends.tool("refund", approval="required")
    await tenant.deploy(backends.model(call("refund"), echo), refund)
    run = await client.run("app", "Help")
    (approval,) = await listed(client)

    await client.cancel(run.id)

    assert await listed(client) == []
    with pytest.raises(Conflict, match="withdrawn"):
        await client.approve(approval.id)


@embedded
async def test_the_command_line_names_the_command_that_unblocks_a_run(cluster, tenant, client, backends):
    refund = backends.tool("refund", approval="required")
    await tenant.deploy(backends.model(call("refund", note="\x1b[2J"), echo), refund)

    shown = cluster.command("run", "app", "Help", SURERUN_KEY=tenant.key)

    (approval,) = await listed(client)
    assert (shown.returncode, "\x1b" in shown.stderr) == (0, False)
    assert f"`surerun approvals approve {approval.id}`" in shown.stderr


@embedded
async def test_a_denial_stands_though_the_tool_has_since_stopped_asking(tenant, client, backends):
    refund = backends.tool("refund")
    hold = (model := backends.model(call("refund"), echo)).hold(turn=1)
    await tenant.deploy(model, refund)
    run = await client.submit("app", "Help")
    await hold.reached()
    await client.apply(definitions(refund.definition | {"approval": "required"}))
    hold.release()
    await tenant.reaches(run.id, "approval_wait")
    await client.apply(definitions(refund))

    await client.deny((await listed(client))[0].id)

    assert "approval_denied" in (await client.wait(run.id)).output
    assert refund.requests == []


async def test_a_decision_reaches_its_run_through_the_topic_alone(cluster, tenant, client, backends):
    """As when control dies straight after the gateway has committed the decision."""
    refund = backends.tool("refund", "R-1", approval="required")
    await tenant.deploy(backends.model(call("refund"), echo), refund)
    run = await client.run("app", "Help")
    (approval,) = await listed(client)
    gateway = Link("tool gateway", cluster.address("tool-gateway"), cluster.connection.service_token)

    decision = DecideApprovalRequest(decider=Decider(tenant=tenant.name, subject="bo"), id=approval.id, approve=True)
    await gateway.ask(decision, DecideApprovalResponse)
    await gateway.close()

    assert (await tenant.reaches(run.id, "succeeded")).output == "R-1"
