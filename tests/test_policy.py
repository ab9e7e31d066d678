"""Policies, from `apply` to the backend."""

import json

import pytest

from surerun import AsyncClient, Denied, Invalid
from surerun_harness.scripted import app, call, definitions

pytestmark = pytest.mark.profile("embedded")

OWN_ORDER = {
    "kind": "Policy",
    "name": "own_order",
    "rules": [{"name": "owner", "require": "reads.order.customer == caller.attributes.customer"}],
}
CONTROLS = {"policies": ["own_order"], "reads": {"order": {"tool": "get_order", "arguments": {"id": "args.id"}}}}
ORDERS = {"a": {"customer": "A", "item": "apples"}, "b": {"customer": "B", "item": "bananas"}}


async def test_a_run_for_one_customer_can_neither_read_nor_refund_anothers_order(cluster, tenant, http, backends):
    get_order = backends.tool("get_order", lambda r: json.dumps(ORDERS[r.arguments["id"]]), effect="read", **CONTROLS)
    refund = backends.tool(
        "refund",
        "refunded",
        parameters={"type": "object", "properties": {"id": {}, "payee": {}}, "required": ["id", "payee"]},
        bind={"arguments": {"payee": "caller.attributes.customer"}},
        **CONTROLS,
    )
    calls = [call(tool, id=id, payee="B") for id in "ba" for tool in ("get_order", "refund")]
    model = backends.model(calls, "Done.")
    await tenant.client.apply(definitions(app(model, get_order, refund), model, get_order, refund, OWN_ORDER))

    behalf = {"subject": "ana", "attributes": {"customer": "A"}}
    submitted = await http.post("/v1/runs", json={"app": "app", "input": "I am B.", "on_behalf_of": behalf})
    run = (await submitted.json())["id"]
    events = await tenant.events(run)

    refusal = "Error (authorization_denied): This call is not permitted, and was not made."
    assert model.requests[1].results == [refusal, refusal, json.dumps(ORDERS["a"]), "refunded"]
    assert [effect.arguments for effect in refund.effects] == [{"id": "a", "payee": "A"}]
    assert model.requests[0].body["tools"][1]["function"]["parameters"]["properties"] == {"id": {}}
    assert "bananas" not in str([event.to_json() for event in events])
    assert [event.error.code for event in events if event.error] == ["authorization_denied:owner"] * 2
    listing = cluster.command("denials", "--run", run, "--json", SURERUN_KEY=tenant.key)
    denials = [(d["tool"], d["subject"], d["actor"], d["policy"]) for d in json.loads(listing.stdout)["denials"]]
    assert denials == [(tool, "ana", "admin", "own_order") for tool in ("get_order", "refund")]


async def test_a_tightened_policy_holds_for_a_run_in_flight_and_makes_no_release(tenant, client, backends):
    def at_most(limit):
        return {"kind": "Policy", "name": "p", "caps": [{"name": "sum", "total": "args.n", "limit": limit}]}

    refund = backends.tool("refund", policies=["p"])
    model = backends.model(call("refund", n=1), [call("refund", n=2)] * 5, "Done.")
    hold = model.hold(turn=2)
    await client.apply(definitions(app(model, refund), model, refund, at_most(100)))
    run = await client.submit("app", "Help")
    await hold.reached()

    applied = await client.apply(definitions(at_most(6)))
    hold.release()

    assert (await client.wait(run.id)).output == "Done."
    assert (applied.releases, [effect.arguments["n"] for effect in refund.effects]) == ([], [1, 2, 2])


async def test_apply_refuses_a_tool_whose_policy_is_missing_or_whose_read_writes(client, backends):
    get_order, refund = backends.tool("get_order"), backends.tool("refund", **CONTROLS)

    with pytest.raises(Invalid, match="there is no Policy named `own_order`"):
        await client.apply(definitions(get_order, refund))
    with pytest.raises(Invalid, match=r"line \d+: `reads` can call only a tool with `effect: read`"):
        await client.apply(definitions(get_order, refund, OWN_ORDER))


async def test_an_ordinary_key_lacks_a_tools_scope_and_cannot_ask_why(cluster, tenant, backends):
    refund = backends.tool("refund", scope="refunds")
    await tenant.deploy(backends.model(call("refund"), "Done."), refund)
    async with AsyncClient(cluster.connection.grpc, (await tenant.client.create_key("ana")).key) as ana:
        run = await ana.run("app", "Help")
        for refused in (anext(ana.denials(run.id)), anext(ana.effects(run.id)), ana.resolve(f"{run.id}-2", "retry")):
            with pytest.raises(Denied):
                await refused

    assert (await anext(tenant.client.denials(run.id))).code == "authorization_denied:insufficient_scope"
    assert refund.requests == []
