"""Replicas on one real Ray, in a network that has only loopback wherever the machine allows one."""

import asyncio
import ipaddress
import json
import secrets
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import aiohttp
import psutil
import pytest
from pydantic import ValidationError

from surerun_harness.isolation import loopback_only
from surerun_harness.waiting import eventually
from surerun_kernel.errors import Unavailable
from surerun_model_gateway.providers.local import LocalSettings, Servers, prepare, servers, settings
from surerun_model_gateway.providers.local.serving.lease import Installation

TINY, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
OPERATOR = {"local_serving": "auto", "local_max_replicas": 1, "local_queue": 1, "ray_gpus": 4}
GATEWAY = f"""
import asyncio, sys
from surerun_model_gateway.providers.local import LocalSettings, Servers

async def serve():
    servers = Servers(LocalSettings(**{OPERATOR}), secret=sys.argv[1], kafka=True)
    print((await servers.address({TINY!r})).base_url, "ray" in sys.modules, flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(serve())
"""
STAND_IN = """
# A stand-in for vLLM, which uses no GPU. It records how it was started, has a worker, and answers the probe.
import http.server, json, os, subprocess, sys

class Probe(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        keyed = self.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}"
        self.send_response(200 if keyed and self.path == "/v1/models" else 401)
        self.end_headers()

worker = subprocess.Popen(["sleep", "600"])
with open(f"{sys.argv[0]}.{os.getpid()}.json", "w") as record:
    json.dump({"arguments": sys.argv[1:], "environment": dict(os.environ), "pids": [os.getpid(), worker.pid]}, record)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Probe).serve_forever()
"""


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


class Ray:
    """Started by a gateway in another process, whose descendants are therefore all of it."""

    def __init__(self, gateway, secret):
        self.secret = secret
        self.base_url, imported = gateway.stdout.readline().split()
        assert imported == "False"
        self._gateway = psutil.Process(gateway.pid)

    def processes(self, name=""):
        return [each for each in alive(self._gateway.children(recursive=True)) if each.name().startswith(name)]

    def listeners(self, name=""):
        found = [(each, held) for each in self.processes(name) for held in each.net_connections()]
        return [(each, held.laddr) for each, held in found if held.status == "LISTEN"]


