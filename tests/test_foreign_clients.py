"""The gRPC API, used by clients that know nothing of the SDK."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from surerun_harness.scripted import app, definitions
from surerun_kernel.downloads import conda_environment

PROTO = Path(__file__).parent.parent / "proto"


@pytest.fixture
def source(backends):
    model = backends.model()
    model.hold(input="held")
    return definitions(model, app(model))


def test_grpcurl_drives_a_run_by_reflection(cluster, tenant, stranger, source):
    program = conda_environment("grpcurl", ["grpcurl=1.9.3"]) / "bin" / "grpcurl"

    def grpcurl(*arguments, options=()):
        command = [program, "-plaintext", "-max-time", "60", *options, cluster.connection.grpc, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    def call(method, key=tenant.key, **request):
        """The messages, or the name of the status code."""
        done = grpcurl(
            f"surerun.v1.{method}", options=["-H", f"authorization: Bearer {key}", "-d", json.dumps(request)]
        )
        if done.returncode:
            return done.stderr.partition("Code: ")[2].partition("\n")[0] or done.stderr
        return json.loads("[" + done.stdout.replace("}\n{", "},{") + "]")

    assert {"surerun.v1.RunService", "grpc.health.v1.Health"} <= set(grpcurl("list").stdout.split())
    assert json.loads(grpcurl("grpc.health.v1.Health/Check").stdout) == {"status": "SERVING"}
    assert call("DefinitionService/Apply", source=source)[0]["releases"][0]["name"] == "app"
    [quick] = call("RunService/SubmitRun", app="app", input={"text": "quick"}, idempotency_key="k")
    last = call("RunService/WatchRun", id=quick["id"])[-1]["event"]
    assert (last["type"], last["content"]) == ("run.succeeded", {"text": "Done."})
    [held] = call("RunService/SubmitRun", app="app", input={"text": "held"})
    assert call("RunService/CancelRun", id=held["id"])[0]["run"]["status"] == "RUN_STATUS_CANCELLED"

    assert call("DefinitionService/Apply", source="kind: Apq") == "InvalidArgument"
    assert call("RunService/SubmitRun", app="none", input={"text": "x"}) == "NotFound"
    assert call("RunService/SubmitRun", app="app", input={"text": "x"}, idempotency_key="k") == "AlreadyExists"
    assert call("RunService/WatchRun", stranger.key, id=quick["id"]) == "NotFound"
    assert call("RunService/CancelRun", "wrong", id=quick["id"]) == "Unauthenticated"
    assert call("TenantService/ListTenants") == "PermissionDenied"


def test_a_client_generated_from_the_contracts_drives_a_run(cluster, tenant, stranger, source, tmp_path):
    contracts = sorted(PROTO.glob("surerun/v1/*.proto"))
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}", *outputs, *contracts], check=True)
    script = shutil.copy(Path(__file__).with_name("generated_client.py"), tmp_path)
    packages = Path(grpc.__file__).parent.parent
    given = {"address": cluster.connection.grpc, "key": tenant.key, "other_key": stranger.key, "source": source}

    # Without `site`, the link from the packages' folder to this checkout is not followed.
    done = subprocess.run(
        [sys.executable, "-S", script],
        input=json.dumps(given),
        env={"PYTHONPATH": str(packages)},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "has_sdk": False,
        "released": ["app"],
        "events": ["run.queued", "run.claimed", "model.completed", "run.succeeded"],
        "output": "Done.",
        "cancelled": "RUN_STATUS_CANCELLED",
        "wrong_definition": "INVALID_ARGUMENT",
        "unknown_app": "NOT_FOUND",
        "reused_key": "ALREADY_EXISTS",
        "oversized": "RESOURCE_EXHAUSTED",
        "other_tenant": "NOT_FOUND",
        "no_key": "UNAUTHENTICATED",
    }
