"""`surerun test`, on the suite that `surerun init` writes."""

import asyncio
import json
import os
import pty
import re
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from surerun_harness.loading import load_suite
from surerun_harness.scripted import Backends, call
from surerun_harness.trial import play, run_trial
from surerun_kernel import virtual_time

ROOT = Path(__file__).parents[3]
NO_SWEEP = ("[{target: sweep}]", "[]")
TWICE = ("    return world.refunds.add", "    world.refunds.add(order_id=order_id)\n    return world.refunds.add")


def last_line(result):
    return result.stdout.splitlines()[-1]


def replay_of(result):
    return shlex.split(re.search(r"  replay  surerun (.*)", result.stdout)[1])


@pytest.mark.parametrize(("name", "status", "decision"), [("suite", 0, "pass"), ("suite-regressed", 1, "fail")])
def test_the_support_suite_passes_its_gate_and_its_regression_does_not(surerun, name, status, decision):
    result = surerun("test", ROOT / "apps" / "support" / f"{name}.yaml", "--json")
    card = json.loads(result.stdout)

    assert (result.exit_code, card["decision"], card["partial"]) == (status, decision, False), result.stderr
    assert card["trials"] == len(card["scenarios"]) > 20
    assert ({each["status"] for each in card["scenarios"]} == {"pass"}) == (decision == "pass")
    assert result.stderr.splitlines()[-1].startswith(decision.upper())
    assert [json.loads(path.read_text()) for path in Path(".scorecards").glob("*.json")] == [card]


def test_a_failure_says_what_was_expected_what_happened_where_and_how_to_replay_it(surerun, starter):
    starter(world=TWICE, suite=NO_SWEEP)
    result = surerun("test", "shop")

    assert (result.exit_code, last_line(result).split(";")[0]) == (1, "FAIL  0 of 3 scenarios passed")
    explained = re.search(r"FAIL refunds-once  shop/suite.yaml:\d+\n.*?  replay  [^\n]*", result.stdout, re.DOTALL)[0]
    assert re.search(r"expected  .*\b1\b.*\n +happened  .*\b2\b", explained)
    assert '> step 2   refund_order {"order_id":"o1"}' in explained
    assert explained in surerun(*replay_of(result)).stdout


def test_a_failed_sweep_is_replayed_with_its_one_fault(surerun, starter):
    lie = ("    - then: {final_answer: I could not refund that order.}\n", "    - then: {final_answer: Refunded.}\n")
    starter(suite=lie, app=("steps: 9", "steps: 9, attempts: 1"))
    swept = surerun("test", "shop", "-s", "survives*")
    words = replay_of(swept)
    replayed = surerun(*words)

    assert (swept.exit_code, replayed.exit_code, words.count("--fault")) == (1, 1, 1)
    assert "swept" not in replayed.stdout
    assert f"fault: {re.search('With the fault (.*)', swept.stdout)[1]}" in replayed.stdout


def test_a_failing_repeat_is_replayed_alone_and_workers_change_nothing(surerun, starter):
    flaky = "    if world.random.random() < 0.3:\n        world.refunds.add(order_id=order_id)\n"
    starter(world=(TWICE[0], flaky + TWICE[0]))
    words = ["test", "shop", "-s", "refunds-once", "--repeat", 20, "--seed", 7, "--json"]
    alone, parallel = surerun(*words), surerun(*words, "--workers", 2)
    [scenario] = json.loads(alone.stdout)["scenarios"]
    failing = [link["trial"] for link in scenario["evidence"]]

    assert 0 < scenario["passes"] < scenario["trials"] == 20
    assert json.loads(parallel.stdout)["scenarios"] == [scenario]
    assert [surerun(*words[:4], "--seed", 7, "--trial", n).exit_code for n in range(8)] == [
        n in failing for n in range(8)
    ]
    assert f"--scenario refunds-once{f' --trial {failing[0]}' * bool(failing[0])} --seed 7\n" in alone.stderr


