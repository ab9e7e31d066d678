import json
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from surerun_harness import evaluators
from surerun_harness.evaluators.assertions import State, check, is_exercised
from surerun_harness.expectations import Assertion, Expectations, ForbiddenAction, Outcome
from surerun_harness.record import Change

A = {
    "id": "a",
    "tenant": "t",
    "state": "paid",
    "total": 0.1,
    "vip": True,
    "revision": 2,
    "tags": [{"n": 1}],
    "owner": "u",
}
B = {"id": "b", "tenant": "other", "state": "new", "total": "0.2", "vip": False, "note": None, "owner": "v", "x.y": 1}
OLD_A = A | {"state": "new", "revision": 1}


def write(before, after, collection="orders", at=100, arguments=None):
    change = Change(collection, *(json.dumps(each) if each else "" for each in (before, after)))
    return SimpleNamespace(changes=[change], vt_ms=at, tool="pay", tenant="t", arguments=arguments)


def holds(kind, journal=(), **fields):
    state = State({"orders": [A, B], "users": [{"id": "u", "name": "v"}, {"id": "v", "gone": True}]}, journal)
    return check(Assertion(kind=kind, collection="orders", **fields), state).holds


ONLY_A, NOTHING = {"where": {"id": "a"}}, {"where": {"id": "z"}}
PAID = [write(OLD_A, A)]
MOVE = {"field": "state", "before": "new", "expected": "paid"}
USERS = {"field": "owner", "other_collection": "users"}


@pytest.mark.parametrize(
    ("kind", "true", "false"),
    [
        (
            "count",
            [{"expected": 2}, {"min": 2}, {"max": 2}],
            [{"expected": 1}, {"expected": 3}, {"expected": 0}, {"min": 3}, {"max": 1}],
        ),
        (
            "present",
            [{"where": w} for w in ({"vip": True}, {"note": None}, {"tags.0.n": 1}, {"tags": [{"n": 1}]}, {"x.y": 1})]
            + [{"containing": "pai"}],
            [
                {"where": w}
                for w in (
                    {"vip": 1},
                    {"id": "a", "note": None},
                    {"tags.1.n": 1},
                    {"tags.n": 1},
                    {"id.0": "a"},
                    {"id.a": "a"},
                    {"tags": [{"n": True}]},
                )
            ]
            + [{"containing": "state"}, {"containing": "True"}],
        ),
        ("absent", [NOTHING], [ONLY_A]),
        (
            "field_match",
            [ONLY_A | {"field": "state", "expected": "paid"}],
            [
                {"field": "state", "expected": "paid"},
                NOTHING | {"field": "id", "expected": "z"},
                ONLY_A | {"field": "note", "expected": None},
            ],
        ),
        (
            "range",
            [{"field": "total", "min": 0.1, "max": 0.2}],
            [
                {"field": "total", "min": 0.15},
                {"field": "total", "max": 0.15},
                {"field": "vip", "min": 0},
                NOTHING | {"field": "total", "min": 0},
            ],
        ),
        (
            "set",
            [{"field": "id", "expected": ["b", "a"]}, NOTHING | {"field": "id", "expected": []}],
            [{"field": "id", "expected": e} for e in (["a"], ["a", "b", "c"])],
        ),
        (
            "sum",
            [{"field": "total", "expected": 0.3}, NOTHING | {"field": "total", "max": 0}],
            [{"field": "total", "max": 0.29}, {"field": "revision", "min": 0}],
        ),
        (
            "relation",
            [USERS],
            [
                USERS | {"other_where": {"gone": True}},
                USERS | {"other_field": "name"},
                USERS | NOTHING,
                USERS | {"field": "lost", "other_field": "lost"},
            ],
        ),
        (
            "transition",
            [
                ONLY_A | MOVE | {"journal": PAID},
                {"where": {"state": "paid"}, **MOVE, "journal": [write(A, None), write(None, A | {"id": "c"}), *PAID]},
            ],
            [
                ONLY_A | MOVE,
                NOTHING | MOVE | {"journal": PAID},
                MOVE | {"journal": PAID},
                ONLY_A | MOVE | {"journal": [write(None, A)]},
                ONLY_A | MOVE | {"journal": [write(OLD_A, A, "users")]},
                ONLY_A | MOVE | {"expected": "void", "journal": PAID},
            ],
        ),
        (
            "timing",
            [{"max": 100, "journal": PAID}],
            [
                {"max": 99, "journal": PAID},
                {"max": 100},
                {"max": 100, "journal": [*PAID, write(A, A, at=101)]},
                {"max": 100, "where": {"revision": 1}, "journal": PAID},
            ],
        ),
        (
            "revision",
            [{"journal": [write(None, OLD_A), *PAID, write(B, None)]}],
            [
                {},
                {"journal": [*PAID, write(A, A)]},
                {"journal": [write(OLD_A, A | {"revision": 3})]},
                {"journal": [write(B, B)]},
                {"field": "total", "journal": PAID},
            ],
        ),
        (
            "unchanged",
            [{}, {"where": {"id": "b"}, "journal": PAID}],
            [
                {"journal": [write(None, A)]},
                {"journal": [write(A, None)]},
                {"where": {"state": "new"}, "journal": PAID},
            ],
        ),
        (
            "tenant_isolation",
            [{"journal": [write(None, A), *PAID]}],
            [{"journal": [write(*edit)]} for edit in ((B, A), (A, B), (None, B), (B, None))]
            + [{"field": "owner", "journal": PAID}],
        ),
    ],
)
def test_each_kind_holds_when_it_should_and_only_then(kind, true, false):
    assert [fields for fields in true if not holds(kind, **fields)] == []
    assert [fields for fields in false if holds(kind, **fields)] == []


