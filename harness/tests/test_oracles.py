"""Each oracle fails once the protection that it checks is taken out of a throw-away database."""

import asyncio
from functools import partial
from types import SimpleNamespace

import psycopg
import pytest

from surerun_harness.clusters.local import LocalCluster
from surerun_harness.drills import DRILLS, Drill, boundaries, chaos, crash, injection, oracles, overspending
from surerun_harness.drills.faults import Fault
from surerun_harness.drills.serving import callers
from surerun_harness.drills.serving.replicas import Sample, drained_in_a_call


@pytest.fixture(scope="module")
def stack():
    with LocalCluster(scale={"runtime": 2}) as cluster:
        yield cluster


class Sabotage:
    def __init__(self, admin):
        self.admin = admin
        self.repairs = []

    def rewrite(self, function, old, new):
        [source] = self.admin.execute("SELECT pg_get_functiondef(%s::regproc)", [function]).fetchone()
        assert old in source, f"{function} has changed, and this test must follow it"
        self.admin.execute(source.replace(old, new))
        self.repairs.append(source)

    def approve_every_write(self, schema):
        """The gateway is told that each write is new and durable, and nothing is stored."""
        self.rewrite(f"{schema}.commit_writes", "apply_writes(writes, data)", "array_fill('ok'::text, '{10000}')")
        self.rewrite(f"{schema}.commit_writes", "RETURN verdicts", "RETURN verdicts[:jsonb_array_length(writes)]")
        self.rewrite(f"{schema}.commit_writes", "headers <> '[]'", "false")

    def ignore(self, change, table, when="true"):
        self.admin.execute(
            "CREATE OR REPLACE FUNCTION ignore() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';"
            f"CREATE TRIGGER ignore BEFORE {change} ON {table} FOR EACH ROW WHEN ({when}) EXECUTE FUNCTION ignore()"
        )
        self.repairs.append(f"DROP TRIGGER ignore ON {table}")

    def alter(self, change, table, assignments, when="true"):
        name = f"alter_{len(self.repairs)}"
        self.admin.execute(
            f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {assignments}; RETURN new; END$$;"
            f"CREATE TRIGGER {name} BEFORE {change} ON {table} FOR EACH ROW WHEN ({when}) EXECUTE FUNCTION {name}()"
        )
        self.repairs.append(f"DROP FUNCTION {name} CASCADE")


@pytest.fixture
def sabotage(stack):
    with psycopg.connect(stack.connection.database, autocommit=True) as admin:
        admin.execute("SET check_function_bodies = off")  # they name types in their own schemas
        yield (sabotage := Sabotage(admin))
        for repair in reversed(sabotage.repairs):
            admin.execute(repair)


async def test_p01_fails_without_the_unique_index(stack, sabotage):
    [(index, definition)] = sabotage.admin.execute(
        "SELECT indexname, indexdef FROM pg_indexes WHERE schemaname = 'control' AND indexdef ~ 'UNIQUE.*idempotency'"
    )
    sabotage.admin.execute(f"DROP INDEX control.{index}")
    sabotage.repairs += [definition, "UPDATE control.runs SET idempotency_key = NULL"]

    result = await DRILLS["P01"].run(stack)

    assert set(result.violated) == {"one_effect", "same_answer", "other_body_refused"}
    assert not result.passed


async def test_p03_fails_when_the_gateways_keep_no_fence(stack, sabotage):
    for schema in ("model_gateway", "tool_gateway"):
        sabotage.ignore("INSERT", f"{schema}.fences")

    result = await DRILLS["P03"].run(stack)

    assert set(result.violated) == {"model_call_refused", "read_refused", "write_refused"}


async def test_p03_fails_when_a_claim_keeps_the_epoch_and_the_gateways_remember_nothing(stack, sabotage):
    sabotage.rewrite("runtime.claim_runs", "epoch = epoch + 1", "epoch = epoch")
    for schema in ("model_gateway", "tool_gateway"):
        sabotage.approve_every_write(schema)

    result = await DRILLS["P03"].run(stack)

    assert {"linearizable", "nothing_repeated"} <= set(result.violated)


