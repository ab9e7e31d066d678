"""What the commands do before they need a stack."""

import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from surerun_cli.commands import ENTRIES
from surerun_cli.main import main


@pytest.fixture
def surerun(tmp_path):
    environment = {"SURERUN_HOME": str(tmp_path), "SURERUN_URL": None, "SURERUN_KEY": None}
    return lambda *args, **more: CliRunner(env=environment).invoke(main, args, catch_exceptions=False, **more)


def test_the_overview_lists_every_command_without_importing_any():
    script = (
        "import sys; from surerun_cli.main import main; main(['--help'], standalone_mode=False);"
        "print([m for m in sys.modules if m.startswith(('grpc', 'rich', 'surerun.v1', 'surerun_cli.commands.'))])"
    )
    lines = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert lines[-1] == "[]"
    assert set(ENTRIES) <= {line.split()[0] for line in lines if line}


@pytest.mark.parametrize("name", ENTRIES)
def test_every_listed_command_exists_and_has_help(name):
    command = main.get_command(click.Context(main), name)
    assert all(each.help for each in (command, *getattr(command, "commands", {}).values()))


def test_a_misspelt_command_gets_a_suggestion(surerun):
    result = surerun("aply")
    assert result.exit_code == 2
    assert "Did you mean 'apply'?" in result.stderr


def test_a_stack_that_is_down_is_a_failure_that_leaves_standard_output_empty(surerun):
    result = surerun("runs", "list", "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "`surerun up`" in result.stderr


@pytest.mark.parametrize(
    ("args", "stdin", "cause"),
    [
        (["apply", "-f", "gone\x1b[2J.yaml"], None, r"Cannot read gone\x1b[2J.yaml: No such file"),
        (["apply", "-f", "."], None, "Is a directory"),
        (["apply", "-f", "-"], b"kind: \xff", "Standard input is not UTF-8"),
        (["run", "app", "{oops", "--input-json"], None, "not valid JSON at line 1, column 2"),
        (["run", "app", "NaN", "--input-json"], None, "NaN"),
        (["run", "app", "caf\udce9"], None, "not UTF-8"),
        (["runs", "show", "caf\udce9"], None, "not valid UTF-8"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(surerun, args, stdin, cause):
    result = surerun(*args, input=stdin)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr
