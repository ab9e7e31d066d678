import asyncio
import json

import aiohttp
import psutil
import pytest

from surerun_kernel.definitions.models import Model
from surerun_kernel.definitions.tools import ToolSpec
from surerun_kernel.errors import Invalid
from surerun_model_gateway.providers.abstract import Prompt, ProviderError, encode_tools
from surerun_model_gateway.providers.local import Local, LocalSettings, Servers
from surerun_model_gateway.providers.local.convert import convert

SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WEATHER = ToolSpec(
    name="get_weather",
    description="Get the weather in a city.",
    parameters={"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)


def engines():
    return [child for child in psutil.Process().children() if child.name() == "llama-server"]


@pytest.fixture
async def local():
    provider = Local(Servers(LocalSettings(), secret=""))
    yield provider
    await provider.close()
    assert not engines()


async def ask(local, messages, tools=(), model=SMALL, limit=60, **parameters):
    spec, live = Model(name="small", provider="local", model=model, parameters={"temperature": 0, **parameters}), []
    offered = json.dumps(encode_tools(tools)).encode() if tools else b""
    completion = await local.complete(
        Prompt(spec, spec, None, json.dumps(messages).encode(), offered, limit), live.append
    )
    return json.loads(completion.message), "".join(live), completion


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("model", ["someone/huge-model", "/tmp/weights", "../weights", f"{SMALL}@main"])
async def test_only_models_on_the_operators_list_are_fetched(local, model, tmp_path, monkeypatch):
    monkeypatch.setenv("SURERUN_CACHE", str(tmp_path))
    with pytest.raises(ProviderError, match="SURERUN_LOCAL_MODELS") as raised:
        await ask(local, user("Hi"), model=model)
    assert (raised.value.code, raised.value.retryable) == ("model_not_allowed", False)
    assert not list(tmp_path.iterdir())


async def test_a_parameter_cannot_lift_the_output_limit(local):
    with pytest.raises(ProviderError, match="n_predict"):
        await ask(local, user("Hi"), n_predict=-1)


async def test_a_failed_preparation_gives_its_cause_and_remedy(local, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SURERUN_CACHE", str(tmp_path / "file"))
    with pytest.raises(ProviderError, match="SURERUN_CACHE") as raised:
        await ask(local, user("Hi"))
    assert (raised.value.retryable, raised.value.maybe_billed) == (True, False)


def test_another_architecture_is_refused_instead_of_answering_nonsense(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(Invalid, match="provider: openai"):
        convert(tmp_path, tmp_path / "model.gguf")


@pytest.mark.model
async def test_a_real_model_calls_a_tool_and_answers_from_its_result(local):
    messages = [{"role": "system", "content": "You answer questions by calling tools."}]
    messages += user("What is the weather in Paris?")
    message, live, _ = await ask(local, messages, [WEATHER])
    (call,) = message["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("get_weather", {"city": "Paris"})
    assert not live
    assert not message["content"]

    result = {"role": "tool", "tool_call_id": call["id"], "content": '{"temperature_c": 17}'}
    message, live, _ = await ask(local, [*messages, message, result], [WEATHER])
    assert "17" in message["content"]
    assert live
    assert message["content"].startswith(live)


@pytest.mark.model
async def test_one_private_engine_serves_all_calls_and_comes_back_after_dying(local, monkeypatch, caplog):
    monkeypatch.setenv("SURERUN_SERVICE_TOKEN", "secret")
    counting = user("Count from one to fifty.")
    for _, _, completion in await asyncio.gather(ask(local, counting, limit=3), ask(local, counting, limit=3)):
        assert (completion.finish_reason, completion.tokens.output) == ("length", 3)

    (engine,) = engines()
    assert "secret" not in engine.environ().values()
    assert engine.environ()["LLAMA_API_KEY"] not in " ".join(engine.cmdline())
    (address,) = {each.laddr for each in engine.net_connections() if each.status == "LISTEN"}
    assert address.ip == "127.0.0.1"
    async with aiohttp.request("POST", f"http://127.0.0.1:{address.port}/v1/chat/completions", json={}) as response:
        assert response.status == 401

    with pytest.raises(ProviderError) as raised:
        await ask(local, user("1 " * 9000))
    assert raised.value.code == "context_too_long"

    engine.kill()
    while "restarts it" not in caplog.text:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    message, _, _ = await ask(local, user("What is the capital of France?"), limit=12)
    assert "Paris" in message["content"]
