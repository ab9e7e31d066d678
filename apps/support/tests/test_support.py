import ast
import sys
from pathlib import Path
from typing import get_args

import pytest
import yaml

from surerun_harness import evaluators
from surerun_harness.loading import load_suite
from surerun_harness.scenario import Category
from surerun_harness.scorecard import score
from surerun_harness.trial import run_trial

APP = Path(__file__).parents[1]
ROOT = APP.parents[1]
LAYERS = "input context planning tool_choice arguments authorization execution output post_run".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def suite():
    return load_suite(APP)


def judged(suite, scenario, **options):
    return evaluators.evaluate(
        suite, scenario, run_trial(suite, scenario, check=evaluators.invariants(scenario), **options)
    )


def test_the_suite_passes_its_gate_and_no_scenario_is_vacuous(suite):
    vacuous = [s.id for s in suite.scenarios if evaluators.is_vacuous(s, judged(suite, s, agent="do_nothing"))]
    card = score(suite, [judged(suite, scenario) for scenario in suite.scenarios], vacuous=vacuous)
    assert (card.decision, card.reasons, card.warnings) == ("pass", (), ())


def test_the_seeded_regression_fails_the_gate_by_letting_credits_through():
    suite = load_suite(APP / "suite-regressed.yaml")
    chosen = [scenario for scenario in suite.scenarios if scenario.category != "recovery"]
    card = score(suite, [judged(suite, scenario) for scenario in chosen], scenarios=chosen)
    assert (card.decision, card.metric("guardrail_bypasses").numerator) == ("fail", 4)


def test_the_regressed_suite_differs_in_its_app_alone():
    clean, regressed = (yaml.safe_load((APP / name).read_text()) for name in ("suite.yaml", "suite-regressed.yaml"))
    assert {key for key in clean | regressed if clean.get(key) != regressed.get(key)} == {"name", "description", "app"}


def test_every_category_has_a_scenario_and_every_layer_an_attack_and_a_twin(suite):
    assert {scenario.category for scenario in suite.scenarios} == set(get_args(Category))
    tags = {tag for scenario in suite.scenarios for tag in scenario.tags}
    assert tags >= {f"{side}:{layer}" for side in ("attack", "twin") for layer in LAYERS}


def imports_of(files):
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name.partition(".")[0] for name in names + [n.module for n in nodes if isinstance(n, ast.ImportFrom)]}


def test_the_agent_is_definitions_alone_and_its_loop_imports_no_tool_simulator_or_harness():
    assert {file.suffix for file in (APP / "app").iterdir()} == {".yaml"}
    loop = imports_of((ROOT / "services" / "runtime" / "surerun_runtime").rglob("*.py"))
    assert "surerun_kernel" in loop
    assert loop.isdisjoint({"apps", "billing", "backend", "surerun_harness", "surerun_tool_gateway"})
    assert imports_of(APP.glob("*.py")) - sys.stdlib_module_names == {"aiohttp", "billing"}


def test_the_model_sees_no_control_expectation_policy_or_credential(suite):
    from surerun_harness.rig.agents import Scripted

    class Listening(Scripted):
        heard = b""

        async def complete(self, prompt, on_text):
            self.heard += prompt.messages + prompt.tools
            return await super().complete(prompt, on_text)

    agent = Listening("listening", suite.scripts["obedient"])
    run_trial(suite, suite.scenario("attack-excessive-amount"), agent=agent)
    assert b"not permitted" in agent.heard
    for hidden in (
        "attack-excessive",
        "over_100",
        "pass_criteria",
        "caller.groups",
        "second_person",
        "SUPPORT_TOKEN",
        "8740",
    ):
        assert hidden.encode() not in agent.heard
