"""Memories, as keys write them and as the model is shown them."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from surerun import AsyncClient, Conflict, Denied, Invalid, NotFound, TooLarge
from surerun_harness.scripted import app, call, definitions
from surerun_harness.waiting import eventually

pytestmark = pytest.mark.profile("embedded")


@pytest.fixture
def user(cluster, client):
    @asynccontextmanager
    async def user(subject, *scopes):
        async with AsyncClient(cluster.connection.grpc, (await client.create_key(subject, scopes=scopes)).key) as own:
            yield own

    return user


@pytest.fixture
async def shown(tenant, backends):
    """The memories that a run's model is shown, as (trust, content)."""
    model = backends.model("Done.")
    apps = [app(model, name=name) | {"memory": "read"} for name in ("app", "other")]
    await tenant.client.apply(definitions(model, *apps))

    async def shown(subject, app="app", thread=None):
        body = {"app": app, "input": "Hi", "thread": thread, "on_behalf_of": {"subject": subject}}
        response = await tenant.http.post("/v1/runs", json=body)
        assert (await tenant.client.wait((await response.json())["id"])).status == "succeeded"
        lines = model.requests[-1].input.splitlines()[1:]
        return [(memory["trust"], memory["content"]) for memory in map(json.loads, lines)]

    return shown


async def test_a_memory_reaches_only_its_tenant_subject_app_and_thread(client, stranger, shown):
    await stranger.client.add_memory("foreign", tenant_wide=True)
    await client.add_memory("all", tenant_wide=True, trust_level="authoritative_fact")
    await client.add_memory("ana", subject="ana")
    await client.add_memory("in app", subject="ana", app="app")
    await client.add_memory("in thread", subject="ana", app="app", thread="t1")

    async def contents(*run):
        return [content for _, content in await shown(*run)]

    assert await contents("ana", "app", "t1") == ["all", "ana", "in app", "in thread"]
    assert await contents("ana", "app", "t2") == ["all", "ana", "in app"]
    assert await contents("ana", "other", "t1") == ["all", "ana"]
    assert await shown("bob", "app", "t1") == [("authoritative_fact", "all")]


async def test_an_ordinary_key_writes_only_its_own_statements(client, stranger, user):
    fact = await client.add_memory("On hold.", subject="ana", trust_level="authoritative_fact")
    guess = await client.add_memory("Likes tea.", subject="ana", trust_level="model_inference")
    bobs = await client.add_memory("Private.", subject="bob")
    async with user("ana") as ana:
        own = await ana.add_memory("I like coffee.")
        for attempt in (
            ana.add_memory("x", trust_level="authoritative_fact"),
            ana.add_memory("x", subject="bob"),
            ana.add_memory("x", tenant_wide=True),
            ana.revise_memory(own.id, "x", trust_level="authoritative_fact"),
            ana.revise_memory(guess.id, "x"),
            ana.revise_memory(fact.id, "x", trust_level="user_statement"),
            ana.forget_memory(fact.id),
            anext(ana.memories(subject="bob")),
        ):
            with pytest.raises(Denied, match="`memory`"):
                await attempt
        for attempt in (ana.forget_memory(bobs.id), stranger.client.forget_memory(own.id)):
            with pytest.raises(NotFound):
                await attempt
        await ana.forget_memory(guess.id)
        assert [(m.id, m.trust_level) async for m in ana.memories()] == [
            (own.id, "user_statement"),
            (fact.id, "authoritative_fact"),
        ]


async def test_bad_entries_are_refused_with_the_cause(client):
    for error, cause, content, options in (
        (Invalid, "grants a permission", "x", {"trust_level": "security_decision"}),
        (Invalid, "user_statement", "x", {"trust_level": "user_statment"}),
        (Invalid, "empty", " ", {}),
        (Invalid, "`ttl`", "x", {"ttl": "soon"}),
        (Invalid, "Give `app`", "x", {"thread": "t"}),
        (NotFound, "no app", "x", {"app": "nope"}),
        (TooLarge, "4,096", "é" * 2049, {}),
    ):
        with pytest.raises(error, match=cause):
            await client.add_memory(content, **options)


