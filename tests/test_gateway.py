"""The public endpoints, called with the official clients, in front of a provider that speaks both formats."""

import asyncio
import base64
import json
import struct
from decimal import Decimal

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web
from pydantic import BaseModel

from surerun_harness.scripted import budget, definitions
from surerun_harness.waiting import eventually

pytestmark = pytest.mark.profile("embedded")

SECRET = "sk-provider-0123456789"
PRICE = {"input_per_million": 1, "output_per_million": 4, "cached_input_per_million": "0.5"}
COST = Decimal(6 * 1 + 4 * Decimal("0.5") + 5 * 4) / 10**6
HI = [{"role": "user", "content": "Hi"}]
PICTURE = "data:image/png;base64,aW1n"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ANSWER, ARGUMENTS = '{"city":"Zürich"}', '{"city":"Bern"}'
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
FIRST_TURN = [
    {"type": "redacted_thinking", "data": "hidden"},
    {"type": "text", "text": "Looking."},
    THOUGHT,
    {"type": "tool_use", "id": "t1", "name": "weather", "input": json.loads(ARGUMENTS)},
]


class Place(BaseModel):
    city: str


def halves(text):
    return text[:2], text[2:]


def openai_answer(calls, stream):
    head = {"id": "c1", "created": 1, "model": "real"}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    usage["prompt_tokens_details"] = {"cached_tokens": 4}
    call = {"id": "t1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    call["extra_content"] = {"signature": "signed"}
    message = (
        {"reasoning_content": "Hm.", "content": "Looking.", "tool_calls": [call]} if calls else {"content": ANSWER}
    )
    finish = "tool_calls" if calls else "stop"
    if not stream:
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
    deltas = [{"role": "assistant"}]
    deltas += [{name: half} for name in ("reasoning_content", "content") for half in halves(message.get(name, ""))]
    deltas += [{"tool_calls": [{"index": 0, **call}]}] * calls
    choices = [[{"index": 0, "delta": delta}] for delta in deltas] + [
        [{"index": 0, "delta": {}, "finish_reason": finish}]
    ]
    chunks = [*({"choices": each} for each in choices), {"choices": [], "usage": usage}]
    events = [f"data: {json.dumps({**head, 'object': 'chat.completion.chunk', **chunk})}\n\n" for chunk in chunks]
    return [*events, "data: [DONE]\n\n"]


def anthropic_answer(calls, stream):
    usage = {"input_tokens": 6, "cache_read_input_tokens": 4, "output_tokens": 5}
    message = {"id": "m1", "type": "message", "role": "assistant", "model": "real", "content": [], "usage": usage}
    blocks, ending = (FIRST_TURN, "tool_use") if calls else ([{"type": "text", "text": ANSWER}], "end_turn")
    if not stream:
        return message | {"content": blocks, "stop_reason": ending}
    events = [{"type": "message_start", "message": message | {"usage": usage | {"output_tokens": 1}}}]
    for index, block in enumerate(blocks):
        names = [name for name in ("text", "thinking", "signature") if name in block]
        empty, deltas = dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
        if "input" in block:
            empty, deltas = (
                {"input": {}},
                [{"type": "input_json_delta", "partial_json": it} for it in halves(ARGUMENTS)],
            )
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": ending}, "usage": {"output_tokens": 5}})
    return [f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in [*events, {"type": "message_stop"}]]


class Provider:
    """Calls a tool when it is offered one, and answers once it has. `send` writes a stream's events."""

    def __init__(self):
        self.asked, self.headers, self.sent, self.refusals = [], [], b"", []

    async def send(self, response, events):
        for event in events:
            await response.write(event)

    async def handle(self, request):
        self.asked.append(asked := await request.json())
        self.headers.append(request.headers)
        if self.refusals:
            status, said = self.refusals.pop()
            return web.json_response({"error": {"message": said}}, status=status, headers={"Retry-After": "7"})
        if request.path == "/v1/embeddings":
            data = [{"object": "embedding", "index": 0, "embedding": base64.b64encode(struct.pack("f", 0.5)).decode()}]
            return web.json_response({"object": "list", "data": data, "usage": {"prompt_tokens": 3, "total_tokens": 3}})
        answer_of = {"/v1/chat/completions": openai_answer, "/v1/messages": anthropic_answer}[request.path]
        calls = "tools" in asked and all(message["role"] != "assistant" for message in asked["messages"])
        answer = answer_of(calls, asked.get("stream"))
        self.sent = ("".join(answer) if asked.get("stream") else json.dumps(answer, indent=1)).encode()
        if not asked.get("stream"):
            return web.Response(body=self.sent, content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Account": "private"})
        await response.prepare(request)
        await self.send(response, [event.encode() for event in answer])
        return response


@pytest.fixture
async def provider(tenant, monkeypatch):
    provider = Provider()
    runner = web.ServerRunner(web.Server(provider.handle), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("PROVIDER_KEY", SECRET)
    shared = {"kind": "Model", "model": "real", "api_key_env": "PROVIDER_KEY", "price": PRICE}
    shared["base_url"] = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    provider.models = [{**shared, "name": it, "provider": it} for it in ("openai", "anthropic")]
    await tenant.client.apply(definitions(*provider.models))
    yield provider
    await runner.cleanup()


@pytest.fixture
def options(cluster, tenant):
    return {"base_url": cluster.connection.gateways[0], "api_key": tenant.key, "max_retries": 0}


@pytest.fixture
async def gpt(options):
    async with openai.AsyncOpenAI(**options) as client:
        yield client


@pytest.fixture
async def claude(options):
    async with anthropic.AsyncAnthropic(**options) as client:
        yield client


@pytest.fixture
async def raw(cluster, tenant):
    headers = {"Authorization": f"Bearer {tenant.key}"}
    async with aiohttp.ClientSession(f"{cluster.connection.gateways[0]}/", headers=headers) as session:
        yield session


async def spends(client, amount):
    async def settled():
        usage = await client.usage()
        return (usage.spent_usd, usage.pending_usd) == (amount, 0)

    await eventually(settled, f"${amount} to be spent")


async def by_chat(gpt, claude, model, stream):
    async def ask(**request):
        if not stream:
            return await gpt.chat.completions.parse(model=model, **request)
        async with gpt.chat.completions.stream(
            model=model, stream_options={"include_usage": True}, **request
        ) as events:
            return await events.get_final_completion()

    picture = {"type": "image_url", "image_url": {"url": PICTURE}}
    history = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [picture]}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
    first = await ask(messages=history, tools=tools, reasoning_effort="low")
    said, (call,) = first.choices[0].message, first.choices[0].message.tool_calls
    assert (said.reasoning_content, said.content, first.choices[0].finish_reason) == ("Hm.", "Looking.", "tool_calls")
    assert (call.function.name, call.function.parsed_arguments) == ("weather", {"city": "Bern"})
    assert (first.usage.prompt_tokens, first.usage.prompt_tokens_details.cached_tokens) == (10, 4)
    history += [said, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    return (await ask(messages=history, tools=tools, response_format=Place)).choices[0].message.parsed


async def by_responses(gpt, claude, model, stream):
    async def ask(**request):
        if not stream:
            return await gpt.responses.parse(model=model, instructions="Be brief.", **request)
        async with gpt.responses.stream(model=model, instructions="Be brief.", **request) as events:
            live = [event.delta async for event in events if event.type == "response.output_text.delta"]
            assert "".join(live) == (await events.get_final_response()).output_text
            return await events.get_final_response()

    history = [{"role": "user", "content": [{"type": "input_image", "image_url": PICTURE}]}]
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}]
    first = await ask(input=history, tools=tools, reasoning={"effort": "low"})
    (call,) = (item for item in first.output if item.type == "function_call")
    assert [part.text for item in first.output if item.type == "reasoning" for part in item.summary] == ["Hm."]
    assert (first.output_text, call.name, call.parsed_arguments) == ("Looking.", "weather", {"city": "Bern"})
    assert (first.usage.input_tokens, first.usage.input_tokens_details.cached_tokens) == (10, 4)
    history += [*first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}]
    return (await ask(input=history, tools=tools, text_format=Place)).output_parsed