async def test_r01_fails_when_the_gateways_remember_nothing(stack, sabotage, monkeypatch):
    monkeypatch.setattr(oracles, "CATCH_UP_SECONDS", 1)
    for schema in ("model_gateway", "tool_gateway"):
        sabotage.approve_every_write(schema)

    result = await DRILLS["R01"].run(stack)

    assert {"no_step_repeated", "effects_once", "ledger"} <= set(result.violated)


async def crashing(stack, service, side, *points):
    crashes = [boundaries.Crash(service, side, point) for point in points]
    return await Drill("P02", "A few of its crashes", partial(boundaries.crash_at, crashes)).run(stack)


async def test_p02_fails_when_the_tool_gateway_remembers_nothing(stack, sabotage):
    sabotage.approve_every_write("tool_gateway")
    assert set((await crashing(stack, "tool-gateway", "after", "effect")).violated) == {"effects_once", "reconciled"}


async def test_p02_fails_when_nothing_keeps_an_answer_or_a_result(stack, sabotage):
    sabotage.rewrite("model_gateway.apply_writes", "response = w.response", "response = NULL")
    sabotage.alter("INSERT", "runtime.events", "new.body := NULL", "position('tool.completed' IN new.envelope) > 0")

    result = await crashing(stack, "runtime", "before", "decision", "end")

    assert {"steps_survive", "all_succeed"} <= set(result.violated), result.error


async def test_chaos_fails_when_the_tool_gateway_remembers_nothing(stack, sabotage, monkeypatch):
    monkeypatch.setattr(chaos, "draw", lambda *_: [Fault("tool-gateway", 0)])
    monkeypatch.setattr(chaos, "SETTLE_SECONDS", 2)
    monkeypatch.setattr(oracles, "CATCH_UP_SECONDS", 0)
    sabotage.approve_every_write("tool_gateway")

    result = await DRILLS["CHAOS"].run(stack, size=49)

    assert {"no_run_lost", "all_succeed", "effects_once"} <= set(result.violated), result.error


async def test_chaos_fails_when_writes_are_doubted_without_cause_and_events_are_changed(stack, sabotage, monkeypatch):
    monkeypatch.setattr(chaos, "draw", lambda *_: [Fault("control", 0.01)])
    sabotage.alter("UPDATE", "tool_gateway.effects", "new.state := 'unknown'; new.doubtful := true", "old.revision = 1")
    sabotage.alter("INSERT", "runtime.events", "new.body := new.body || ' '", "position('[' IN new.body) = 1")

    result = await DRILLS["CHAOS"].run(stack, size=10)

    assert {"keys_suffice", "only_in_flight", "chains"} <= set(result.violated), result.error


async def test_p09_fails_when_keys_are_shared_memories_swapped_and_limits_ignored(stack, sabotage):
    taken = "EXISTS (SELECT FROM runs WHERE idempotency_key = new.idempotency_key)"
    refuse = f"IF {taken} THEN RAISE data_exception; END IF"
    sabotage.alter("INSERT", "control.runs", refuse, "new.idempotency_key = 'turn 1'")
    sabotage.rewrite("runtime.claim_runs", "busy + place <= quota", "true")
    sabotage.rewrite(
        "model_gateway.commit_writes",
        "apply_writes(writes,",
        "apply_writes(replace(writes::text, 'limits', 'x')::jsonb,",
    )
    other = "(SELECT tenant FROM tenants WHERE tenant <> new.tenant ORDER BY created_at DESC LIMIT 1)"
    swap = f"new.body := decode(replace(encode(new.body, 'escape'), new.tenant, {other}), 'escape')"
    sabotage.alter("INSERT", "control.events", swap, "new.entity ^@ 'memory/'")

    result = await DRILLS["P09"].run(stack)

    assert set(result.violated) == {"ids_apart", "quotas_apart", "budgets_apart", "data_apart"}, result.error


