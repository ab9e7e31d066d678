import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surerun_kernel.definitions.models import Model
from surerun_model_gateway.calls import Demand, Refused, Target
from surerun_model_gateway.formats.from_messages import from_messages
from surerun_model_gateway.formats.messages import MessagesWriter
from surerun_model_gateway.formats.to_messages import to_messages
from surerun_model_gateway.providers.abstract import Tokens
from surerun_model_gateway.providers.anthropic_wire import MessagesDecoder
from surerun_model_gateway.providers.openai_wire import Cut, Decoder, Reported
from surerun_model_gateway.public.calls import CHAT, MESSAGES, RESPONSES, PublicCall
from surerun_model_gateway.public.relay import Relay

HI = [{"role": "user", "content": "Hi"}]
DONE = b"data: [DONE]\n\n"


def sse(*events):
    return b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)


def delta(finish=None, **fields):
    return sse({"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]})


def call(index, arguments, id=None, name=None):
    return delta(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}])


def as_messages(*chunks):
    decoder = Decoder()
    writer, wire = MessagesWriter({"stream": True}, "m", decoder), b""
    for chunk in chunks:
        decoder.feed(chunk)
        wire += writer.so_far()
    wire += writer.end(decoder.finish().finish_reason, Tokens(1, 1))
    return [json.loads(line[6:]) for line in wire.splitlines() if line.startswith(b"data: ")], writer.whole()


def demand(form, provider="openai", **request):
    model = Model(name="m", model="m", provider=provider, base_url=None if provider == "local" else "http://127.0.0.1")
    return PublicCall(form, json.dumps({"model": "m", **request}).encode(), {}, {}, None).demand(Target(model, model))


def test_interleaved_calls_become_one_block_after_another_with_ids_of_their_own():
    chunks = call(0, '{"n"', "a", "f"), call(1, '{"n"', "a", "g"), call(0, ":1}"), call(2, "", "", "h"), call(1, ":2}")
    events, whole = as_messages(*chunks, delta("stop"), DONE)
    indexes = [event["index"] for event in events if "index" in event]
    assert indexes == sorted(indexes)
    assert [(block["name"], block["input"]) for block in whole["content"]] == [
        ("f", {"n": 1}),
        ("g", {"n": 2}),
        ("h", {}),
    ]
    assert len({block["id"] for block in whole["content"]} - {""}) == 3
    assert whole["stop_reason"] == "tool_use"


def test_half_a_character_waits_for_its_other_half():
    events, _ = as_messages(delta(content="a\ud83d"), delta(content="\ude00"), DONE)
    assert [event["delta"]["text"] for event in events if event["type"] == "content_block_delta"] == ["a", "😀"]


def test_anthropics_cache_counts_are_parts_of_the_input_and_only_the_last_count_is_final():
    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300, "output_tokens": 1}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": 100}
    decoder = MessagesDecoder()
    decoder.feed(sse({"type": "message_start", "message": {"usage": usage}}))
    assert decoder.final_tokens is None
    ending = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 7, "input_tokens": None}}
    decoder.feed(sse({"type": "message_delta", **ending}))
    assert decoder.final_tokens == Tokens(321, 7, cached=20, cache_write=200, cache_write_1h=100)
    with pytest.raises(Cut):
        decoder.finish()


def test_a_running_count_is_not_the_cost_of_a_stream_that_is_cut():
    decoder = Decoder()
    usage = {"prompt_tokens": 5, "completion_tokens": 1}
    decoder.feed(sse({"choices": [{"index": 0, "delta": {"content": "a"}}], "usage": usage}))
    assert decoder.final_tokens is None


def test_another_providers_history_is_made_acceptable_to_anthropic():
    def turn(arguments):
        made = {"id": "functions.f:0", "function": {"name": "f", "arguments": arguments}}
        said = {"role": "assistant", "content": "\n", "reasoning_content": "Hm", "tool_calls": [made]}
        return [said, {"role": "tool", "tool_call_id": made["id"], "content": ""}]

    blocks = [message["content"] for message in to_messages({"messages": HI + turn("{}") + turn("{oops")})["messages"]]
    _, (first,), (first_result,), (second,), (second_result,) = blocks
    assert first["id"] == first_result["tool_use_id"] == "functions_f_0"
    assert first["id"] != second["id"] == second_result["tool_use_id"]
    assert second["input"] == {"INVALID_JSON": "{oops"}


