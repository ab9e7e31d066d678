"""Inputs and results that are large or odd, and what storing them costs."""

import json

import pytest

from surerun import Invalid, NotFound, TooLarge
from surerun_harness.scripted import call
from surerun_harness.waiting import eventually

ODD = "nul\0 esc\x1b[31m \u2028\u202e\ufeff\uffff 👩‍👩‍👧 e\u0301 \\u0000 '; --\r\n\ndata: x"


async def test_a_megabyte_of_input_goes_through_the_blob_store(tenant, client, backends, sql):
    await tenant.deploy(model := backends.model())
    input = "0123456789abcdef" * 65536

    run = await client.submit("app", input)
    await eventually(lambda: model.requests, "the bus to start the run")

    assert (await client.wait(run.id)).status == "succeeded"
    assert model.requests[0].input == (await tenant.events(run.id))[0].content == input
    for schema in ("control", "runtime"):
        query = f"SELECT body, blob IS NOT NULL FROM {schema}.events WHERE entity = %s AND revision = 1"
        assert sql(query, run.id) == [(None, True)]


async def test_an_oversized_input_is_refused_with_the_limit(tenant, client, http, backends):
    await tenant.deploy(backends.model())
    input = "x" * (5 << 20)

    with pytest.raises(TooLarge, match="the limit is 4 MiB"):
        await client.submit("app", input)
    async with http.post("/v1/runs", json={"app": "app", "input": input}) as response:
        assert response.status == 413
        assert "the limit is 4 MiB" in (await response.json())["error"]["message"]

    assert [run async for run in client.runs()] == []


async def test_an_oversized_or_binary_result_is_explained_to_the_model_once(tenant, client, backends):
    large, binary = backends.tool("large", "é" * 1000, max_result_bytes=257), backends.tool("binary", b"\xff\xfe\0")
    await tenant.deploy(model := backends.model([call("large"), call("binary")], "Done."), large, binary)

    assert (await client.run("app", "Help")).output == "Done."

    cut, not_text = model.requests[1].results
    assert cut.startswith("é" * 128 + "\n[The result was cut")
    assert "not text" in not_text
    assert (len(large.requests), len(binary.requests)) == (1, 1)


async def test_nul_and_odd_unicode_survive_every_hop(tenant, client, http, backends):
    echo = backends.tool("echo", lambda request: request.arguments["text"], description=ODD)
    model = backends.model(lambda request: call("echo", text=request.input), lambda request: request.results[0])
    await tenant.deploy(model, echo, prompt=ODD)

    run = await client.run("app", ODD)

    assert run.output == model.requests[0].body["messages"][0]["content"] == ODD
    assert (await client.trace(run.id)).spans[0].output == ODD
    async with http.get(f"/v1/runs/{run.id}/events") as response:
        last = (await response.text()).strip().splitlines()[-1]
    assert json.loads(last.removeprefix("data: "))["content"] == ODD

    async def listed_and_booked():
        listed = [run.status async for run in client.runs()]
        return listed == ["succeeded"] and (await client.usage()).spent_usd == model.bill

    await eventually(listed_and_booked)


async def test_a_nul_in_a_name_is_bad_input_and_no_server_error(tenant, client, http, backends):
    await tenant.deploy(backends.model())
    for attempt in (
        lambda: client.submit("a\0", "Help"),
        lambda: client.submit("app", "Help", "k\0"),
        lambda: client.get("run_\0"),
        lambda: client.release("\0"),
        lambda: client.revoke_key("\0"),
        lambda: client.create_key("a\0"),
    ):
        with pytest.raises((Invalid, NotFound)):
            await attempt()
    for path in ("/v1/runs?app=%00", "/v1/runs?page_token=%00", "/v1/releases?app=%00"):
        async with http.get(path) as response:
            assert response.status in (200, 400)
    async with http.post("/v1/runs", data=r'{"app": "app", "input": "half \ud800"}') as response:
        assert response.status == 400


async def test_a_long_run_takes_no_more_bytes_a_step_than_a_short_one(tenant, client, backends, sql):
    note = backends.tool("note", "r" * 200)
    model = backends.model(lambda r: "Done." if 2 * r.turn > int(r.input) else call("note", text=f"{r.turn:200}"))
    await tenant.deploy(model, note, steps=1000)
    tables = sql(
        "SELECT table_schema || '.' || table_name FROM information_schema.columns JOIN information_schema.tables"
        " USING (table_schema, table_name) WHERE column_name = 'tenant' AND table_type = 'BASE TABLE'"
    )
    sizes = " UNION ALL ".join(
        f"SELECT pg_column_size(t.*) FROM {t} t WHERE tenant = '{tenant.name}'" for [t] in tables
    )

    def at_rest():
        """The gateways drop their copies once they hear that the run has recorded them."""
        return not sql(
            "SELECT FROM model_gateway.calls WHERE tenant = %s"
            " UNION ALL SELECT FROM tool_gateway.effects WHERE tenant = %s AND outcome IS NOT NULL",
            tenant.name,
            tenant.name,
        )

    async def bytes_a_step(steps):
        before = sum(size for [size] in sql(sizes))
        run = await client.run("app", str(steps))
        assert run.next_step == steps + 2
        await eventually(at_rest, "the gateways to forget the run")
        return (sum(size for [size] in sql(sizes)) - before) / (steps + 1)

    await bytes_a_step(0)  # the tenant's accounts are made by its first run
    assert await bytes_a_step(200) <= await bytes_a_step(14)
