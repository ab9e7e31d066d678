"""The agent loop: turns, tool calls and limits."""

import asyncio
import json
import re

from surerun_harness.scripted import Call, app, call, definitions


async def test_a_run_calls_its_tool_and_answers(tenant, client, backends):
    ticket = backends.tool("ticket", "T-1")
    model = backends.model(call("ticket", account="a1"), lambda request: f"Opened {request.results[0]}.")
    await tenant.deploy(model, ticket)

    run = await client.run("app", "Help")

    assert (run.status, run.output, run.next_step) == ("succeeded", "Opened T-1.", 4)
    assert [effect.arguments for effect in ticket.effects] == [{"account": "a1"}]
    assert run.usage.cost_usd == model.bill > 0


async def test_invalid_and_unknown_calls_go_back_to_the_model_and_reach_no_backend(tenant, client, backends):
    schema = {"type": "object", "properties": {"account": {"type": "string"}}, "required": ["account"]}
    ticket, unlisted = backends.tool("ticket", parameters=schema), backends.tool("unlisted")
    mistakes = [call("ticket", account=7), Call("ticket", '{"account": '), call("no such tool!"), call("unlisted")]
    model = backends.model(mistakes, call("ticket", account="a1"), "Done.")
    await client.apply(definitions(app(model, ticket), model, ticket, unlisted))

    assert (await client.run("app", "Help")).output == "Done."

    told = model.requests[1]
    codes = [result.partition(":")[0] for result in told.results]
    assert codes == ["Error (invalid_arguments)"] * 2 + ["Error (unknown_tool)"] * 2
    assert "account" in told.results[0]
    for sent_back in told.body["messages"][2]["tool_calls"]:
        assert isinstance(json.loads(sent_back["function"]["arguments"]), dict)
        assert re.fullmatch(r"[\w-]+", sent_back["function"]["name"])
    assert [request.arguments for request in ticket.requests + unlisted.requests] == [{"account": "a1"}]


async def test_parallel_calls_overlap_and_their_results_keep_the_order_of_the_calls(tenant, client, backends):
    echo = backends.tool("echo", lambda request: str(request.arguments["n"]))
    model = backends.model([call("echo", n=n) for n in range(3)], lambda request: " ".join(request.results))
    await tenant.deploy(model, echo)
    holds = [echo.hold(arguments={"n": n}) for n in range(3)]

    run = await client.submit("app", "Help")
    await asyncio.gather(*(hold.reached() for hold in holds))
    holds[2].release()
    async for event in client.watch(run.id):
        if event.type == "tool.completed" and event.step > 2:
            holds[event.step - 3].release()

    assert (await client.get(run.id)).output == "0 1 2"
    assert [event.step for event in await tenant.events(run.id) if event.type == "tool.completed"] == [4, 3, 2]
    assert len({request.key for request in echo.requests}) == 3


async def test_at_the_step_limit_the_model_gets_a_last_turn_without_tools(tenant, client, backends):
    probe = backends.tool("probe", effect="read")
    await tenant.deploy(backends.model(lambda r: call("probe") if "tools" in r.body else "So far."), probe, steps=5)

    run = await client.run("app", "Help")

    assert (run.status, run.output, run.stop_reason, len(probe.requests)) == ("succeeded", "So far.", "step_limit", 2)


async def test_a_model_that_never_stops_calling_tools_fails_at_the_step_limit(tenant, client, backends):
    probe = backends.tool("probe")
    model = backends.model(call("probe"))
    await tenant.deploy(model, probe, steps=5)

    run = await client.run("app", "Help")

    assert (run.status, run.error.code) == ("failed", "step_limit")
    assert "limits.steps" in run.error.message
    assert len(model.requests) + len(probe.requests) == 5


async def test_a_deadline_ends_a_run_whether_it_works_or_waits(tenant, client, backends):
    model = backends.model()
    model.hold(input="working")
    model.fail(429, retry_after=60, input="waiting")
    await tenant.deploy(model, deadline="1s")
    await tenant.deploy(model, name="patient")

    runs = await asyncio.gather(
        client.run("app", "working", deadline="1h", timeout=20),
        client.run("app", "waiting", timeout=20),
        client.run("patient", "working", deadline=1, timeout=20),
    )

    assert [(run.status, run.error.code) for run in runs] == [("failed", "deadline_exceeded")] * 3


async def test_the_trace_accounts_for_every_step_and_every_cent(tenant, client, backends):
    ticket = backends.tool("ticket", "T-1")
    model = backends.model(call("ticket"), "Done.")
    await tenant.deploy(model, ticket)

    root, *steps = (await client.trace((await client.run("app", "Help")).id)).spans

    assert (root.kind, root.status, root.input, root.output) == ("run", "succeeded", "Help", "Done.")
    assert [(span.kind, span.parent_id) for span in steps] == [
        ("model", root.id),
        ("tool", steps[0].id),
        ("model", root.id),
    ]
    assert root.usage.cost_usd == steps[0].usage.cost_usd + steps[2].usage.cost_usd == model.bill
