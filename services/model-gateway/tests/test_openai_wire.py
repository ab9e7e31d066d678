import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surerun_model_gateway.providers import openai_wire
from surerun_model_gateway.providers.abstract import Tokens
from surerun_model_gateway.providers.anthropic_wire import MessagesDecoder
from surerun_model_gateway.providers.openai_wire import Cut, Decoder, Malformed, Reported, TooLarge

DONE = b"data: [DONE]\n\n"


def event(delta=None, finish=None, **fields):
    choices = [{"index": 0, "delta": delta or {}, "finish_reason": finish}]
    return b"data: %b\n\n" % json.dumps({"choices": choices, **fields}).encode()


def call(index=0, id=None, name=None, arguments=None, **fields):
    piece = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **fields}
    return event({"tool_calls": [piece]})


def decode_chunks(chunks):
    decoder, live = Decoder(), ""
    for chunk in chunks:
        decoder.feed(chunk)
        live += decoder.new_text()
    completion = decoder.finish()
    assert (json.loads(completion.message)["content"] or "").startswith(live)
    return completion


def splits(wire):
    yield [wire]
    yield [wire[i : i + 1] for i in range(len(wire))]
    yield wire.splitlines(keepends=True)
    for seed in range(5):
        cuts = sorted(random.Random(seed).choices(range(len(wire) + 1), k=12))
        yield [wire[start:end] for start, end in zip([0, *cuts], [*cuts, len(wire)], strict=True)]


def decode(wire):
    """The message and the completion, which must not depend on where the network splits the bytes."""
    first, *others = map(decode_chunks, splits(wire))
    assert all(other == first for other in others)
    return json.loads(first.message), first


def calls_in(message):
    return [(c["id"], c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", ())]


@pytest.mark.parametrize(
    "dress",
    [
        lambda wire: wire,
        lambda wire: wire.replace(b"\n", b"\r\n"),
        lambda wire: wire.replace(b"data: {", b"data:{"),
        lambda wire: wire.replace(b"data: {", b": waiting\n\nid: 7\nevent: message\ndata: {"),
        lambda wire: wire.replace(b', "delta"', b',\ndata: "delta"'),
        lambda wire: wire.rstrip(),
        lambda wire: wire.removesuffix(DONE),
        lambda wire: wire + b"data: whatever follows the end\n\n",
    ],
)
def test_a_stream_decodes_alike_in_every_legal_framing(dress):
    usage = {"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 8}}
    wire = event({"role": "assistant", "content": "a\n\ndata: "}) + event({"content": "é"}, "stop", usage=usage) + DONE
    message, completion = decode(dress(wire))
    assert message == {"role": "assistant", "content": "a\n\ndata: é"}
    assert (completion.finish_reason, completion.tokens) == ("stop", Tokens(9, 3, cached=8))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text(), st.integers(1, 4))
def test_any_text_survives_being_cut_into_utf16_units(text, width):
    units = text.encode("utf-16-le")
    pieces = [units[i : i + 2 * width].decode("utf-16-le", "surrogatepass") for i in range(0, len(units), 2 * width)]
    assert decode(b"".join(event({"content": piece}) for piece in ["", *pieces]) + DONE)[0]["content"] == text


@pytest.mark.parametrize(
    ("sent", "text"), [(b"a\xffb", "a\ufffdb"), (b"a\x00\\u0000", "a\0\0"), (b"\\ud83d!\\ud83d", "\ufffd!\ufffd")]
)
def test_broken_text_becomes_valid_json(sent, text):
    assert decode(event({"content": "@"}).replace(b"@", sent) + DONE)[0]["content"] == text


@pytest.mark.parametrize(
    "wire", [b"", event({"content": "Yes"}), event({"content": "Yes"}) + event({}, "stop")[:-9], call(0, "a", "f", "{")]
)
def test_a_stream_without_an_end_marker_is_cut(wire):
    with pytest.raises(Cut):
        decode(wire)


@pytest.mark.parametrize(
    "wire",
    [b"<html>Sign in</html>", DONE, b'{"ok": true}', b"data: {oops\n\n", b"data: 7\n\n", event({"content": 7}) + DONE],
)
def test_what_is_not_a_completion_is_never_an_empty_answer(wire):
    with pytest.raises(Malformed):
        decode(wire)


@pytest.mark.parametrize(
    ("pieces", "ids"),
    [
        ([(0, "a", "f", '{"n"'), (1, "b", "f", '{"n"'), (0, None, None, ":1}"), (1, None, None, ":2}")], "ab"),
        ([(0, "a", "f", '{"n"'), (0, None, None, ":1}"), (0, "b", "f", '{"n"'), (0, "", "", ":2}")], "ab"),
        ([(0, "a", "f", '{"n"'), (0, "b", "f", '{"n"'), (0, "a", "f", ":1}"), (0, "b", "f", ":2}")], "ab"),
        ([(None, "", "f", '{"n":1}'), (None, "", "f", '{"n":2}')], ["", ""]),
        ([(0, "a", "f", '{"n":1}'), (1, "a", "f", '{"n":2}')], "aa"),
    ],
    ids=["by index", "all index 0", "all index 0 and interleaved", "no index or id", "one id"],
)
def test_parallel_calls_stay_apart_even_in_a_turn_that_says_stop(pieces, ids):
    message, _ = decode(b"".join(call(*piece) for piece in pieces) + event({}, "stop") + DONE)
    assert calls_in(message) == [(ids[0], "f", '{"n":1}'), (ids[1], "f", '{"n":2}')]


@pytest.mark.parametrize(("sent", "kept"), [(None, "{}"), ({"n": 1}, '{"n": 1}'), ('{"n": ', '{"n": ')])
def test_arguments_are_always_text(sent, kept):
    assert calls_in(decode(call(0, "a", "f", sent) + DONE)[0]) == [("a", "f", kept)]


def test_reasoning_is_kept_for_the_next_turn_and_out_of_the_answer():
    signature = {"google": {"thought_signature": "c2ln"}}
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "hidden"}]}
    detail = {"type": "reasoning.text", "index": 0}
    message, _ = decode(
        event({"reasoning_content": "Let ", "reasoning_details": [detail | {"text": "Let ", "signature": ""}]})
        + event({"reasoning_content": "me", "reasoning_details": [detail | {"text": "me", "signature": "s"}]})
        + event({"content": [thought, {"type": "text", "text": "Looking"}]})
        + call(0, "a", "f", "{}", extra_content=signature)
        + DONE
    )
    assert (message["content"], message["reasoning_content"]) == ("Looking", "Let me")
    assert message["reasoning_details"] == [detail | {"text": "Let me", "signature": "s"}]
    assert message["tool_calls"][0]["extra_content"] == signature


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        ({"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 50}, Tokens(5, 45)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
        ({"prompt_tokens": -5, "completion_tokens": 2}, None),
        ({"prompt_tokens": 2**40, "completion_tokens": 2}, None),
        ({"prompt_tokens": "5"}, None),
    ],
)
def test_usage_counts_hidden_reasoning_and_ignores_nonsense(usage, tokens):
    assert decode(event({"content": "x"}, "stop", usage=usage) + DONE)[1].tokens == tokens


@pytest.mark.parametrize(
    "error",
    [b'data: {"error": {"message": "no"}}\n\n', b"event: error\ndata: no\n\n", event({}, "error")],
)
def test_an_error_midway_is_not_hidden_by_the_end_marker(error):
    with pytest.raises(Reported):
        decode(event({"content": "Yes"}) + error + DONE)


def test_a_response_is_bounded_even_if_it_never_ends_a_line():
    decoder, chunk = Decoder(), b"x" * 4096
    for _ in range(openai_wire.MAX_RESPONSE_BYTES // len(chunk)):
        decoder.feed(chunk)
    with pytest.raises(TooLarge):
        decoder.feed(chunk)


def test_the_calls_in_one_answer_are_bounded():
    decoder = Decoder()
    for index in range(openai_wire.MAX_TOOL_CALLS):
        decoder.feed(call(index, name="look"))
    with pytest.raises(TooLarge):
        decoder.feed(call(openai_wire.MAX_TOOL_CALLS, name="look"))


def test_each_of_many_thinking_blocks_knows_how_much_text_came_before_it():
    pair = [{"type": "text", "text": "ab"}, {"type": "thinking", "thinking": ""}]
    decoder = MessagesDecoder()
    decoder.feed(json.dumps({"type": "message", "content": pair * 50_000}).encode())
    blocks = json.loads(decoder.finish().message)["thinking_blocks"]
    assert [block["after"][0] for block in blocks] == list(range(2, 100_001, 2))
