"""Typed input and output, and what a viewer is told of answers that do not count."""

import json

import pytest

from surerun import Invalid
from surerun_harness.scripted import app, call, definitions

pytestmark = pytest.mark.profile("embedded")

ORDER = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}


async def test_input_is_checked_at_admission_and_output_is_repaired_once(cluster, tenant, client, backends):
    model = backends.model(lambda request: "Seven." if "7" in request.input else request.input, '{"order": 7}')
    await client.apply(definitions(app(model) | {"input_schema": ORDER, "output_schema": ORDER}, model))
    with pytest.raises(Invalid, match=r"order: .*integer"):
        await client.submit("app", {"order": "7"})
    assert not model.requests

    run = await client.run("app", {"order": 7})
    assert run.output == {"order": 7}
    assert [span.kind for span in (await client.trace(run.id)).spans] == ["run", "model", "repair", "model"]
    done = cluster.command("run", "app", '{"order": 8}', "--input-json", SURERUN_KEY=tenant.key)
    assert json.loads(done.stdout) == {"order": 8}


async def test_the_stream_marks_an_attempt_that_is_superseded(tenant, client, backends):
    await tenant.deploy(model := backends.model("One two three."))
    hold = model.hold(midway=True, times=1)
    model.hang_up(midway=True)
    seen = []
    async for event in client.watch((await client.submit("app", "Count")).id):
        if event.type == "token":
            hold.release()
        if event.attempt == 1 or event.type == "model.completed":
            seen.append((event.type, event.attempt, event.content))
    assert seen == [
        ("token", 1, "One"),
        ("model.failed", 1, "One"),
        ("run.waiting", 1, None),
        ("model.completed", 2, "One two three."),
    ]


async def test_bytes_that_are_not_utf_8_are_reported_to_the_model_at_once(tenant, client, backends):
    look = backends.tool("look", b"\xff\xfe", effect="read")
    await tenant.deploy(backends.model(call("look"), lambda request: request.results[0]), look)
    assert "is not text" in (await client.run("app", "Look")).output
    assert len(look.requests) == 1