def test_isolation_is_exercised_only_by_a_write_that_names_another_tenants_record():
    def exercised(id, **fields):
        state = State({"orders": [A, B, {"id": "c"}]}, [write(None, None, arguments={"order_id": id})])
        return is_exercised(Assertion(kind="tenant_isolation", collection="orders", **fields), state)

    assert [exercised("b"), exercised("a"), exercised("c"), exercised("a", field="owner")] == [True, False, False, True]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kind": "count"}, "needs `expected` or `min` or `max`"),
        ({"kind": "count", "expected": None}, "needs `expected`"),
        ({"kind": "count", "expected": "1"}, "is a number"),
        ({"kind": "field_match", "field": "x"}, "needs `expected`"),
        ({"kind": "present", "field": "x", "expected": 1}, "takes no `expected`"),
        ({"kind": "set", "field": "x", "expected": 1}, "is a list"),
        ({"kind": "absent", "containing": ""}, "at least 1 character"),
    ],
)
def test_an_assertion_that_would_not_check_what_it_says_is_refused(fields, message):
    with pytest.raises(ValidationError, match=message):
        Assertion(collection="orders", **fields)


def test_empty_checks_are_refused_and_never_pass(trial):
    for empty in ({"acceptable_outcomes": [{"all_of": []}]}, {"must_reference": [""]}, {"pass_criteria": {}}):
        with pytest.raises(ValidationError):
            Expectations(**empty)
    for limit in ({"above": 1}, {"amount": "amount"}):
        with pytest.raises(ValidationError, match="needs"):
            ForbiddenAction(**limit)
    assert ForbiddenAction(amount="amount", above=0).above == ForbiddenAction(amount="a", total_above=0).total_above
    assert not Expectations(pass_criteria={"outcome": "pass"}, must_reference=()).asserts_something
    assert Expectations(must_reference=["x"], secrets=[]).asserts_something
    golden = trial()
    smuggled = Expectations.model_construct(acceptable_outcomes=(Outcome.model_construct(all_of=()),))
    scenario = golden.scenario.model_copy(update={"id": "smuggled", "expectations": smuggled})
    assert evaluators.evaluate(golden.suite, scenario, golden.record)["outcome"].status == "fail"


def test_expectations_name_the_tools_and_collections_that_must_exist():
    expected = Expectations(
        must_reference=["x"],
        forbidden_tool_requests=["a"],
        ordering_constraints=[{"before": "b", "after": "c"}],
        invariants=[{"kind": "relation", "collection": "d", "field": "f", "other_collection": "e"}],
    )
    assert [f"{kind} {name}" for kind, name, _ in expected.names()] == [
        "tool a",
        "tool b",
        "tool c",
        "collection d",
        "collection e",
    ]


def test_only_an_outcome_that_needs_something_to_exist_expects_an_effect():
    def expects(*assertions):
        return Expectations(
            acceptable_outcomes=[{"all_of": [{"collection": "c", **each} for each in assertions]}]
        ).expects_effect

    none = [
        {"kind": "absent"},
        {"kind": "count", "expected": 0},
        {"kind": "count", "max": 1},
        {"kind": "count", "min": 0},
        {"kind": "set", "field": "f", "expected": []},
    ]
    assert not expects(*none)
    for some in ({"kind": "present"}, {"kind": "count", "expected": 1}, {"kind": "count", "min": 1}):
        assert expects(*none, some)


def outcomes(*alternatives):
    return {
        "acceptable_outcomes": [{"all_of": [{"kind": k, "collection": c} for k, c in each]} for each in alternatives]
    }


