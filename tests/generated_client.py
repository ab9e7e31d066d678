"""Run by `test_foreign_clients.py` beside stubs that were generated from `proto/`. Prints what it saw as JSON."""

import importlib.util
import json
import sys

import grpc

from surerun.v1 import definitions_pb2, definitions_pb2_grpc, runs_pb2, runs_pb2_grpc

given = json.load(sys.stdin)
channel = grpc.insecure_channel(given["address"])
definitions, runs = definitions_pb2_grpc.DefinitionServiceStub(channel), runs_pb2_grpc.RunServiceStub(channel)
mine, theirs = ([("authorization", f"Bearer {given[name]}")] for name in ("key", "other_key"))


def apply(source):
    return definitions.Apply(definitions_pb2.ApplyRequest(source=source), metadata=mine)


def submit(text, app="app", key="", metadata=mine):
    request = runs_pb2.SubmitRunRequest(app=app, input={"text": text}, idempotency_key=key)
    return runs.SubmitRun(request, metadata=metadata).id


def watch(run, metadata=mine):
    responses = runs.WatchRun(runs_pb2.WatchRunRequest(id=run), metadata=metadata)
    return [response.event for response in responses if response.event.sequence]


def status(attempt):
    try:
        attempt()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


released = apply(given["source"]).releases
events = watch(quick := submit("quick", key="k"))
cancelled = runs.CancelRun(runs_pb2.CancelRunRequest(id=submit("held")), metadata=mine).run
seen = {
    "has_sdk": bool(importlib.util.find_spec("surerun.client") or importlib.util.find_spec("surerun_kernel")),
    "released": [app.name for app in released],
    "events": [event.type for event in events],
    "output": events[-1].content.text,
    "cancelled": runs_pb2.RunStatus.Name(cancelled.status),
    "wrong_definition": status(lambda: apply("kind: Apq")),
    "unknown_app": status(lambda: submit("x", app="none")),
    "reused_key": status(lambda: submit("x", key="k")),
    "oversized": status(lambda: submit("x" * (5 << 20))),
    "other_tenant": status(lambda: watch(quick, theirs)),
    "no_key": status(lambda: submit("x", metadata=[])),
}
print(json.dumps(seen))