def test_a_failed_tool_is_still_known_to_have_failed():
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": "No such city"}
    (message,) = from_messages({"messages": [{"role": "user", "content": [result]}]})["messages"]
    assert message == {"role": "tool", "tool_call_id": "a", "content": "The tool failed.\n\nNo such city"}


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("width", [1, 7, 150, 10_000])
async def test_only_the_unasked_usage_chunk_is_left_out_of_a_stream(newline, width):
    async def send(events):
        sent.append(events)

    before = (sse({"choices": []}) + delta(content='"choices":[]') + delta("stop")).replace(b"\n", newline)
    usage = sse({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 1}}).replace(b"\n", newline)
    wire, sent, decoder = before + usage + DONE, [], Decoder()
    relay = Relay({"stream": True}, "m", decoder, CHAT.writer, send, native=True)
    for start in range(0, len(wire), width):
        await relay.hear(wire[start : start + width])
    assert DONE not in b"".join(sent)
    assert b"".join(sent) + relay.rest("stop", decoder.finish().tokens) == before + DONE


@pytest.mark.parametrize("form", [CHAT, MESSAGES, RESPONSES])
async def test_nothing_is_sent_before_the_first_token_so_that_a_fallback_can_still_answer(form):
    async def send(events):
        sent.append(events)

    sent = []
    relay = Relay({"stream": True}, "m", MessagesDecoder(), form.writer, send, native=form is MESSAGES)
    await relay.hear(sse({"type": "message_start", "message": {}}, {"type": "ping"}))
    with pytest.raises(Reported):
        await relay.hear(b"event: error\n" + sse({"type": "error", "error": {"type": "overloaded_error"}}))
    assert sent == []


def test_a_demand_names_all_that_a_requests_size_does_not_bound():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 9000}}
    asked = demand(CHAT, messages=[{"role": "user", "content": [picture]}], n=3, max_tokens=9, max_completion_tokens=5)
    assert (asked.prompt_bytes < 300, asked.output_limit, asked.choices, asked.images) == (True, 5, 3, 1)
    assert demand(CHAT, messages=[{"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}]).opaque
    assert demand(MESSAGES, "anthropic", messages=HI, cache_control={"type": "ephemeral"}).writes_cache
    assert demand(MESSAGES, "anthropic", messages=HI, tools=[{"type": "web_search_20250305"}]).unbounded
    assert not demand(MESSAGES, "anthropic", messages=HI, tools=[{"type": "bash_20250124"}]).unbounded
    for fields in ({"service_tier": "priority"}, {"web_search_options": {}}, {"n_predict": -1}):
        assert demand(CHAT, messages=HI, **fields).unbounded


def test_a_local_engine_is_never_sent_an_address_to_fetch():
    linked = {"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}}
    with pytest.raises(Refused, match="inline images"):
        demand(CHAT, "local", messages=[{"role": "user", "content": [linked]}])


WORDS = st.sampled_from(["role", "content", "type", "text", "user", "assistant", "tool", "image", "source", "function"])
ANYTHING = st.recursive(
    st.none() | st.integers(0, 2) | WORDS, lambda it: st.lists(it, max_size=2) | st.dictionaries(WORDS, it, max_size=3)
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(ANYTHING, max_size=2), st.sampled_from(["tools", "tool_choice", "thinking", "text"]), ANYTHING)
def test_a_request_of_any_shape_is_taken_or_refused_but_never_a_crash(content, name, value):
    for form in (CHAT, MESSAGES, RESPONSES):
        for provider in ("openai", "anthropic"):
            try:
                outcome = demand(form, provider, **{form.content: content, name: value})
            except Refused as refused:
                outcome = refused.http_status
            assert isinstance(outcome, Demand) or outcome == 400
