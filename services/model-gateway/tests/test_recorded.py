"""Real providers' traffic, judged by what the makers' own clients read from it."""

import json
import os
import random
from itertools import pairwise
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest

from surerun_kernel.definitions.models import Model
from surerun_model_gateway.formats.from_messages import from_messages
from surerun_model_gateway.formats.to_messages import to_messages
from surerun_model_gateway.providers import failures
from surerun_model_gateway.providers.abstract import Prompt, Tokens
from surerun_model_gateway.providers.anthropic_wire import MessagesDecoder
from surerun_model_gateway.providers.openai_wire import Decoder, Reported
from surerun_model_gateway.public.calls import CHAT, MESSAGES, RESPONSES
from surerun_model_gateway.public.relay import Relay

pytestmark = pytest.mark.skipif("SURERUN_TEST_DATA" not in os.environ, reason="SURERUN_TEST_DATA names no recordings")

FOLDER = Path(os.environ.get("SURERUN_TEST_DATA", ""), "provider-wire")
ERRORS = {
    ("anthropic-400", 1): ("provider_rejected", False, "effort level 'xhigh'"),
    ("anthropic-404", 1): ("provider_rejected", False, "claude-sonet-4-5"),
    ("openai-400", 1): ("provider_rejected", False, "400"),
    ("openai-404", 1): ("provider_rejected", False, "does not exist"),
    ("groq-400-tool-use-failed", 1): ("provider_error", True, "validation failed"),
    ("groq-stream-error-midway", 1): ("provider_error", True, "validation failed"),
    ("openrouter-429", 1): ("provider_rate_limited", True, "rate-limited"),
    ("openrouter-stream-error-midway", 1): ("provider_rejected", False, "Token limit reached"),
}


def exchanges():
    for exchange in map(json.loads, (FOLDER / "index.jsonl").read_text().splitlines()):
        form = CHAT if exchange["protocol"] == "openai-chat" else MESSAGES
        yield (exchange["case"], exchange["turn"]), exchange, form, (FOLDER / exchange["response"]).read_bytes()


async def relayed(wire, source, form, stream, seed):
    """What a client of `form` gets when the provider's bytes arrive in random pieces, and the completion."""
    sent, decoder = [], Decoder() if source is CHAT else MessagesDecoder()

    async def send(events):
        sent.append(events)

    request = {"stream": stream, "stream_options": {"include_usage": True}}
    relay = Relay(request, "m", decoder, form.writer, send, native=form is source)
    cuts = sorted(random.Random(seed).choices(range(len(wire)), k=4**seed - 1))
    for start, end in pairwise([0, *cuts, len(wire)]):
        await relay.hear(wire[start:end])
    completion = decoder.finish()
    return b"".join([*sent, relay.rest(completion.finish_reason, completion.tokens)]), completion


class Reader:
    """Gives an answer's text, calls, and input and output tokens."""

    def __init__(self):
        def answer(_):
            kind = "application/json" if self.wire.startswith(b"{") else "text/event-stream"
            return httpx2.Response(200, content=self.wire, headers={"Content-Type": kind})

        options = {"api_key": "none", "http_client": httpx2.Client(transport=httpx2.MockTransport(answer))}
        self.gpt, self.claude = openai.OpenAI(**options), anthropic.Anthropic(**options)

    def read(self, wire, form):
        self.wire, streamed = wire, not wire.startswith(b"{")
        return {CHAT: self.chat, MESSAGES: self.messages, RESPONSES: self.responses}[form](streamed)

    def chat(self, streamed):
        if streamed:
            with self.gpt.chat.completions.stream(model="m", messages=[]) as events:
                usage = [each.chunk.usage for each in events if each.type == "chunk" and each.chunk.usage][-1]
                answer = events.current_completion_snapshot
        else:
            answer = self.gpt.chat.completions.create(model="m", messages=[])
            usage = answer.usage
        said = answer.choices[0].message
        calls = [(call.function.name, parsed(call.function.arguments)) for call in said.tool_calls or ()]
        return said.content or said.refusal or "", calls, usage.prompt_tokens, usage.total_tokens - usage.prompt_tokens

    def messages(self, streamed):
        if streamed:
            with self.claude.messages.stream(model="m", max_tokens=1, messages=[]) as events:
                answer = events.get_final_message()
        else:
            answer = self.claude.messages.create(model="m", max_tokens=1, messages=[])
        text, usage = "".join(block.text for block in answer.content if block.type == "text"), answer.usage
        cut = answer.stop_reason == "max_tokens"
        calls = [(block.name, None if cut else block.input) for block in answer.content if block.type == "tool_use"]
        read = usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        return text, calls, read, usage.output_tokens

    def responses(self, streamed):
        if streamed:
            with self.gpt.responses.stream(model="m", input="") as events:
                answer = list(events)[-1].response
        else:
            answer = self.gpt.responses.create(model="m", input="")
        parts = [part for item in answer.output if item.type == "message" for part in item.content]
        text = "".join(part.text if part.type == "output_text" else part.refusal for part in parts)
        calls = [(item.name, parsed(item.arguments)) for item in answer.output if item.type == "function_call"]
        return text, calls, answer.usage.input_tokens, answer.usage.output_tokens


