"""What a new user meets: the guide, `surerun init`, the schemas and the pytest plugin."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest
import yaml

from surerun_harness.faults import EFFECTS, FaultParams
from surerun_harness.json_schemas import schema_of
from surerun_harness.scenario import Approval, Controls, Runtime, Scenario, TrustedEnvironment, Turn
from surerun_harness.suite import SuiteFile

ROOT = Path(__file__).parents[3]
SUPPORT = ROOT / "apps" / "support"


def test_the_guides_example_is_under_40_lines_and_passes_and_fails_as_the_guide_says(surerun):
    guide = (ROOT / "docs" / "testing.md").read_text()
    section = guide.partition("## A first suite")[2].partition("\n## ")[0]
    files = dict(re.findall(r"`(\w+\.(?:yaml|py))`[^\n]*\n\n```\w+\n(.*?)```", section, re.DOTALL))
    for name, text in files.items():
        Path(name).write_text(text)

    assert set(files) == {"app.yaml", "world.py", "suite.yaml"}
    assert sum(text.count("\n") for text in files.values()) < 40
    assert surerun("test", "suite.yaml").stdout.splitlines()[-1].startswith("PASS")
    Path("app.yaml").write_text(files["app.yaml"].replace("  idempotent: true\n", ""))
    assert re.search(r"```text\n(.*?)```", guide, re.DOTALL)[1] in surerun("test", "suite.yaml").stdout


def test_the_reference_names_every_key_and_fault():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", (ROOT / "docs" / "scenarios.md").read_text()))))
    shapes = (SuiteFile, Scenario, Turn, Runtime, TrustedEnvironment, Approval, Controls, FaultParams)
    names = {name for shape in shapes for name in shape.model_fields}

    assert names.union(EFFECTS, *EFFECTS.values()) - words == set()


def test_init_writes_a_suite_that_passes_and_names_schemas_that_its_files_fit(surerun):
    assert "surerun test 'my shop/suite.yaml'" in surerun("init", "my shop").stdout
    assert surerun("test", "my shop/suite.yaml").stdout.splitlines()[-1].startswith("PASS  3 of 3")
    for name in ("app.yaml", "suite.yaml"):
        text = Path("my shop", name).read_text()
        schema = json.loads(Path("my shop", re.match(r"# yaml-language-server: \$schema=(.*)", text)[1]).read_text())
        assert all(jsonschema_rs.is_valid(schema, each) for each in yaml.safe_load_all(text))


@pytest.mark.parametrize("make", [lambda path: path.write_text("mine"), lambda path: path.symlink_to("elsewhere")])
def test_init_overwrites_nothing_and_then_writes_nothing(surerun, make):
    make(Path("suite.yaml"))
    result = surerun("init")

    assert (result.exit_code, [path.name for path in Path().iterdir()]) == (2, ["suite.yaml"])
    assert "would overwrite suite.yaml" in result.stderr


AWKWARD = r"""
- {kind: Model, name: m, base_url: "http://127.0.0.1:9/v1", model: m}
- kind: Tool
  name: 2fa-check
  description: "Ends a \"\"\"docstring\\\n and goes on"
  effect: read
  http: {url: "http://127.0.0.1:9"}
  parameters: {properties: {from: {type: string, format: date}, world: {enum: ["no", "1e3"]}}, required: [from, world]}
- kind: Tool
  name: import
  approval: required
  scope: "ledger:write"
  http: {url: "http://127.0.0.1:9"}
  parameters: {properties: {x-id: {type: integer, minimum: 5}, r: {type: array, minItems: 1}}, required: [x-id, r]}
- {kind: App, name: odd, model: m, tools: [2fa-check, import],
   input_schema: {required: [a]}, output_schema: {type: array}}
