"""The agent loop: turns, tool calls and limits."""

from surerun_harness.scripted import call


async def test_a_run_calls_its_tool_and_answers(tenant, client, backends):
    ticket = backends.tool("ticket", "T-1")
    model = backends.model(call("ticket", account="a1"), lambda request: f"Opened {request.results[0]}.")
    await tenant.deploy(model, ticket)

    run = await client.run("app", "Help")

    assert (run.status, run.output, run.next_step) == ("succeeded", "Opened T-1.", 4)
    assert [effect.arguments for effect in ticket.effects] == [{"account": "a1"}]
    assert run.usage.cost_usd == model.bill > 0