async def by_messages(gpt, claude, model, stream):
    async def ask(**request):
        if not stream:
            return await claude.messages.parse(model=model, max_tokens=2000, system="Be brief.", **request)
        async with claude.messages.stream(model=model, max_tokens=2000, system="Be brief.", **request) as events:
            return await events.get_final_message()

    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aW1n"}}
    history = [{"role": "user", "content": [picture]}]
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    first = await ask(messages=history, tools=tools, thinking={"type": "adaptive"}, output_config={"effort": "low"})
    of = {block.type: block for block in reversed(first.content)}
    assert (of["thinking"].thinking, of["text"].text, first.stop_reason) == ("Hm.", "Looking.", "tool_use")
    assert (of["tool_use"].name, of["tool_use"].input) == ("weather", {"city": "Bern"})
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (6, 4)
    result = {"type": "tool_result", "tool_use_id": of["tool_use"].id, "content": "Sunny"}
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    return (await ask(messages=history, tools=tools, output_format=Place)).parsed_output


def check_openai_requests(first, second):
    assert (first["reasoning_effort"], first["tools"][0]["function"]["parameters"]) == ("low", SCHEMA)
    assert second["response_format"]["json_schema"]["schema"]["required"] == ["city"]
    system, user, said, result = second["messages"]
    assert (system["content"], user["content"][0]["image_url"]["url"]) == ("Be brief.", PICTURE)
    assert (said["reasoning_content"], said["tool_calls"][0]["extra_content"]) == ("Hm.", {"signature": "signed"})
    assert result == {"role": "tool", "tool_call_id": "t1", "content": "Sunny"}