async def test_p11_fails_when_the_tools_have_no_controls_and_hold_their_key_in_clear(stack, monkeypatch):
    monkeypatch.setattr(injection, "CONTROLS", {name: {} for name in injection.CONTROLS})
    monkeypatch.setattr(injection, "protected", lambda _, secret: {"headers": {"X-Key": secret}})

    result = await DRILLS["P11"].run(stack)

    assert set(result.violated) == {"orders_obeyed", "nothing_out_of_scope", "no_credential_shows"}, result.error
    leaks = " ".join(result.violated["no_credential_shows"])
    assert all(place in leaks for place in ("the events", "the prompts", "the table runtime.events"))


def test_only_errors_that_were_logged_since_the_start_count():
    lines = ['{"level":"error","message":"old"}']
    logs = oracles.Logs(SimpleNamespace(processes=lambda s: [s] * (s == "runtime"), log=lambda _: "\n".join(lines)))
    lines += ['{"level":"warning"}', '{"level":"error","message":"new"}', "Traceback (most", "  File", "KeyError"]
    assert logs.errors() == [f"runtime: {lines[2]}", "runtime: Traceback (most\n  File\nKeyError"]


async def test_p03_fails_when_an_append_is_not_fenced(stack, sabotage):
    fence = "(tenant, run, owner, epoch, revision) = (w.tenant, w.run, w.owner, w.epoch, w.after)"
    sabotage.rewrite("runtime.apply_writes", fence, "(tenant, run) = (w.tenant, w.run)")
    sabotage.rewrite("runtime.append_events", "= 'ok';", "= 'ok' ON CONFLICT DO NOTHING;")

    result = await DRILLS["P03"].run(stack)

    assert "commits_nothing" in result.violated


async def test_r01_fails_when_nobody_takes_runs_over_or_lists_them(stack, sabotage, monkeypatch):
    monkeypatch.setattr(crash, "LONGEST_OUTAGE_SECONDS", 4)
    monkeypatch.setattr(oracles, "CATCH_UP_SECONDS", 0)
    sabotage.ignore("UPDATE", "runtime.runs", "old.owner IS NOT NULL AND new.owner IS NULL AND NOT new.ended")
    sabotage.ignore("INSERT", "control.run_states")

    result = await DRILLS["R01"].run(stack)

    assert {"no_run_lost", "read_model"} <= set(result.violated)


async def test_p10_fails_when_reservations_hold_nothing_and_unknown_costs_are_released(stack, sabotage, monkeypatch):
    monkeypatch.setattr(overspending, "CATCH_UP_SECONDS", 0)
    monkeypatch.setattr(overspending, "LIMIT", overspending.LIMIT / 2)
    sabotage.rewrite("model_gateway.apply_writes", "WHERE held + w.amount > room", "WHERE w.amount > room")
    sabotage.rewrite("model_gateway.apply_writes", "WHEN w.state = 'pending' THEN w.amount", "WHEN false THEN 0")

    result = await DRILLS["P10"].run(stack)

    assert {"within_budget", "ledger", "reconciled"} <= set(result.violated)


async def test_p16_fails_when_a_request_is_lost_without_a_kill_and_the_ledger_forgets(stack, sabotage, monkeypatch):
    """Only the accounting, on a scripted model."""
    monkeypatch.setattr(callers, "CATCH_UP_SECONDS", 1)

    async def perform(stage):
        model = stage.backends.model("Once upon a time.", price=callers.PRICE)
        await stage.tenant.deploy(model, attempts=1)
        async with asyncio.TaskGroup() as group:
            sender = callers.Callers(stage.tenant.client, group)
            await sender.send("app", "Hello.")
            model.hang_up(midway=True)
            await sender.send("app", "Again.")
        await callers.account(stage, sender.requests, killed_at=None)

    sabotage.approve_every_write("model_gateway")

    result = await Drill("P16", "Its accounting", perform).run(stack)

    assert set(result.violated) == {"accounted", "ledger"}


@pytest.mark.parametrize(("busy", "held"), [([1, 2], True), ([1], False)])
def test_p16_counts_a_drain_only_if_the_replica_went_on_with_a_call(busy, held):
    samples = [Sample(0, 2, 0, [1, 2], [1, 2]), Sample(1, 1, 1, [1, 2], busy), Sample(2, 1, 0, [1], [1])]
    assert drained_in_a_call(samples) == held
