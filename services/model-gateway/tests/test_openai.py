import asyncio
import json
import socket
from base64 import b64encode
from urllib.parse import quote_plus

import pytest
from aiohttp import web

from surerun_kernel.definitions.models import Model
from surerun_kernel.gateway.egress import AllowList, open_session
from surerun_model_gateway.providers.abstract import Prompt, ProviderError, Tokens
from surerun_model_gateway.providers.anthropic import Anthropic
from surerun_model_gateway.providers.openai import OpenAI

KEY = "sk-test-0123456789abcdef"
MESSAGES = b'[{"role": "user",   "content": "Hi"}]'
DONE = b"data: [DONE]\n\n"


def text(content):
    return b"data: %b\n\n" % json.dumps({"choices": [{"index": 0, "delta": {"content": content}}]}).encode()


async def hello(request):
    return web.Response(body=text("Hello") + DONE)


async def stream(request, first, headers=None):
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)
    await response.write(first)
    return response


class Bench:
    """A provider, and a server whose `answer` each test sets."""

    def __init__(self, http):
        self.provider, self.answer = OpenAI(http), hello
        self.requests, self.bodies, self.peers, self.live = [], [], set(), asyncio.Queue()

    async def handle(self, request):
        self.requests.append(request)
        self.peers.add(request.transport.get_extra_info("peername"))
        self.bodies.append(await request.read())
        return await self.answer(request)

    async def ask(self, tools=b"", key=KEY, messages=MESSAGES, **fields):
        model = Model(**{"name": "fast", "model": "m-1", "base_url": self.url, **fields})
        return await self.provider.complete(Prompt(model, model, key, messages, tools, 77), self.live.put_nowait)

    async def failure(self, **fields):
        with pytest.raises(ProviderError, match="Model `fast`") as raised:
            await self.ask(**fields)
        return raised.value


@pytest.fixture
async def bench():
    async with open_session(AllowList(["loopback"])) as http:
        bench = Bench(http)
        runner = web.ServerRunner(web.Server(bench.handle, handler_cancellation=True))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        bench.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        yield bench
        await runner.cleanup()


async def test_a_request_asks_for_a_bounded_stream_with_usage(bench):
    await bench.ask(b'[{"type": "function"}]', base_url=f"{bench.url}/?version=2", parameters={"temperature": 0})
    assert bench.requests[0].path_qs == "/v1/chat/completions?version=2"
    assert bench.requests[0].headers["Authorization"] == f"Bearer {KEY}"
    assert MESSAGES in bench.bodies[0]
    assert json.loads(bench.bodies[0]) == {
        "model": "m-1",
        "temperature": 0,
        "max_tokens": 77,
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [{"type": "function"}],
        "messages": json.loads(MESSAGES),
    }


async def test_a_server_that_refuses_max_tokens_gets_the_limit_in_its_own_field_from_then_on(bench):
    async def answer(request):
        if "max_tokens" in await request.json():
            said = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
            return web.json_response({"error": {"message": said}}, status=400)
        return await hello(request)

    bench.answer = answer
    await bench.ask()
    await bench.ask()
    assert [json.loads(body).get("max_completion_tokens") for body in bench.bodies] == [None, 77, 77]


async def test_reasoning_is_kept_from_a_server_that_cannot_read_it(bench):
    async def answer(request):
        if b"reasoning_content" in bench.bodies[-1]:
            return web.json_response({"error": {"message": "property 'reasoning_content' is unsupported"}}, status=400)
        return await hello(request)

    bench.answer, said = answer, {"role": "assistant", "content": "Hi"}
    await bench.ask(messages=json.dumps([said | {"thinking_blocks": [{"type": "thinking"}]}]).encode())
    await bench.ask(messages=json.dumps([said | {"reasoning_content": "Hm"}]).encode())
    assert [json.loads(body)["messages"] == [said] for body in bench.bodies] == [True, False, True]


@pytest.mark.parametrize(
    ("refused", "said", "asks"),
    [
        (b"signed", "Invalid `signature` in `thinking` block. The block is bound to a different conversation.", 4),
        (b"adaptive", "adaptive thinking is not supported on this model", 3),
    ],
)
async def test_anthropic_is_asked_again_without_the_thinking_that_it_refuses(bench, refused, said, asks):
    async def answer(request):
        if refused in bench.bodies[-1]:
            return web.json_response({"type": "error", "error": {"message": said}}, status=400)
        return web.json_response({"type": "message", "content": [{"type": "text", "text": "Hello"}]})

    bench.provider, bench.answer = Anthropic(bench.provider._http), answer
    turn = {"role": "assistant", "content": "Hi", "thinking_blocks": [{"type": "thinking", "signature": "signed"}]}
    for _ in range(2):
        completion = await bench.ask(
            messages=json.dumps([turn]).encode(), parameters={"thinking": {"type": "adaptive"}}
        )
        assert json.loads(completion.message)["content"] == "Hello"
    assert (len(bench.requests), bench.requests[0].path, bench.requests[0].headers["x-api-key"]) == (
        asks,
        "/v1/messages",
        KEY,
    )


