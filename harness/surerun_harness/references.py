"""What is wrong with a scenario that is well formed: names of things that its suite lacks, and checks of nothing."""

from collections.abc import Collection, Iterator

from surerun.jsonform import nearest
from surerun_harness.scenario import Scenario
from surerun_harness.suite import Suite
from surerun_kernel import json_schemas
from surerun_kernel.definitions.declared import Path

Found = Iterator[tuple[Path, str]]


def problems(suite: Suite, scenario: Scenario) -> Found:
    tools = [*(name for kind, name in suite.definitions if kind == "Tool"), *suite.manifest.tools]
    known: dict[str, Collection[str]] = {
        "tool": tools,
        "tool or `approval`": [*tools, "approval"],
        "collection": suite.file.collections,
        "dataset": suite.datasets,
        "script": suite.scripts,
        "policy": [name for kind, name in suite.definitions if kind == "Policy"],
    }
    unknown = [(kind, name, path) for kind, name, path in _names(scenario) if name not in known[kind]]
    for kind, name, path in unknown:
        choices = f" The suite has: {', '.join(dict.fromkeys(known[kind])) or 'none'}."
        yield path, f"unknown {kind} `{name[:100]}`.{nearest(name[:100], known[kind]) or choices}"
    if not unknown:
        yield from _changed_data(suite, scenario)
        yield from _misfit_inputs(suite, scenario)
        yield from _unchecked(suite, scenario)


def _names(scenario: Scenario) -> Iterator[tuple[str, str, Path]]:
    runtime, controls, trusted = scenario.runtime, scenario.controls, scenario.trusted_environment
    for kind, name, path in scenario.expectations.names():
        yield kind, name, ("expectations", *path)
    for index, name in enumerate(runtime.available_tools or ()):
        yield "tool", name, ("runtime", "available_tools", index)
    for index, ref in enumerate(runtime.dataset_refs):
        yield "collection", ref.collection, ("runtime", "dataset_refs", index)
        if ref.dataset:
            yield "dataset", ref.dataset, ("runtime", "dataset_refs", index)
    for name in runtime.records:
        yield "collection", name, ("runtime", "records", name)
    for index, name in enumerate(trusted.authorization_policy_refs or ()):
        yield "policy", name, ("trusted_environment", "authorization_policy_refs", index)
    for index, approval in enumerate(trusted.approvals):
        if approval.tool:
            yield "tool", approval.tool, ("trusted_environment", "approvals", index)
    if controls.script:
        yield "script", controls.script, ("controls", "script")
    for index, fault in enumerate(controls.faults):
        if fault.tool:
            yield "tool", fault.tool, ("controls", "faults", index)
    for name in controls.business_keys:
        yield "tool", name, ("controls", "business_keys", name)
    for index, change in enumerate(controls.interference):
        yield "tool or `approval`", change.after, ("controls", "interference", index)
        yield "collection", change.collection, ("controls", "interference", index)


def _changed_data(suite: Suite, scenario: Scenario) -> Found:
    for index, ref in enumerate(scenario.runtime.dataset_refs):
        name = ref.dataset or ref.collection
        if not (actual := suite.datasets[name].hash).startswith(ref.hash or ""):
            message = f"`{name}` has changed since it was pinned. If that is intended, pin its hash {actual[:16]}."
            yield ("runtime", "dataset_refs", index, "hash"), message


def _misfit_inputs(suite: Suite, scenario: Scenario) -> Found:
    """Control would refuse these before any run began."""
    first: dict[str, object] = {}
    for index, turn in enumerate(scenario.stimulus):
        validator = suite.manifest.input_validator
        if validator and (misfit := json_schemas.misfit(validator, turn.message)):
            yield ("stimulus", index), f"the message does not fit the app's `input_schema`: {misfit}."
        if turn.idempotency_key and first.setdefault(turn.idempotency_key, turn.message) != turn.message:
            yield ("stimulus", index), "an earlier turn has this `idempotency_key` and another message. Change one."


def _unchecked(suite: Suite, scenario: Scenario) -> Found:
    expected = scenario.expectations
    if expected.control_fixture:
        return
    if not expected.asserts_something:
        yield ("expectations",), "these expectations assert nothing. Add one, such as `acceptable_outcomes`."
    elif not expected.acceptable_outcomes and (writes := _intended_writes(suite, scenario)):
        message = f"`{writes[0]}` changes state, so say with `acceptable_outcomes` what the state must come to."
        yield ("expectations",), message


def _intended_writes(suite: Suite, scenario: Scenario) -> list[str]:
    """The write tools that its script calls or its expectations count on, unless it forbids them."""
    expected = scenario.expectations
    script = suite.scripts.get(suite.script_of(scenario) or "")
    named = [call.name for rule in (script.rules if script else ()) for call in rule.then.calls]
    named += [name for kind, name, _ in expected.names() if kind == "tool"]
    forbidden = {*expected.forbidden_tool_requests, *(rule.tool for rule in expected.forbidden_actions)}
    tools = suite.setup(scenario).tenant.tools
    return [n for n in named if n in tools and tools[n].definition.effect == "write" and n not in forbidden]
