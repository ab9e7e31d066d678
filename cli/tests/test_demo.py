import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import psutil
import pytest
from click.testing import CliRunner

from surerun_cli.demo.definitions import choose_model
from surerun_cli.main import main


@pytest.fixture
def start_demo(tmp_path):
    """Starts the demo for a user whose settings point at a stack of their own, and checks that it leaves nothing."""
    started = []

    def start(*arguments):
        own = {"SURERUN_HOME": str(tmp_path / "own"), "SURERUN_URL": "not a URL", "SURERUN_POSTGRES_URL": "not a URL"}
        environment = os.environ | own | {"TMPDIR": str(tmp_path), "DEMO_KEY": "sk-demo-key"}
        command = [sys.executable, "-m", "surerun_cli", "demo", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, env=environment, cwd=tmp_path, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()
    assert not (tmp_path / "own").exists()
    assert not list(tmp_path.glob("surerun-demo-*"))
    for process in psutil.process_iter(["cmdline", "environ", "cwd"]):
        assert f"{tmp_path}/surerun-demo-" not in str(process.info)


@pytest.fixture
def toolless_model():
    """A scripted server, which answers without calling a tool once `may_answer` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen = (body["model"], self.headers["Authorization"])
            server.asked.set()
            server.may_answer.wait()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "A while."}}]}).encode())

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.may_answer = threading.Event(), threading.Event()
        server.options = ["--model", "openai/m", "--base-url", f"http://127.0.0.1:{server.server_address[1]}/v1"]
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.may_answer.set()
        server.shutdown()


@pytest.mark.model
def test_a_real_model_answers_from_its_tool_although_the_runtime_is_killed(start_demo):
    demo = start_demo("--json")
    output, remarks = demo.communicate()
    assert demo.returncode == 0, remarks
    first, second = json.loads(output)["runs"]
    assert (first["status"], second["status"]) == ("succeeded", "succeeded")
    assert first["app"] != second["app"]

    (write,) = first["tool_calls"]
    assert str(write["result"]["milliseconds"]) in first["output"].replace(",", "")
    assert first["killed_pid"]
    assert "takeover" in [span["kind"] for span in first["trace"]["spans"]]
    assert all(factor in second["output"] for factor in ("71", "839", "1471", "6857"))


def test_the_demo_fails_when_the_chosen_model_never_calls_the_tool(start_demo, toolless_model):
    toolless_model.may_answer.set()
    demo = start_demo(*toolless_model.options, "--api-key-env", "DEMO_KEY")
    output, remarks = demo.communicate()
    assert demo.returncode == 1
    assert "without calling its tool" in remarks
    assert "counted 0 calls" in output
    assert toolless_model.seen == ("openai/m", "Bearer sk-demo-key")


def test_ctrl_c_stops_the_demo_and_its_stack(start_demo, toolless_model):
    demo = start_demo(*toolless_model.options)
    assert toolless_model.asked.wait(200)
    demo.send_signal(signal.SIGINT)
    toolless_model.may_answer.set()
    _, remarks = demo.communicate()
    assert "Aborted" in remarks
    assert "Traceback" not in remarks


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--model", "llama3.2"], "ollama/NAME"),
        (["--model", "ollama/"], "--model:"),
        (["--model", "openai/gpt-4o-mini"], "OPENAI_API_KEY is not set"),
        (["--model", "local/someone/huge"], "SURERUN_LOCAL_MODELS"),
        (["--base-url", "http://127.0.0.1/v1"], "needs --model"),
        (["--model", "m", "--base-url", "localhost"], "--base-url: write a URL"),
        (["--api-key-env", "KEY"], "needs --base-url"),
    ],
)
def test_a_choice_that_cannot_work_is_refused_before_anything_starts(arguments, remedy):
    result = CliRunner().invoke(main, ["demo", *arguments], env={"OPENAI_API_KEY": None})
    assert result.exit_code == 2
    assert remedy in result.stderr


def test_ollama_needs_only_a_name():
    model = choose_model("ollama/llama3.2:1b", None, None)
    assert (model.model, model.base_url, model.api_key_env) == ("llama3.2:1b", "http://127.0.0.1:11434/v1", None)