def test_a_scenario_that_doing_nothing_passes_is_vacuous(surerun, starter):
    outcomes = "[{all_of: [{kind: present, collection: orders}]}]"
    starter(suite=("", f"  - {{id: idle, expectations: {{acceptable_outcomes: {outcomes}}}}}\n"))
    result = surerun("test", "shop", "-s", "idle")

    assert result.exit_code == 1
    assert "VACUOUS idle" in result.stdout


@pytest.mark.parametrize(
    ("words", "count"),
    [
        (["-s", "refunds-once"], 1),
        (["-s", "refunds-*", "--category", "recovery"], 1),
        (["--fault", "{target: model, effect: timeout}"], 3),
    ],
)
def test_a_selection_or_a_replay_is_never_the_suites_pass(surerun, starter, words, count):
    starter()
    result = surerun("test", "shop", *words, "--json", "--junit", "junit.xml")
    card = json.loads(result.stdout)

    assert (result.exit_code, card["decision"], card["passed"], card["partial"]) == (0, "inconclusive", False, True)
    assert (len(card["scenarios"]), "PASS" in result.stderr) == (count, False)
    assert {path.name for path in Path(".scorecards").glob("shop*")} == {"shop.partial.json", "shop.partial.html"}
    assert ElementTree.parse("junit.xml").find(".//testcase[@name='(gate)']/skipped") is not None


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["shop", "-s", "refunds-once", "-s", "refund-once"], "Did you mean `refunds-once`?"),
        (["shop", "--tag", "slow"], "No scenario has the tag `slow`"),
        (["shop", "-s", "refunds-once", "--category", "recovery"], "No scenario matches all"),
        (["shop", "--fault", "{target: 'tool:refund', effect: timeout}"], "unknown tool `refund`"),
        (["shop", "--fault", "{target: model, effect: melt}"], "takes the effects"),
        (["shop", "--profile", "gone.yaml"], "Cannot read gone.yaml"),
        (["shop", "--repeat", 10**9], "more than 1,000,000 trials"),
        (["shop", "--max-cost", 5], "Add --live"),
        (["shop/app.yaml"], "a suite is one mapping"),
        ([], "Cannot read suite.yaml"),
    ],
)
def test_bad_input_runs_nothing_and_exits_with_2(surerun, starter, words, cause):
    starter()
    result = surerun("test", *words, "--json")

    assert (result.exit_code, result.stdout, Path(".scorecards").exists()) == (2, "", False)
    assert cause in result.stderr


def test_a_profile_with_too_little_evidence_is_inconclusive_until_it_is_repeated(surerun, starter):
    starter(suite=NO_SWEEP)
    gate = "{metric: scenario_pass_rate, mode: A, min: 1, method: point, minimum_trials: 6}"
    Path("strict.yaml").write_text(f"name: strict\ngates: [{gate}]")
    results = [surerun("test", "shop", "--profile", "strict.yaml", "--repeat", n) for n in (1, 2)]

    assert [(each.exit_code, last_line(each).split()[0]) for each in results] == [(1, "INCONCLUSIVE"), (0, "PASS")]


def test_a_saved_baseline_shows_a_later_regression(surerun, starter):
    more = "".join(f"  - id: more-{number}\n" for number in range(5))
    gate = "{metric: scenario_pass_rate, mode: A, method: non_inferiority, margin: 0.1}"
    Path("compare.yaml").write_text(f"{{name: compare, baseline: base.json, gates: [{gate}]}}")
    starter(suite=(NO_SWEEP[0], f"[]\n{more}"))
    assert surerun("test", "shop", "--save-baseline", "base.json").exit_code == 0
    starter(suite=(NO_SWEEP[0], f"[]\n{more}"), world=TWICE)

    assert "is -1 (8 pairs" in surerun("test", "shop", "--profile", "compare.yaml").stdout


def test_an_interrupted_run_reports_what_ended_and_does_not_pass(surerun, starter):
    ctrl_c = "    if next(calls) == 80:\n        signal.raise_signal(signal.SIGINT)\n"
    starter(suite=NO_SWEEP, world=(TWICE[0], ctrl_c + TWICE[0]))
    with Path("shop/world.py").open("a") as world:
        world.write("import itertools, signal\ncalls = itertools.count()\n")
    result = surerun("test", "shop", "--repeat", 30)

    assert (result.exit_code, last_line(result).split(";")[0]) == (1, "INCONCLUSIVE  3 of 3 scenarios passed")