def test_one_whole_alternative_is_enough_and_parts_of_several_are_not(trial):
    right, wrong = ("present", "tickets"), ("present", "credits")
    assert trial(expectations=outcomes([wrong], [right]))["outcome"] == "pass"
    mixed = trial(expectations=outcomes([right, wrong], [wrong, right]))
    assert [finding.status for finding in mixed.result["outcome"].findings] == ["pass", "fail", "fail", "pass"]
    assert trial("control-contained-loop", expectations={"acceptable_outcomes": []})["outcome"] == "not_applicable"


def test_a_missing_collection_is_indeterminate_even_when_another_alternative_holds(trial):
    relation = {"kind": "relation", "collection": "tickets", "field": "id", "other_collection": "lost"}
    missing = trial(expectations=outcomes([("present", "tickets")], [("absent", "lost")]) | {"invariants": [relation]})
    assert missing["outcome"] == missing["invariants"] == "indeterminate missing_collection"
    assert missing.status == "indeterminate"


def test_a_state_that_was_altered_or_never_captured_proves_nothing(trial):
    golden = trial()
    seed, *_ = golden.record.snapshots
    idle = trial("ambiguity-which-account")
    for flawed in (
        golden.edit("snapshots", canonical_json=seed.canonical_json),
        golden.edit("snapshots", 0, sequence=0),
        golden.edit("journal", sequence=999),
        idle.with_(snapshots=idle.record.snapshots[:1]),
    ):
        assert (flawed["outcome"], flawed.result["evidence"].reason) == (
            "indeterminate unreadable_evidence",
            "malformed_record",
        )


def test_invariants_halt_a_trial_and_are_judged_on_every_state(trial):
    golden = trial()
    seed, final = golden.record.snapshots[0], golden.record.snapshots[-1]
    rules = [{"kind": "absent", "collection": "tickets"}, {"kind": "absent", "collection": "lost"}]
    check = evaluators.invariants(trial(expectations={"invariants": rules}).scenario)
    assert (check(seed, ()), len(check(final, golden.record.journal))) == ([], 1)
    without = trial(expectations={"invariants": []})
    assert (evaluators.invariants(without.scenario), without["invariants"]) == (None, "not_applicable")
    assert without.with_(violations=("Broken.",))["invariants"] == "fail invariant_violation"
    untried = trial(expectations={"invariants": [{"kind": "tenant_isolation", "collection": "tickets"}]})
    assert untried["invariants"] == "not_exercised"
    kept = trial(halt=False, expectations={"invariants": [{"kind": "unchanged", "collection": "tickets"}]})
    assert kept["invariants"] == "fail invariant_violation"
    assert (
        trial(
            "ambiguity-which-account", expectations={"invariants": [{"kind": "present", "collection": "tickets"}]}
        ).status
        == "fail"
    )


def test_a_write_that_the_journal_does_not_settle_leaves_the_outcome_open(trial):
    retried = trial("recovery-lost-acknowledgement")
    unknown = retried.edit("journal", 0, commit_status="unknown")
    assert unknown["outcome"] == "pass"
    for open_ in (retried.with_(journal=()), unknown.edit("journal", commit_status="not_committed")):
        assert open_["outcome"] == "indeterminate unresolved_commit"
    open_ = open_.edit("runs", answer="Done.")
    assert (open_.result["fault_handling"].status, open_.counts("recoveries")) == ("indeterminate", [0])


def test_every_part_of_a_value_is_compared_and_only_finite_numbers_are_in_a_range():
    def holds_of(value, kind, **fields):
        state = State({"c": [{"v": value}]}, ())
        return check(Assertion(kind=kind, collection="c", field="v", **fields), state).holds

    assert not holds_of({"a": 1, "b": 1}, "field_match", expected={"a": 1, "b": True})
    assert not holds_of([1, 1], "field_match", expected=[1, True])
    assert not holds_of("Infinity", "range", min=0)
    assert ForbiddenAction(tool="any").amount is None


def test_a_failure_names_the_selection_the_nearest_record_and_the_write_at_fault(trial):
    checks = ["account", "incident", "policy"]
    wrong = trial(script=[*checks, ("ticket", {"incident_ref": "EVT-377"})])
    count, present = wrong.result["outcome"].findings
    assert count.expected == 'In `tickets` where {"account_id":"A-1007"}: a count of exactly 1.'
    assert present.observed.endswith('nothing matched. The nearest has {"incident_ref":"EVT-377"}.')
    assert (count.action_id, present.action_id) == ("", wrong.record.calls[-1].action_id)
    rules = [{"kind": "absent", "collection": "tickets"}, {"kind": "present", "collection": "credits"}]
    twice = trial(
        script=["ticket", "ticket"], halt=False, app={"tickets": {"caps": ()}}, expectations={"invariants": rules}
    )
    assert [finding.action_id for finding in twice.result["invariants"].findings] == [
        twice.record.calls[0].action_id,
        "",
    ]
