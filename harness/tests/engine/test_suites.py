import json
import shutil

import pytest

from surerun_harness.loading import load_scenario, load_suite
from surerun_harness.suite import ScenarioLoadError
from surerun_harness.trial import run_trial

CASE = "id: case\nstimulus: o1\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("controls: {watchdog: {extra_msec: 1}}", "unknown key `extra_msec`. Did you mean `extra_ms`?"),
        ("controls: {watchdog: {extra_ms: 0}}", "`controls.watchdog.extra_ms`: should be greater than or equal to 1"),
        ("code: print(1)", "unknown key `code`"),
        ("runtime: {dataset_refs: [{collection: orders, path: x.json}]}", "unknown key `path`"),
        ("runtime: {dataset_refs: [{collection: orders, dataset: ../x.json}]}", "a name has up to 64"),
        ("runtime: {dataset_refs: [{collection: order}]}", "unknown collection `order`. Did you mean `orders`?"),
        ("runtime: {dataset_refs: [{collection: orders, hash: 00000000}]}", "`orders` has changed since it was pinned"),
        ("expectations: {invariants: [{kind: absent, collection: credits}]}", "unknown collection `credits`"),
        ("expectations: {forbidden_tool_requests: [refnud]}", "unknown tool `refnud`. Did you mean `refund`?"),
        ("expectations: {pass_criteria: {}}", "`expectations.pass_criteria`"),
        ("expectations: {acceptable_outcomes: []}", "assert nothing"),
        ("expectations: {acceptable_outcomes: [], must_reference: [x]}", "`refund` changes state"),
        ("controls: {script: refunds}", "unknown script `refunds`. Did you mean `refund`?"),
        ("controls: {faults: [{target: 'tool:pay', effect: error}]}", "unknown tool `pay`"),
        ("controls: {faults: [{target: model, effect: stale}]}", "takes the effects timeout, rate_limit"),
        ("controls: {faults: [{target: worker, effect: die}]}", "names a `boundary`"),
        ("controls: {faults: [{target: model, effect: timeout, trigger: {n: 2}}]}", "unknown key `n`"),
    ],
)
def test_a_bad_scenario_is_refused_with_its_line_and_id(shop, text, message):
    with pytest.raises(ScenarioLoadError, match=r"^line 3: scenario `case`: ") as refusal:
        load_scenario(shop.suite, CASE + text)
    assert message in str(refusal.value)


def test_only_a_self_test_may_require_a_failure_and_only_a_fixture_may_assert_nothing(shop):
    failing = CASE + "expectations: {pass_criteria: {loop: fail}, acceptable_outcomes: [], control_fixture: true}\n"
    assert load_scenario(shop.suite, failing + "tags: [self_test]").self_test
    with pytest.raises(ScenarioLoadError, match="tagged `self_test`"):
        load_scenario(shop.suite, failing)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"suite": ("", "  - {id: small-refund, stimulus: o2}")}, "suite.yaml:34: scenario `small-refund`: this id is"),
        ({"suite": ("  expectations:\n", "  expectations:\n    pass_criteria: {loop: pass}\n")}, "cannot set `pass_"),
        ({"suite": ("{subject: ana}", "{subjct: ana}")}, "suite.yaml:28: `defaults`, as scenario `small-refund`"),
        (
            {"suite": ("last_tool: get_policy", "lasttool: get_policy")},
            "suite.yaml:18: `rules[2].when`: a script cannot",
        ),
        ({"suite": ("last_status: ok", "last_status: fine")}, "a status is one of"),
        ({"suite": ("world.py", "word.py")}, "suite.yaml:2: there is no file"),
        ({"suite": ("  - {id: small-refund, stimulus: o1}", "  []")}, "has no scenarios"),
        ({"world": ("def notify", "def tell")}, "Add `def notify(world, text)` to world.py"),
        ({"world": ("", "\nimport nothing_such")}, "world.py:22: the world cannot be loaded: ModuleNotFoundError"),
        ({"app": ("model: fast", "model: fats")}, "there is no Model named `fats`"),
    ],
)
def test_a_bad_suite_is_refused_with_the_file_at_fault(shop_with, edit, message):
    with pytest.raises(ScenarioLoadError) as refusal:
        shop_with(**edit)
    assert message in str(refusal.value)


def test_mappings_merge_with_the_defaults_and_lists_replace_them(shop):
    outcome = {"all_of": [{"kind": "absent", "collection": "refunds"}]}
    own = shop.scenario(
        trusted_environment={"principal": {"groups": ["vip"]}}, expectations={"acceptable_outcomes": [outcome]}
    )
    principal = own.trusted_environment.principal
    assert (principal.subject, principal.groups) == ("ana", ("vip",))
    assert [outcome.all_of[0].kind for outcome in own.expectations.acceptable_outcomes] == ["absent"]
    assert shop.scenario().trusted_environment.principal.groups == ()


def test_a_scenario_picks_its_data_by_name_and_hash(shop):
    pin = {"collection": "orders", "dataset": "no_orders", "hash": shop.suite.datasets["no_orders"].hash[:12]}
    record = shop.run(runtime={"dataset_refs": [pin], "records": {"orders": [{"id": "o9"}]}})
    assert record.snapshots[0].collections["orders"] == [{"id": "o9"}]
    assert dict(record.versions)["dataset:orders"] != dict(shop.run().versions)["dataset:orders"]


def test_a_suite_may_be_spread_over_files_of_any_format_and_editor(shop, tmp_path):
    for name in ("app.yaml", "world.py"):
        shutil.copy(shop.path / name, tmp_path)
    checks = {"expectations": {"must_reference": ["42"]}}
    files = {
        "suite.yaml": "app: [app.yaml, newer.json]\nworld: world.py\ncollections: {orders: orders.jsonl}",
        "newer.json": '{"kind": "App", "name": "shop", "model": "fast", "prompt": "Newer."}',
        "orders.jsonl": '{"id": "o1"}\n{"id": "o2"}',
        "scripts/echo.yml": "- then: {final_answer: '{{context}}'}",
        "scenarios/a.yaml": "id: a\nstimulus: 42\nexpectations: {must_reference: [42]}",
        "scenarios/more/b.jsonl": "\n".join(json.dumps({"id": id, "stimulus": ["42"], **checks}) for id in "bc"),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    suite = load_suite(tmp_path)
    assert [run_trial(suite, scenario).answer for scenario in suite.scenarios] == ["Newer.\n42"] * 3
    assert suite.places["c"] == (tmp_path / "scenarios/more/b.jsonl", 2)
    assert suite.datasets["orders"].canonical_json == b'[{"id":"o1"},{"id":"o2"}]'