@pytest.fixture(scope="module")
def ray():
    """Also checks that nothing is left once the last gateway has been killed."""
    prepare(TINY)
    secret, pipes = secrets.token_hex(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with loopback_only(), subprocess.Popen([sys.executable, "-c", GATEWAY, secret], text=True, **pipes) as gateway:
        yield (ray := Ray(gateway, secret))
        family = ray.processes()
        gateway.kill()
        gateway.wait()
        waiting = asyncio.new_event_loop()
        waiting.run_until_complete(eventually(lambda: not alive(family), "Ray to end"))
        waiting.close()
    assert not Installation(secret).folder.exists()


@pytest.fixture
def vllm(tmp_path):
    (path := tmp_path / "vllm").write_text(f"#!{sys.executable}{STAND_IN}")
    path.chmod(0o700)
    return path


@asynccontextmanager
async def gateway_with(operator, secret):
    """The local models of a gateway in the Kafka profile."""
    gateway = Servers(operator, secret=secret, kafka=True)
    try:
        yield gateway
    finally:
        await gateway.close()


def starts_of(vllm):
    return [json.loads(record.read_text()) for record in vllm.parent.glob("*.json")]


def call_without_a_token(port):
    """In another process, since gRPC's threads would stay in this network for the tests that follow."""
    method = "/ray.serve.ASGIService/HandleRequest"
    call = f"import grpc; grpc.insecure_channel('127.0.0.1:{port}').unary_unary('{method}')(b'', timeout=30)"
    return subprocess.run([sys.executable, "-c", call], capture_output=True, text=True).stderr


async def ask(address, key=None, tokens=12):
    body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    async with aiohttp.request(
        "POST",
        f"{address.base_url}/chat/completions",
        json=body | {"max_tokens": tokens, "stream": True},
        headers={"Authorization": f"Bearer {key or address.api_key}"},
    ) as response:
        return response.status, response.headers.get("Retry-After"), await response.text()


@pytest.mark.model
async def test_gateways_share_keyed_replicas_with_a_bounded_queue_which_come_back_when_killed(ray):
    async with gateway_with(LocalSettings(**OPERATOR), ray.secret) as second_gateway:
        address = await second_gateway.address(TINY)
        assert address.base_url == ray.base_url
        assert (await ask(address, key="a guess"))[0] == 401
        assert "Paris" in (await ask(address))[2]

        (engine,) = ray.processes("llama-server")
        engine.suspend()
        calls = [asyncio.create_task(ask(address)) for _ in range(4)]
        assert (await next(asyncio.as_completed(calls)))[:2] == (429, "1")
        engine.resume()
        assert {status for status, *_ in await asyncio.gather(*calls)} == {200, 429}

        engine.parent().kill()
        await eventually(lambda: not alive([engine]), "the engine to follow its replica")
        await eventually(lambda: ray.processes("llama-server"), "a new replica", seconds=120)
        assert "Paris" in (await ask(address))[2]

    for process, listening in ray.listeners():
        if not ipaddress.ip_address(listening.ip.removeprefix("::ffff:")).is_loopback:
            assert process.name().startswith("ray::ServeRep")
            assert "UNAUTHENTICATED" in call_without_a_token(listening.port)


@pytest.mark.model
async def test_on_an_existing_cluster_each_vllm_stand_in_gets_logical_gpus_of_its_own(ray, vllm):
    ((_, head),) = ray.listeners("gcs_server")
    operator = LocalSettings(
        local_serving="auto",
        ray_address=f"127.0.0.1:{head.port}",
        ray_token=Installation(ray.secret).derive("ray"),
        ray_serve_url=ray.base_url.rsplit("/", 2)[0],
        local_gpus=2,
        local_min_replicas=2,
        local_vllm=str(vllm),
        local_vllm_arguments="--max-model-len 4096",
    )
    async with gateway_with(operator, secrets.token_hex()) as gateway:
        await gateway.address(LARGER)

    first, second = starts = starts_of(vllm)
    devices = [start["environment"]["CUDA_VISIBLE_DEVICES"].split(",") for start in starts]
    assert (list(map(len, devices)), sorted(devices[0] + devices[1])) == ([2, 2], ["0", "1", "2", "3"])
    arguments, environment = " ".join(first["arguments"]), first["environment"]
    assert arguments.startswith(f"serve {LARGER} --revision 31b70e2e")
    assert "--host 127.0.0.1 " in arguments
    assert "--tensor-parallel-size 2 --distributed-executor-backend mp --max-num-seqs 32 " in arguments
    assert arguments.endswith("--enable-auto-tool-choice --max-model-len 4096")
    assert environment["VLLM_API_KEY"] not in (*first["arguments"], second["environment"]["VLLM_API_KEY"])
    assert (environment["VLLM_NO_USAGE_STATS"], "RAY_AUTH_TOKEN" in environment) == ("1", False)

    async with gateway_with(LocalSettings(**OPERATOR, local_gpus=1), ray.secret) as gateway:
        with pytest.raises(Unavailable, match="SURERUN_RAY_GPUS"):
            await gateway.address(LARGER)

    engine, worker = map(psutil.Process, first["pids"])
    engine.parent().kill()
    await eventually(lambda: not alive([engine, worker]), "the engine and its worker to follow their replica")


async def test_without_ray_the_kafka_profile_says_so_and_runs_one_engine(vllm, monkeypatch, caplog):
    monkeypatch.setattr(servers, "find_spec", lambda _: None)
    operator = LocalSettings(local_serving="auto", local_gpus=1, local_vllm=str(vllm))
    async with gateway_with(operator, "") as gateway:
        await gateway.address(LARGER)
        (start,) = starts_of(vllm)
        engine, worker = map(psutil.Process, start["pids"])
        assert engine.parent() == psutil.Process()
    assert "surerun[ray]" in caplog.text
    await eventually(lambda: not alive([engine, worker]))


async def test_an_engine_that_is_not_installed_is_named_with_its_setting(tmp_path):
    async with gateway_with(LocalSettings(local_gpus=1, local_vllm=str(tmp_path / "absent")), "") as gateway:
        with pytest.raises(Unavailable, match=r"(?s)absent.*SURERUN_LOCAL_VLLM"):
            await gateway.address(LARGER)


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"local_serving": "ray"}, r"surerun\[ray\]"),
        ({"local_serving": "auto", "ray_address": "127.0.0.1:6379"}, r"surerun\[ray\]"),
        ({"local_min_replicas": 3}, "SURERUN_LOCAL_MIN_REPLICAS"),
        ({"local_gpus": 2, "ray_gpus": 1}, "SURERUN_LOCAL_GPUS"),
        ({"local_vllm_arguments": "--seed '1"}, "quotation"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_the_start(given, remedy, monkeypatch):
    monkeypatch.setattr(settings, "find_spec", lambda _: None)
    with pytest.raises(ValidationError, match=remedy):
        LocalSettings(**given)
