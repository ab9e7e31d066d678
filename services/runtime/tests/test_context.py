import json
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from surerun_internal.v1.runtime_pb2 import Admission
from surerun_kernel.definitions.manifest import Manifest
from surerun_runtime import facts
from surerun_runtime.context import Context
from surerun_runtime.facts import Fact
from surerun_runtime.folding import fold
from surerun_runtime.state import RunState

MANIFEST = Manifest(app={"name": "a", "model": "m", "prompt": "Rules."}, model={"name": "m", "model": "m"}, tools={})
TEXTS = st.lists(st.tuples(st.sampled_from('a"\x01é😀'), st.integers(0, 600)), max_size=2).map(
    lambda stretches: "".join(character * times for character, times in stretches)
)
EXCHANGES = st.lists(st.lists(TEXTS, min_size=1, max_size=3), max_size=6)


def run(input, exchanges, answer=None):
    """Each exchange is the results of its calls, which are writes."""
    state = RunState("acme", "run", "a", "rel")
    fold(state, Fact(facts.QUEUED, Admission(input={"text": input}).SerializeToString()))
    for results in exchanges:
        step = state.turn.number
        calls = [{"id": "", "function": {"name": "pay", "arguments": f'{{"n": {step}}}'}} for _ in results]
        fold(
            state,
            Fact(facts.MODEL_COMPLETED, json.dumps({"role": "assistant", "tool_calls": calls}).encode(), step=step),
        )
        for number, result in enumerate(results, step + 1):
            fold(state, Fact(facts.TOOL_COMPLETED, result.encode(), step=number, commit_status="committed"))
    if answer:
        fold(state, Fact(facts.MODEL_COMPLETED, json.dumps({"content": answer}).encode(), step=state.turn.number))
        fold(state, Fact(facts.SUCCEEDED))
    return state


def context(exchanges, earlier=()):
    built = Context(run("The input.", exchanges), MANIFEST)
    for number, turn in reversed(list(enumerate(earlier))):
        built.add_earlier(run(f"Question {number}", turn, f"Answer {number}"))
    return built


def contents(prompt):
    return [message.get("content") for message in json.loads(prompt)]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(exchanges=EXCHANGES, earlier=st.lists(EXCHANGES, max_size=3), window=st.integers(1, 9000))
def test_a_cut_history_fits_if_it_can_stays_valid_and_keeps_the_instructions_and_input(
    new_simulation, exchanges, earlier, window
):
    built = context(exchanges, earlier)
    whole, least, prompt = built.prompt(), built.prompt(1), built.prompt(window)
    new_simulation.assert_valid(json.loads(prompt))
    assert len(prompt) <= max(window, len(least))
    assert prompt == whole or len(whole) > window
    assert contents(prompt)[0] == "Rules."
    assert "The input." in contents(prompt)
    assert json.loads(prompt)[-1].get("tool_call_id") == json.loads(whole)[-1].get("tool_call_id")


def test_earlier_turns_lose_their_calls_before_any_of_them_goes():
    built = context([], [[["x" * 5000]], [["small"]]])
    said = [text for text in contents(built.prompt(1000))[2:] if text]
    assert said == ["Question 0", "Answer 0", "Question 1", "small", "Answer 1", "The input."]
    assert contents(built.prompt(250))[2:] == ["Question 1", "Answer 1", "The input."]


def test_the_model_is_told_which_of_the_calls_that_are_left_out_were_writes():
    note, _, latest = contents(context([["x" * 900], ["y" * 900]]).prompt(1500))[2:]
    assert note.endswith('1 writes, which must not be repeated. The latest: pay {"n": 1}]')
    assert latest == "y" * 900


def test_the_longest_results_are_shortened_and_short_ones_stay_whole():
    *_, long, short = contents(prompt := context([["x" * 9000, "short"]]).prompt(1500))
    assert (len(prompt), short) == (1500, "short")
    assert long.endswith("[Cut here, to fit the context window.]")


def test_the_work_of_cutting_grows_linearly():
    def calls(size):
        state, turn, counted = run("The input.", [["x" * 50]] * size), run("Q", [["x"]], "A"), []
        built = Context(state, MANIFEST)
        sys.setprofile(lambda *_: counted.append(1))
        for _ in range(size):
            built.add_earlier(turn)
        built.prompt(100 * size)
        built.prompt(400 * size)
        sys.setprofile(None)
        return len(counted)

    assert calls(800) < 5 * calls(200)