def parsed(arguments):
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return None


def without_thinking_lists(wire):
    """OpenAI's client cannot gather Mistral's content lists, which in this recording hold nothing but thinking."""
    return b"\n\n".join(event for event in wire.split(b"\n\n") if b'"content":[{"type":"thinking"' not in event)


async def test_every_recorded_answer_decodes_and_reads_the_same_in_every_format():
    reader, count = Reader(), 0
    for case, exchange, source, wire in exchanges():
        if case in ERRORS:
            continue
        count, stream, expected = count + 1, exchange["stream"], reader.read(without_thinking_lists(wire), source)
        for seed in range(6):
            passed, completion = await relayed(wire, source, source, stream, seed)
            assert passed.strip() == wire.strip(), case
            said = json.loads(completion.message)
            calls = [(it["function"]["name"], parsed(it["function"]["arguments"])) for it in said.get("tool_calls", ())]
            assert (said["content"] or "", calls, *completion.tokens[:2]) == expected, case
        for form in (CHAT, MESSAGES, RESPONSES):
            for wanted in {True, False} - ({stream} if form is source else set()):
                translated, _ = await relayed(wire, source, form, wanted, 3)
                assert reader.read(translated, form) == expected, (case, form.writer, wanted)
    assert count + len(ERRORS) == 57


async def test_every_recorded_error_is_classified_and_quoted():
    model = Model(name="m", model="m", base_url="http://127.0.0.1/v1")
    prompt = Prompt(model, model, None, b"[]", b"", 1)
    for case, exchange, source, wire in (each for each in exchanges() if each[0] in ERRORS):
        for seed in range(6):
            if exchange["status"] != 200:
                error = failures.from_response(prompt, exchange["status"], wire, 0)
            else:
                with pytest.raises(Reported) as reported:
                    await relayed(wire, source, source, True, seed)
                error = failures.from_exception(prompt, reported.value)
            assert (error.code, error.retryable, True) == (*ERRORS[case][:2], ERRORS[case][2] in str(error)), case


@pytest.mark.parametrize(
    ("name", "source", "tokens"),
    [("anthropic-prompt-cache/1", MESSAGES, Tokens(1114, 414, 1111)), ("openai-prompt-cache/2", CHAT, None)],
)
async def test_cached_tokens_are_counted_once(name, source, tokens):
    wire = (FOLDER / f"{name}.response.json").read_bytes()
    if tokens is None:
        usage = json.loads(wire)["usage"]
        tokens = Tokens(
            usage["prompt_tokens"], usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        )
    assert tokens.cached
    assert (await relayed(wire, source, source, False, 1))[1].tokens == tokens


async def test_a_turn_with_thinking_goes_back_as_anthropic_accepted_it():
    wire = (FOLDER / "anthropic-thinking-tool/1.response.json").read_bytes()
    accepted = json.loads((FOLDER / "anthropic-thinking-tool/2.request.json").read_bytes())["messages"][1]
    message = json.loads((await relayed(wire, MESSAGES, MESSAGES, False, 2))[1].message)
    assert to_messages({"messages": [message]})["messages"] == [accepted]
    assert "thinking" not in json.dumps(from_messages({"messages": [accepted]}))