- {kind: App, name: chat, model: m}
"""


@pytest.mark.parametrize(
    ("words", "calls"),
    [
        (["--from", SUPPORT / "app"], 1),
        (["--from", ROOT / "harness/tests/shop/app.yaml"], 2),
        (["--from", "shop/tools.py", "--from", "shop/app.yaml"], 1),
        (["--from", "awkward.yaml", "--app", "odd"], 2),
        (["--from", "awkward.yaml", "--app", "chat"], 0),
    ],
)
def test_init_simulates_an_existing_apps_tools_in_a_suite_that_passes(surerun, starter, words, calls):
    starter()
    Path("awkward.yaml").write_text(AWKWARD)
    assert surerun("init", "tests/agent", *words).exit_code == 0
    result = surerun("test", "tests/agent", "--verbose")

    assert (result.exit_code, result.stdout.count("  step ")) == (0, calls), result.output


def test_init_asks_which_of_several_apps(surerun):
    Path("awkward.yaml").write_text(AWKWARD)
    result = surerun("init", "--from", "awkward.yaml")

    assert (result.exit_code, Path("suite.yaml").exists()) == (2, False)
    assert "Pass --app with one of" in result.stderr


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("definitions", [*SUPPORT.glob("app/*.yaml"), ROOT / "cli/surerun_cli/demo/apps.yaml"]),
        ("suite", [*SUPPORT.glob("suite*.yaml"), ROOT / "harness/tests/shop/suite.yaml"]),
        ("scenario", [*SUPPORT.glob("scenarios/*")]),
        ("script", [*SUPPORT.glob("scripts/*")]),
        ("profile", [SUPPORT / "gate.yaml"]),
    ],
)
def test_a_schema_takes_the_projects_own_files_and_refuses_a_misspelt_key(surerun, kind, files):
    validator = jsonschema_rs.validator_for(json.loads(surerun("schema", kind).stdout))
    documents = [each for file in files for each in yaml.load_all(file.read_text(), yaml.CSafeLoader)]
    documents = json.loads(json.dumps(documents, default=str))
    one = documents[0][0] if isinstance(documents[0], list) else documents[0]

    assert [error.message for each in documents for error in validator.iter_errors(each)] == []
    assert not validator.is_valid(one | {"nmae": "x"})


def test_a_schema_explains_its_keys():
    assert "Idempotency-Key" in schema_of("definitions")["$defs"]["Tool"]["properties"]["idempotent"]["description"]


@pytest.mark.parametrize(
    ("rules", "error"),
    [
        ("- then:\n    tool_call:\n      name: refund_order\n      arguments:\n        order_id:\xa0o1", "a no-break"),
        ("- then: {tool_call: {arguments: {}}}", "`name` is missing"),
    ],
)
def test_a_mistyped_script_gets_one_error_that_names_the_cause(surerun, starter, rules, error):
    starter(suite=("  refund:\n", "  other: other.yaml\n  refund:\n"))
    Path("shop/other.yaml").write_text(rules)
    result = surerun("test", "shop")

    assert (result.exit_code, result.stderr.count("\n"), error in result.stderr) == (2, 1, True)


def test_a_folder_gives_its_files_whatever_their_suffixs_case_and_none_that_is_hidden(surerun, starter):
    starter(suite=("", "  - more\n"))
    Path("shop/more/.history").mkdir(parents=True)
    for name in ("SAVED.YAML", ".history/saved.yaml"):
        Path("shop/more", name).write_bytes(b"\xef\xbb\xbfid: saved\r\n")

    assert surerun("test", "shop", "-s", "saved").stdout.startswith("pass  saved")


def run_pytest(*words):
    Path("conftest.py").write_text(
        "import sys\n"
        "def pytest_unconfigure():\n"
        "    print(sorted(name for name in sys.modules if name.startswith(('surerun', 'pydantic'))))\n"
    )
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:hypothesispytest", *words]
    return subprocess.run(command, capture_output=True, text=True)


def test_pytest_shows_each_scenario_and_the_gate_with_the_commands_own_text(surerun, starter):
    starter(tools=("(idempotent=True)", ""), suite=("[{target: sweep}]", "[]"))
    done = run_pytest("-o", "surerun_suites=*/suite.yaml")
    explained = re.search(r"FAIL refunds.*?  replay  [^\n]*", surerun("test", "shop/suite.yaml").stdout, re.DOTALL)[0]

    assert re.findall(r"^shop/suite.yaml::(\S+) ([A-Z]+)", done.stdout, re.MULTILINE) == [
        ("refunds-once", "PASSED"),
        ("refunds-once-when-the-answer-is-lost", "FAILED"),
        ("survives-a-fault-at-every-step", "PASSED"),
        ("(gate)", "FAILED"),
    ]
    assert explained in done.stdout


def test_pytest_reports_a_suite_that_cannot_be_loaded(starter):
    starter(suite=("stimulus:", "stimuls:"))
    done = run_pytest("--surerun", "shop/suite.yaml")

    assert done.returncode != 0
    assert "Did you mean `stimulus`?" in done.stdout


def test_the_plugin_collects_and_imports_nothing_unless_it_is_asked(starter):
    starter()
    done = run_pytest()

    assert done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    assert done.stdout.splitlines()[-1] == "['surerun_harness', 'surerun_harness.pytest_plugin']"