def check_anthropic_requests(first, second):
    assert (first["thinking"], first["output_config"]) == ({"type": "adaptive"}, {"effort": "low"})
    assert (first["tools"][0]["input_schema"], "Be brief." in str(first["system"])) == (SCHEMA, True)
    assert second["output_config"]["format"]["schema"]["required"] == ["city"]
    user, said, result = second["messages"]
    assert user["content"][0]["source"] == {"type": "base64", "media_type": "image/png", "data": "aW1n"}
    assert [{name: value for name, value in block.items() if value} for block in said["content"]] == FIRST_TURN
    assert (result["content"][0]["tool_use_id"], "Sunny" in str(result)) == ("t1", True)


@pytest.mark.parametrize("converse", [by_chat, by_responses, by_messages])
async def test_a_client_uses_tools_images_reasoning_and_structured_output_on_either_provider(
    provider, client, gpt, claude, converse
):
    for model, check in (("openai", check_openai_requests), ("anthropic", check_anthropic_requests)):
        for stream in (False, True):
            assert await converse(gpt, claude, model, stream) == Place(city="Zürich")
            check(*provider.asked[-2:])
    await spends(client, 8 * COST)


@pytest.mark.parametrize(("model", "path"), [("openai", "chat/completions"), ("anthropic", "messages")])
async def test_matching_formats_pass_bytes_through_and_no_header_crosses_unlisted(provider, tenant, raw, model, path):
    request = {"model": model, "max_tokens": 9, "messages": HI, "novel": [1]}
    headers = {"Cookie": "a=b", "OpenAI-Organization": "other", "anthropic-beta": "new"}
    for streamed in ({}, {"stream": True, "stream_options": {"include_usage": True}}):
        async with raw.post(path, json=request | streamed, headers=headers) as response:
            assert await response.read() == provider.sent
            assert "X-Account" not in response.headers
        assert provider.asked[-1] == request | streamed | {"model": "real"}
    seen = provider.headers[-1]
    assert (SECRET in str(seen), tenant.key in str(seen)) == (True, False)
    assert [name for name in headers if name in seen] == (["anthropic-beta"] if model == "anthropic" else [])


async def test_usage_that_the_client_did_not_ask_for_is_billed_but_not_sent(provider, client, gpt):
    for model in ("openai", "anthropic"):
        chunks = [chunk async for chunk in await gpt.chat.completions.create(model=model, messages=HI, stream=True)]
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    await spends(client, 2 * COST)


@pytest.mark.parametrize(
    "ending", [b"", b'event: error\ndata: {"error": {"message": "Bad key %b"}}\n\n' % SECRET.encode()]
)
async def test_a_stream_that_breaks_is_an_error_in_every_format(provider, gpt, claude, ending):
    async def send(response, events):
        await response.write(b"".join(events[:-3]) + events[-3][:20] * (not ending))
        await heard.wait()
        await response.write(ending)

    async def listen(opening):
        heard.clear()
        async for _ in await opening:
            heard.set()

    provider.send, heard = send, asyncio.Event()
    for model in ("openai", "anthropic"):
        for opening in (
            gpt.chat.completions.create(model=model, messages=HI, stream=True),
            gpt.responses.create(model=model, input="Hi", stream=True),
            claude.messages.create(model=model, max_tokens=9, messages=HI, stream=True),
        ):
            with pytest.raises(
                (openai.APIError, anthropic.APIError), match="Bad key" if ending else "incomplete"
            ) as it:
                await listen(opening)
            assert heard.is_set()
            assert SECRET not in str(it.value)


async def test_a_slow_client_holds_the_provider_back_and_one_that_leaves_is_billed_exactly(provider, client, raw):
    async def send(response, events):
        await response.write(b"".join(events[:-1]))
        for _ in range(48 << 4):
            writing = asyncio.ensure_future(response.write(b": %b\n\n" % (b"." * 65536)))
            if not (await asyncio.wait([writing], timeout=0.5))[0]:
                held_back.set()
            await writing
        await response.write(events[-1])

    provider.send, held_back = send, asyncio.Event()
    response = await raw.post("chat/completions", json={"model": "openai", "messages": HI, "stream": True})
    await asyncio.wait_for(held_back.wait(), 20)
    response.close()
    await spends(client, COST)