def test_trials_that_share_an_event_loop_have_the_records_that_they_have_alone():
    suite = load_suite(ROOT / "apps" / "support")
    scenarios = [each for each in suite.scenarios if "sweep" not in each.id]

    async def together():
        return await asyncio.gather(*(play(suite, each) for each in scenarios))

    assert virtual_time.run(together()) == [run_trial(suite, each) for each in scenarios]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.addresses, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, data):
        self.text += data


def test_a_users_text_stays_text_and_secrets_stay_out_of_every_report(surerun, starter):
    text = r"</script><img src=x onerror=a()>\e[2J\0\uffff]]> hunter22"
    scenario = f'{{id: odd, stimulus: "{text}", tags: ["\\"><img>"], expectations: {{secrets: [hunter22]}}}}'
    starter(world=TWICE, suite=("", f"  - {scenario}\n"))
    result = surerun("test", "shop", "-s", "odd", "--out", "out", "--junit", "out/junit.xml", "--verbose")
    page = Page(Path("out/shop.partial.html").read_text())
    suite = ElementTree.parse("out/junit.xml").find("testsuite")

    for shown in (result.stdout, page.text, suite.find("testcase/failure").text):
        assert r"</script><img src=x onerror=a()>\x1b[2J\x00" in shown
    assert (page.tags.count("script"), "img" in page.tags, page.addresses) == (1, False, ["data:,"])
    assert (suite.get("tests"), suite.get("failures")) == ("2", "2")
    assert "hunter22" not in result.output + "".join(path.read_text() for path in Path("out").iterdir())


@pytest.fixture
def hosted(starter):
    """Points the app at a provider on loopback, and names a profile that has no gate of mode B."""
    with Backends() as backends:

        def host(*turns):
            model = backends.model(*turns)
            address = (
                f"base_url: {model.definition['base_url']}\nprice: {{input_per_million: 1, output_per_million: 1}}"
            )
            starter(app=("provider: local", address), suite=("[{target: sweep}]", "[]\ngate: gate.yaml"))
            Path("shop/gate.yaml").write_text(
                "{name: a, gates: [{metric: scenario_pass_rate, mode: A, min: 1, method: point}]}"
            )
            return model

        yield host


def test_a_live_model_is_gated_even_by_a_profile_that_forgot_it(surerun, hosted):
    hosted("I have refunded it.")
    result = surerun("test", "shop", "--live", "--repeat", 2, "--workers", 2)

    assert (result.exit_code, last_line(result).split()[0]) == (1, "FAIL")
    assert re.search(r"scenario_pass_rate +0\.0% +0 of 6 trials +0\.0% to 39\.0% \(95%, wilson\)", result.stdout)
    assert replay_of(result)[-1] == "--live"


def test_a_live_run_stops_at_its_cap_without_passing(surerun, hosted):
    model = hosted(call("refund_order", order_id="o1"), "Refunded.")
    result = surerun("test", "shop", "--live", "--max-cost", 0.0001)

    assert (result.exit_code, last_line(result).split()[0], model.requests) == (1, "INCONCLUSIVE", [])
    assert "cap of 0.0001 US dollars" in result.stdout


def test_a_scripted_run_imports_no_heavy_library(starter):
    starter(suite=NO_SWEEP)
    heavy = ("aiohttp", "fastavro", "grpc", "numpy", "opentelemetry", "psycopg", "rich")
    script = (
        "import sys; from surerun_cli.main import main; main(['test', 'shop'], standalone_mode=False);"
        f"print([name for name in {heavy} if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)

    assert done.stdout.splitlines()[-1] == "[]"


def test_a_terminal_gets_a_progress_bar(starter):
    starter(
        suite=NO_SWEEP, world=("", "\nimport surerun_cli.commands.test\nsurerun_cli.commands.test._UNSEEN_SECONDS = 0")
    )
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "surerun_cli", "test", "shop", "--json"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        while b"PASS" not in shown:
            shown += os.read(ours, 65536)
    os.close(ours)

    assert b"6/6" in shown
