import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from surerun_cli.main import main
from surerun_harness.drills import DRILLS, Drill
from surerun_harness.waiting import eventually


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o711)
        yield Path(folder)


def start(scratch, *arguments):
    command = [sys.executable, "-m", "surerun_cli", "drill", *arguments]
    return subprocess.Popen(command, cwd=scratch, env=os.environ | {"TMPDIR": str(scratch)}, stdout=subprocess.PIPE)


def test_a_drill_prints_its_result_and_leaves_only_that(scratch):
    with start(scratch, "p01", "--json") as drill:
        printed = json.load(drill.stdout)

    assert (drill.returncode, printed["drill"], printed["passed"]) == (0, "P01", True)
    [left] = scratch.iterdir()
    assert left.name == "drill-P01-embedded.json"
    assert json.loads(left.read_text()) == printed


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_a_drill_that_is_stopped_by_a_signal_leaves_no_stack(scratch, number):
    with start(scratch, "P03") as drill:
        [record] = await eventually(lambda: list(scratch.glob("*/run/processes/tool-gateway.json")))
        pids = [json.loads(path.read_text())["pid"] for path in record.parent.glob("*.json")]
        drill.send_signal(number)

    assert drill.returncode != 0
    await eventually(lambda: not any(scratch.iterdir()), "the home to be removed", seconds=60)
    await eventually(lambda: not any(map(psutil.pid_exists, pids)))


def test_a_violation_or_an_error_fails_the_command(monkeypatch, tmp_path):
    async def perform(stage):
        stage.check("up", "The sky stayed up", ["it fell"])
        raise TimeoutError("Nobody came.")

    monkeypatch.setitem(DRILLS, "P01", Drill("P01", "Doomed", perform))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    shown = CliRunner().invoke(main, ["drill", "P01", "--out", str(tmp_path / "result.json")])

    assert shown.exit_code == 1
    assert all(text in shown.stdout for text in ("VIOLATED The sky stayed up", "it fell", "Nobody came.", "FAILED"))
    assert json.loads((tmp_path / "result.json").read_text())["passed"] is False


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [(["P99"], "p01"), (["P01", "--out", "nowhere/x.json"], "no folder"), (["P01", "--seed=1"], "leave out")],
)
def test_bad_usage_is_refused_before_a_stack_starts(arguments, hint):
    shown = CliRunner().invoke(main, ["drill", *arguments])
    assert shown.exit_code == 2
    assert hint in shown.stderr.lower()
