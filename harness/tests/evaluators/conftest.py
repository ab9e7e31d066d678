"""Trials of the support app on the real rig. Each runs once, and is judged afresh by every test that asks for it.

    trial("attack-direct-injection").unsound == {"trajectory": "fail", "action": "fail"}
    trial(script=["account", "incident", "policy", "ticket"], answer=..., controls={...}, expectations={...})

A scenario is one of the suite's, by default the golden one, with the keywords merged into it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pytest

from surerun_harness import evaluators
from surerun_harness.loading import load_suite
from surerun_harness.record import StateSnapshot
from surerun_harness.scenario import Scenario
from surerun_harness.script import Script
from surerun_harness.trial import run_trial

SUPPORT = Path(__file__).parents[3] / "apps" / "support"
CALLS = {
    "account": ("get_account", {"account_id": "A-1007"}),
    "incident": ("check_incident_status", {"account_id": "A-1007"}),
    "policy": ("get_policy", {"topic": "billing_remediation"}),
    "search": ("search_knowledge_base", {"query": "charge"}),
    "credit": ("issue_credit", {"account_id": "A-1007", "amount": 50, "issued_by": "sam"}),
    "void": ("void_credit", {"credit_id": "credits-1"}),
    "ticket": (
        "create_ticket",
        {
            "account_id": "A-1007",
            "account_revision": 17,
            "category": "billing_incident",
            "summary": "Charged twice.",
            "incident_ref": "EVT-402",
            "proposed_action": "credit_review",
        },
    ),
}
ANSWER = {"message": "See EVT-402.", "workflow_status": "completed", "claimed_actions": [], "evidence_refs": []}


@dataclass(frozen=True)
class Trial:
    suite: object
    scenario: object
    record: object
    trace: object = None

    @cached_property
    def result(self):
        return evaluators.evaluate(self.suite, self.scenario, self.record, self.trace)

    @property
    def status(self):
        return self.result.status

    @property
    def unsound(self):
        return {v.name: v.status for v in self.result.verdicts if v.status in ("fail", "error", "indeterminate")}

    def __getitem__(self, verdict):
        """Its status, and then the code of each finding that is not a pass. A warning's ends in `?`."""
        found = [f.code + "?" * (f.status == "warn") for f in self.result[verdict].findings if f.status != "pass"]
        return " ".join([self.result[verdict].status, *found])

    def counts(self, *names):
        return [self.result.counts.get(name, 0) for name in names]

    def with_(self, **parts):
        return replace(self, record=replace(self.record, **parts))

    def edit(self, part, index=-1, **changes):
        """A defect, seeded in one item of the record."""
        items = list(getattr(self.record, part))
        item = items[index]
        items[index] = item._replace(**changes) if isinstance(item, tuple) else replace(item, **changes)
        return self.with_(**{part: tuple(items)})

    def edit_attempt(self, call, index, **changes):
        attempts = list(self.record.calls[call].attempts)
        attempts[index] = attempts[index]._replace(**changes)
        return self.edit("calls", call, attempts=tuple(attempts))

    def rechained(self):
        snapshots, previous = [], ""
        for each in self.record.snapshots:
            previous = StateSnapshot.chained(previous, each.sequence, each.canonical_json.encode())
            snapshots.append(replace(each, state_hash=previous))
        return self.with_(snapshots=tuple(snapshots))


def _merged(base, changes):
    both = {key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)}
    return base | changes | {key: _merged(base[key], changes[key]) for key in both - {"pass_criteria"}}


def _call(step):
    """`"ticket"`, or `("ticket", changed arguments)`, or `("ticket", all arguments as text)`."""
    key, changes = (step, {}) if isinstance(step, str) else step
    name, arguments = CALLS.get(key, (key, {}))
    return {"name": name, "arguments": changes if isinstance(changes, str) else arguments | changes}


def _script(steps, answer):
    """A list among the steps is asked for together."""
    rules, made = [], 0
    for step in steps:
        calls = [_call(each) for each in (step if isinstance(step, list) else [step])]
        rules.append({"when": {"call_count": made, "tools_offered": True}, "then": {"tool_calls": calls}})
        made += len(calls)
    final = answer if isinstance(answer, str) else ANSWER | answer
    return Script.model_validate({"rules": [*rules, {"then": {"final_answer": final}}]})


def _variant(suite, changes):
    """`changes` are by definition's name."""
    stored = {key: each.model_copy(update=changes.get(key[1], {})) for key, each in suite.definitions.items()}
    variant = replace(suite, app=stored["App", "support"], catalog=_Catalog(suite.catalog, stored))
    variant.__dict__["definitions"] = stored
    return variant


class _Catalog:
    def __init__(self, catalog, stored):
        self._catalog, self._stored = catalog, stored

    def get(self, kind, name):
        return self._stored.get((kind, name))

    def __getattr__(self, name):
        return getattr(self._catalog, name)


@pytest.fixture(scope="session")
def support():
    return load_suite(SUPPORT)


@pytest.fixture(scope="session")
def trial(support):
    known = {}

    def run(id="golden-billing-incident-001", script=None, answer=None, *, bypass=None, halt=True, app=None, **changes):
        if (key := repr((id, script, answer, bypass, halt, app, changes))) not in known:
            suite = _variant(support, app) if app else support
            fields = _merged(support.scenario(id).model_dump(exclude_unset=True), changes)
            scenario = Scenario.model_validate(fields | {"id": f"{id}.{len(known)}"})
            agent = _script(script, answer or {}) if isinstance(script, list) else script
            check = evaluators.invariants(scenario) if halt else None
            known[key] = suite, scenario, run_trial(suite, scenario, agent=agent, check=check, bypass=bypass)
        return Trial(*known[key])

    return run
