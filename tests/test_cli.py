"""The commands that talk to a stack. What they do is the same on either bus."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from decimal import Decimal
from functools import partial

import pytest

from surerun_harness.scripted import app, budget, call, definitions
from surerun_harness.waiting import eventually

pytestmark = pytest.mark.profile("embedded")


@pytest.fixture
def surerun(cluster, tenant):
    return partial(cluster.command, SURERUN_KEY=tenant.key)


@pytest.fixture
def started(cluster, tenant):
    @contextmanager
    def start(*arguments):
        command, environment = [sys.executable, "-m", "surerun_cli", *arguments], {"SURERUN_KEY": tenant.key}
        with subprocess.Popen(
            command, env=cluster.environment | environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


def reported(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_apply_says_what_changed_and_a_dry_run_changes_nothing(surerun, backends):
    model = backends.model()
    source = definitions(model, app(model, prompt="Line one.\nLine two."))

    assert "would become active" in surerun("apply", "-f", "-", "--dry-run", input=source).stdout
    assert reported(surerun("apps", "list", "--json")) == {"apps": []}
    applied = surerun("apply", "-f", "-", input=source).stdout
    again = reported(surerun("apply", "-f", "-", "--json", input=source))

    (release,) = reported(surerun("releases", "list", "--json"))["releases"]
    assert f"Release {release['id']} of app is now active." in applied
    assert ({change["outcome"] for change in again["changes"]}, again["releases"]) == ({"unchanged"}, [])
    assert release["id"] in surerun("apps", "list").stdout
    assert release["id"] in surerun("releases", "list").stdout
    assert "    Line one.\n    Line two." in surerun("releases", "show", release["id"]).stdout


async def test_several_files_apply_together_or_not_at_all(surerun, client, backends, tmp_path):
    models, apps = tmp_path / "models.json", tmp_path / "apps.yaml"
    models.write_text(json.dumps(backends.model().definition, indent=2))
    apps.write_text("---\nkind: App\nname: app\nmodle: model")

    refused = surerun("apply", "-f", str(models), "-f", str(apps))
    assert (refused.returncode, await client.definitions()) == (2, [])
    assert f"{apps}:4: unknown key `modle`" in refused.stderr

    apps.write_text("kind: App\nname: app\nmodel: model")
    assert len(reported(surerun("apply", "-f", str(apps), "-f", str(models), "--json"))["changes"]) == 2


async def test_a_run_prints_its_answer_and_can_be_found_afterwards(surerun, tenant, client, backends):
    ticket, model = backends.tool("ticket", "T-1"), backends.model(call("ticket", account="a1"), "Done \x1b[2J[now].")
    await tenant.deploy(model, ticket)
    await client.apply(definitions(budget("10")))

    done = surerun("run", "app", "-", input="Hélp")

    assert (done.returncode, done.stdout, model.requests[0].input) == (0, "Done \\x1b[2J[now].\n", "Hélp")
    assert all(part in done.stderr for part in ('→ ticket {"account":"a1"}', "← ticket T-1", "$0.012"))
    id = done.stderr.split()[0]
    assert reported(surerun("runs", "show", id, "--json"))["output"] == "Done \x1b[2J[now]."
    assert surerun("runs", "show", id).stdout.endswith(done.stdout)
    assert "└── 2 tool ticket" in surerun("runs", "trace", id).stdout
    assert json.loads(surerun("runs", "watch", id, "--json").stdout.splitlines()[-1])["type"] == "run.succeeded"
    await eventually(lambda: id in surerun("runs", "list", "--status", "succeeded").stdout, "the run to be listed")
    assert Decimal(reported(surerun("usage", "--json"))["spent_usd"]) == model.bill
    assert "$9.988" in surerun("usage").stdout


async def test_a_detached_run_is_found_again_by_its_idempotency_key(surerun, tenant, backends):
    await tenant.deploy(model := backends.model())
    arguments = ("run", "app", '{"a": 1}', "--input-json", "--idempotency-key", "once")

    id = surerun(*arguments, "--detach").stdout.strip()
    run = reported(surerun(*arguments, "--json"))

    assert (run["id"], run["output"]) == (id, "Done.")
    assert [json.loads(request.input) for request in model.requests] == [{"a": 1}]


async def test_a_failed_run_exits_with_1_and_an_unknown_app_with_2(surerun, tenant, backends):
    await tenant.deploy(model := backends.model())
    model.fail(400, times=2)

    plain, as_json, unknown = (
        surerun("run", "app", "Hi"),
        surerun("run", "app", "Hi", "--json"),
        surerun("run", "ap", "Hi"),
    )

    assert (plain.returncode, plain.stdout, plain.stderr.count("scripted failure")) == (1, "", 1)
    assert (as_json.returncode, json.loads(as_json.stdout)["status"]) == (1, "failed")
    assert (unknown.returncode, unknown.stdout) == (2, "")


async def test_a_run_that_needs_a_person_says_so_and_returns(surerun, tenant, backends):
    ticket = backends.tool("ticket")
    await tenant.deploy(backends.model(call("ticket"), "Done."), ticket)
    ticket.fail(500, midway=True)

    done = surerun("run", "app", "Hi")

    assert done.returncode == 0
    assert "waits for a person (needs_attention)" in done.stderr


async def test_the_answer_streams_and_ctrl_c_leaves_the_run_going(surerun, started, tenant, client, backends):
    await tenant.deploy(model := backends.model("One two."))
    model.hold(midway=True)

    with started("run", "app", "Count") as process:
        assert process.stdout.read(3) == "One"
        process.send_signal(signal.SIGINT)
        remarks = process.communicate()[1]

    id = remarks.split()[0]
    assert (process.returncode, (await client.get(id)).status) == (130, "running")
    assert f"surerun runs cancel {id}" in remarks
    assert surerun("runs", "cancel", id).stdout == f"{id} is cancelled.\n"
    assert surerun("runs", "watch", id).returncode == 1


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_is_quiet(started, form):
    with started("key", "list", *form) as process:
        process.stdout.close()
        assert process.stderr.read() == ""


def test_the_home_makes_tenants_and_a_tenant_makes_keys(cluster, tenant):
    name = f"{tenant.name}-sibling"
    created = reported(cluster.command("tenant", "create", name, "--json"))
    admin = partial(cluster.command, SURERUN_KEY=created["key"])
    key = reported(admin("key", "create", "--subject", "ana", "--group", "sre", "--scope", "usage", "--json"))

    assert (created["tenant"], set(key)) == (name, {"id", "key"})
    assert name in cluster.command("tenant", "list").stdout
    assert "operator's key" in admin("tenant", "list").stderr
    assert cluster.command("usage", SURERUN_KEY=key["key"]).returncode == 0
    assert admin("key", "revoke", key["id"]).returncode == 0
    assert cluster.command("usage", SURERUN_KEY=key["key"]).returncode == 2
    (row,) = (line.split() for line in admin("key", "list").stdout.splitlines() if key["id"] in line)
    assert (row[1:4], row[-1]) == (["ana", "sre", "usage"], "revoked")


async def test_a_definition_is_listed_until_it_is_deleted_and_one_in_use_stays(surerun, tenant, backends):
    await tenant.deploy(model := backends.model("Done."))
    refused = surerun("definitions", "delete", "Model", model.name)
    assert (refused.returncode, "refers to this Model" in refused.stderr) == (2, True)
    await tenant.client.delete("App", "app")
    assert [each["name"] for each in reported(surerun("definitions", "list", "--json"))["definitions"]] == [model.name]