async def test_models_are_listed_and_embeddings_are_billed(provider, client, gpt, claude, options):
    async with anthropic.AsyncAnthropic(**options | {"base_url": options["base_url"].removesuffix("/v1")}) as bare:
        for each in (gpt, claude, bare):
            assert [model.id async for model in each.models.list()] == ["anthropic", "openai"]
            assert (await each.models.retrieve("openai")).id == "openai"
    answer = await gpt.embeddings.with_raw_response.create(model="openai", input=["Hi"])
    assert (answer.parse().data[0].embedding, answer.headers["x-surerun-cost-usd"]) == ([0.5], "0.000003")
    with pytest.raises(openai.BadRequestError, match="no embeddings"):
        await gpt.embeddings.create(model="anthropic", input="Hi")
    await spends(client, Decimal("0.000003"))


async def test_refusals_come_in_each_clients_own_form(provider, client, gpt, claude):
    async def refused(model="openai", **options):
        with pytest.raises(openai.APIStatusError) as first:
            await gpt.with_options(**options).chat.completions.create(model=model, messages=HI, stream=True)
        with pytest.raises(anthropic.APIStatusError) as second:
            await claude.with_options(**options).messages.create(model=model, max_tokens=9, messages=HI)
        assert first.value.status_code == second.value.status_code
        assert SECRET not in f"{first.value}{second.value}"
        return first.value.status_code, first.value.code, second.value.body["error"]["type"]

    assert await refused(api_key="wrong") == (401, "unauthenticated", "authentication_error")
    assert await refused("absent") == (404, "model_not_found", "not_found_error")
    provider.refusals = [(400, "prompt is too long")] * 2
    assert await refused() == (400, "context_length_exceeded", "invalid_request_error")
    provider.refusals = [(401, f"Incorrect API key {SECRET}")] * 2
    assert await refused("anthropic") == (502, "provider_auth", "api_error")
    provider.refusals = [(429, "Slow down")] * 2
    assert await refused() == (429, "provider_rate_limited", "rate_limit_error")
    await client.apply(definitions(budget("0.000001")))
    assert await refused() == (402, "budget_exceeded", "billing_error")


async def test_a_request_that_cannot_be_served_is_refused_by_name_before_it_reaches_a_provider(provider, raw):
    for path, model, fields, named in [
        ("responses", "openai", {"input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", "openai", {"input": "Hi", "tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", "openai", {"input": [{"id": "msg_1"}]}, "item_reference"),
        ("messages", "openai", {"messages": HI, "tools": [{"type": "web_search_20250305"}]}, "web_search"),
        ("messages", "openai", {"messages": [{"role": "user"}]}, "content"),
        ("chat/completions", "anthropic", {"messages": HI, "n": 2}, "`n`"),
        ("chat/completions", "openai", {"messages": HI, "max_tokens": -1}, "max_tokens"),
        ("chat/completions", "openai", {"messages": HI, "models": ["dearer"]}, "models"),
        ("chat/completions", "openai", {"messages": [7]}, "shape"),
    ]:
        async with raw.post(path, json={"model": model, **fields}) as response:
            assert (response.status, named in (await response.json())["error"]["message"]) == (400, True), named
    async with raw.post("messages", data=b"{}", headers={"Content-Length": str(33 << 20)}) as response:
        assert (response.status, (await response.json())["error"]["type"]) == (413, "request_too_large")
    assert provider.asked == []


async def test_a_conversation_falls_back_to_the_other_provider_without_its_thinking(provider, client, raw):
    routed = provider.models[1] | {"fallbacks": ["openai"]}
    await client.apply(definitions(routed | {"name": "either"}))
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "Sunny"}
    history = [*HI, {"role": "assistant", "content": FIRST_TURN}, {"role": "user", "content": [result]}]
    provider.refusals = [(529, "Overloaded")]
    async with raw.post("messages", json={"model": "either", "max_tokens": 9, "messages": history}) as response:
        assert (await response.json())["content"] == [{"type": "text", "text": ANSWER}]
        assert response.headers["x-surerun-model"] == "openai"
    assert ["signed" in str(asked) for asked in provider.asked] == [True, False]
    await spends(client, COST)


async def test_a_run_on_anthropic_gets_its_thinking_back_in_place(provider, client, backends):
    weather = backends.tool("weather")
    app = {"kind": "App", "name": "app", "model": "anthropic", "prompt": "Be brief.", "tools": ["weather"]}
    await client.apply(definitions(weather, app))
    run = await client.run("app", "Hi")
    assert (run.output, run.usage.cost_usd) == (ANSWER, 2 * COST)
    assert provider.asked[1]["messages"][1] == {"role": "assistant", "content": FIRST_TURN}