async def test_text_is_live_until_the_chunk_that_ends_the_stream(bench):
    async def answer(request):
        response = await stream(request, text("a") + text("b"))
        seen.append(await bench.live.get())
        await response.write_eof(text("c") + DONE)
        return response

    bench.answer, seen = answer, []
    assert json.loads((await bench.ask()).message)["content"] == "abc"
    assert seen == ["ab"]
    assert bench.live.empty()


async def test_a_server_may_ignore_the_wish_for_a_stream(bench):
    async def answer(request):
        choice = {"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "length"}
        return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 4, "completion_tokens": 1}})

    bench.answer = answer
    completion = await bench.ask()
    assert json.loads(completion.message) == {"role": "assistant", "content": "Hi"}
    assert (completion.finish_reason, completion.tokens) == ("length", Tokens(4, 1))


@pytest.mark.parametrize(("server", "connections"), [("any", 1), ("llama.cpp", 3)])
async def test_connections_are_reused_unless_the_server_is_known_to_hang_up(bench, server, connections):
    async def answer(request):
        response = await stream(request, text("a"), {"Server": server})
        await bench.live.get()
        await response.write(DONE)
        return response

    bench.answer = answer
    for _ in range(3):
        await bench.ask()
    assert len(bench.peers) == connections


async def test_a_server_that_stays_on_the_line_after_the_end_marker_does_not_hold_the_answer(bench):
    async def answer(request):
        await stream(request, text("a") + DONE)
        await asyncio.Future()

    bench.answer = answer
    assert json.loads((await bench.ask()).message)["content"] == "a"


@pytest.mark.parametrize(
    ("status", "said", "code", "retryable"),
    [
        (401, f"Incorrect API key provided: {KEY}", "provider_auth", False),
        (400, f"API key not valid: {KEY[:10]}***cdef", "provider_auth", False),
        (429, "Slow down", "provider_rate_limited", True),
        (429, "insufficient_quota", "provider_quota", False),
        (400, "This model's maximum context length is 8192 tokens", "context_too_long", False),
        (400, "\x1b[2J\0\ud800" + "x" * 200_000, "provider_rejected", False),
        (404, "No such model", "provider_rejected", False),
        (503, "Overloaded", "provider_error", True),
        (307, "", "provider_rejected", False),
    ],
    ids=lambda value: ascii(value)[:20],
)
async def test_a_refusal_is_classified_and_quoted_safely(bench, status, said, code, retryable):
    async def answer(request):
        headers = {"Retry-After": "7", "Location": "/elsewhere"}
        return web.json_response({"error": {"message": said}}, status=status, headers=headers)

    bench.answer = answer
    error = await bench.failure()
    assert (error.code, error.retryable, error.maybe_billed, len(bench.requests)) == (code, retryable, False, 1)
    assert error.retry_after == 7 or not retryable
    assert str(error).isprintable()
    assert len(str(error)) < 700
    assert KEY[:8] not in str(error)


@pytest.mark.parametrize(
    "spell",
    [quote_plus, lambda key: key.replace("/", "\\/"), lambda key: b64encode(f"Bearer {key}".encode()).decode()],
    ids=["url", "json", "base64"],
)
async def test_a_key_is_removed_from_a_refusal_however_it_is_spelt(bench, spell):
    key = "ab/c+0123456789abcdef"

    async def answer(request):
        return web.json_response({"error": {"message": f"Got {spell(key)}"}}, status=401)

    bench.answer = answer
    said = str(await bench.failure(key=f"{key}\n"))
    assert "[credential]" in said
    assert spell(key)[-16:-4] not in said


@pytest.mark.parametrize(
    ("ending", "code"),
    [("clean", "stream_cut"), ("reset", "stream_cut"), ("silence", "provider_timeout"), ("error", "provider_error")],
)
async def test_a_broken_stream_keeps_what_had_arrived_and_may_be_billed(bench, ending, code):
    async def answer(request):
        response = await stream(request, text("So far"))
        await bench.live.get()
        if ending == "reset":
            request.transport.abort()
        elif ending == "silence":
            await asyncio.Future()
        elif ending == "error":
            await response.write(b'data: {"error": {"message": "Overloaded"}}\n\n' + DONE)
        return response

    bench.answer = answer
    error = await bench.failure(timeout=1 if ending == "silence" else 60)
    assert (error.code, error.retryable, error.maybe_billed) == (code, True, True)
    assert json.loads(error.partial)["content"] == "So far"


async def test_a_server_that_is_down_is_named_and_bills_nothing(bench):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        error = await bench.failure(base_url=f"http://{address}/v1")
    assert (error.code, error.retryable, error.maybe_billed) == ("provider_unreachable", True, False)
    assert address in str(error)


async def test_an_address_off_the_egress_list_is_never_contacted(bench):
    async with open_session(AllowList([])) as http:
        bench.provider = OpenAI(http)
        error = await bench.failure()
    assert (error.code, error.retryable, bench.requests) == ("address_forbidden", False, [])


async def test_a_key_cannot_add_a_header(bench):
    error = await bench.failure(key="abc\r\nX-Other: 1")
    assert (error.code, bench.requests) == ("provider_auth", [])