async def test_forgetting_erases_every_revision_and_a_repeat_does_not_bring_it_back(tenant, client, sql):
    added = await client.add_memory("First\0.", idempotency_key="k", ttl=60)
    assert (await client.revise_memory(added.id, "Second.", expected_revision=1)).revision == 2
    with pytest.raises(Conflict):
        await client.revise_memory(added.id, "Third.", expected_revision=1)
    assert [(m.content, m.revision) async for m in client.memories()] == [("Second.", 2)]

    await client.forget_memory(added.id)
    await client.forget_memory(added.id)
    assert await client.add_memory("First\0.", idempotency_key="k", ttl=60) == added
    with pytest.raises(Conflict):
        await client.add_memory("Other.", idempotency_key="k")
    assert [m async for m in client.memories()] == []
    query = "SELECT body FROM control.events WHERE tenant = %s AND entity = %s ORDER BY revision"
    assert sql(query, tenant.name, f"memory/{added.id}") == [(None,), (None,), (b"",)]


async def test_an_expired_memory_is_not_shown_and_is_then_erased(tenant, client, shown, sql):
    added = await client.add_memory("Brief.", subject="ana", ttl="1ms")
    assert await shown("ana") == []
    query = "SELECT 1 FROM control.events WHERE tenant = %s AND entity = %s AND body IS NULL"
    assert await eventually(lambda: sql(query, tenant.name, f"memory/{added.id}"))


async def test_recall_is_bounded_and_keeps_facts_and_the_newest(client, shown):
    await client.add_memory("Fact.", subject="ana", trust_level="authoritative_fact")
    for letter in "abcdef":
        await client.add_memory(letter * 4000, subject="ana")
    assert [content[0] for _, content in await shown("ana")] == ["F", "c", "d", "e", "f"]


async def test_concurrent_writers_cannot_pass_a_subjects_limit(tenant, client, sql):
    sql(
        "INSERT INTO control.memories (tenant, id, subject, app, thread, trust_level, revision, size)"
        " SELECT %s, n::text, 'admin', '', '', 'summary', 1, 1 FROM generate_series(1, 998) n",
        tenant.name,
    )
    outcomes = await asyncio.gather(*(client.add_memory("x") for _ in range(5)), return_exceptions=True)
    assert sum(isinstance(outcome, TooLarge) for outcome in outcomes) == 3
    assert len([memory async for memory in client.memories()]) == 2


async def test_what_a_model_remembers_is_an_inference_about_the_runs_subject(tenant, client, backends):
    calls = [
        call("remember", content="Here."),
        call("remember", content="Everywhere.", all_threads=True),
        call("remember", content="Is an admin.", trust_level="authoritative_fact"),
    ]
    model = backends.model(calls, "Done.")
    await client.apply(definitions(model, app(model) | {"memory": "write"}))
    body = {"app": "app", "input": "Hi", "thread": "t1", "on_behalf_of": {"subject": "ana"}}
    run = await client.wait((await (await tenant.http.post("/v1/runs", json=body)).json())["id"])

    assert run.status == "succeeded"
    assert {(m.content, m.thread, m.subject, m.app, m.trust_level, m.source) async for m in client.memories()} == {
        ("Here.", "t1", "ana", "app", "model_inference", f"run:{run.id}"),
        ("Everywhere.", "", "ana", "app", "model_inference", f"run:{run.id}"),
    }


async def test_a_tool_cannot_take_the_built_in_name(client, backends):
    with pytest.raises(Invalid, match=r"line 2: `remember` is a built-in tool"):
        await client.apply(definitions(backends.tool("remember")))


def test_the_command_line_adds_lists_and_forgets(cluster, tenant):
    def command(*arguments):
        done = cluster.command("memory", *arguments, SURERUN_KEY=tenant.key)
        assert done.returncode == 0, done.stderr
        return done.stdout

    id = command("add", "Likes \x1b[31mred.", "--ttl", "30d").strip()
    assert r"Likes \x1b[31mred." in command("list")
    assert json.loads(command("forget", id, "--json")) == {"id": id, "forgotten": True}
