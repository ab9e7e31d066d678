import json
from decimal import Decimal
from pathlib import Path
from typing import Literal

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from surerun_kernel.definitions.documents import read
from surerun_kernel.definitions.kinds import KINDS
from surerun_kernel.definitions.loading import load, nearest
from surerun_kernel.definitions.problems import MOST_PROBLEMS, Problems
from surerun_kernel.definitions.validation import validate
from surerun_kernel.definitions.values import Strict
from surerun_kernel.errors import Invalid

CLEAN = """\
kind: Model
name: fast
base_url: http://127.0.0.1:8000/v1
model: gpt-4o-mini
price: {input_per_million: 1.25, output_per_million: 4}
---
kind: Tool
name: create_ticket
http: {url: "http://127.0.0.1:9000/tickets"}
parameters: {type: object, properties: {account: {type: string}}}
---
kind: App
name: support
model: fast
tools:
  - search
  - create_ticket
prompt: |
  Be brief. 🙂
"""
DOCUMENTS = list(yaml.safe_load_all(CLEAN))
APP = "kind: App\nname: a\nmodel: m\n"
MODEL = "kind: Model\nname: m\nmodel: x\nbase_url: http://127.0.0.1/v1\n"
TOOL = "kind: Tool\nname: t\nhttp: {url: 'http://127.0.0.1/'}\n"
SECRET = "sk-Zq81hT4mV0c7"


def definitions(source):
    return [located.definition for located in load(source)]


def refusal(source):
    with pytest.raises(Invalid) as refused:
        load(source, "a.yaml")
    return str(refused.value)


def test_a_file_gives_its_definitions_and_their_lines():
    model, _, app = load(CLEAN, "apps.yaml")
    assert model.definition.price.input_per_million == Decimal("1.25")
    assert app.definition.tools == ("search", "create_ticket")
    assert [app.where(), app.where("tools"), app.where("tools", 1)] == ["apps.yaml:12", "apps.yaml:15", "apps.yaml:17"]
    assert app.where("limits", "steps") == "apps.yaml:12"
    assert load(json.dumps(DOCUMENTS[2], indent=2))[0].where("tools", 1) == "line 7"


FORMS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "joined files with marks": CLEAN.replace("---\n", "---\n\ufeff"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "trailing spaces": CLEAN.replace("\n", " \t\n", 18),
    "empty documents": "---\n# nothing\n---\n" + CLEAN + "---\n...\n",
    "a list": yaml.safe_dump(DOCUMENTS, sort_keys=False),
    "flow style": yaml.safe_dump(DOCUMENTS, sort_keys=False, default_flow_style=True),
    "JSON": json.dumps(DOCUMENTS),
    "JSON with tabs": "\ufeff\t" + json.dumps(DOCUMENTS, indent="\t").replace("\n", "\r\n"),
    "JSON Lines": "\n\n".join(map(json.dumps, DOCUMENTS)),
    "JSON documents": "\n---\n".join(json.dumps(document, ensure_ascii=False) for document in DOCUMENTS),
    "escaped JSON documents": "\n---\n".join(map(json.dumps, DOCUMENTS)),
    "empty values": CLEAN.replace("model: fast\n", "model: fast\nlimits:\n").replace("mini\n", "mini\ntimeout: ~\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_means_the_same_however_it_was_saved(form):
    assert definitions(FORMS[form]) == definitions(CLEAN)


@pytest.mark.parametrize("name", ["1.10", "0123", "1:30", "2024-01-01", "1e3", "no", "true", "0x1F", "9" * 30])
def test_a_name_is_kept_as_written(name):
    [app] = definitions(f"kind: App\nname: {name}\nmodel: {name}")
    assert (app.name, app.model) == (name, name)


def test_free_values_follow_yaml_1_2():
    values = "{on: no, 200: 1e-6, a: [1:30, 2024-01-01, 010, 0o10, 1_000, True, ~, '1', !!str 2, .5, =, <<]}"
    [model] = definitions(f"{MODEL}parameters: {values}")
    assert json.dumps(model.parameters) == json.dumps(
        {"on": "no", "200": 1e-6, "a": ["1:30", "2024-01-01", 10, 8, "1_000", True, None, "1", "2", 0.5, "=", "<<"]}
    )


@pytest.mark.parametrize("amount", ["999999999.123456789", "1e-6", "0.1"])
def test_money_is_exact(amount):
    [from_yaml] = definitions(f"kind: Budget\nname: b\nlimit_usd: {amount}")
    [from_json] = definitions(f'{{"kind": "Budget", "name": "b", "limit_usd": {amount}}}')
    assert from_yaml.limit_usd == from_json.limit_usd == Decimal(amount)


def test_anchors_and_merge_keys_share_values():
    first, second = definitions(
        "- &base {kind: App, name: a, model: m, limits: &limits {steps: 5, attempts: 2}}\n"
        "- name: b\n  <<: *base\n  limits: {<<: [{attempts: 3}, *limits], steps: 7}"
    )
    assert (first.name, first.limits.steps, first.limits.attempts) == ("a", 5, 2)
    assert (second.name, second.model, second.limits.steps, second.limits.attempts) == ("b", "m", 7, 3)


def test_the_kind_may_be_implied():
    assert load('{"name": "a", "model": "m"}', default_kind="App")[0].definition.kind == "App"


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("", "a.yaml:1: there are no definitions"),
        ("# nothing\n---\n[]", "a.yaml:1: there are no definitions"),
        ("hello", "a.yaml:1: a definition is a mapping"),
        ("name: a", "a.yaml:1: `kind` is missing. The kinds are: Model,"),
        ("name: a\nKind: App", "a.yaml:2: unknown key `Kind`. Did you mean `kind`?"),
        ("name: a\nkind: app", "a.yaml:2: unknown kind `app`. Did you mean `App`?"),
        ("kind: [App]", "a.yaml:1: unknown kind"),
        ("kind: App\nname: a\nmodle: m", "a.yaml:3: unknown key `modle`. Did you mean `model`?"),
        ("kind: App\nname: a\nmodel:", "a.yaml:3: `model` is missing"),
        (APP + "limits:\n  stepz:", "a.yaml:5: `limits`: unknown key `stepz`. Did you mean `steps`?"),
        (APP + "limits: {steps:5}", "a.yaml:4: `limits`: unknown key `steps`. Put a space after the colon"),
        (APP + "limits:\n  steps: '5'", "a.yaml:5: `limits.steps`: expected a whole number"),
        (APP + "limits:\n  steps: 0", "a.yaml:5: `limits.steps`: should be greater than or equal to 1"),
        (APP + "limits:\n  deadline: 1:30", "a.yaml:5: `limits.deadline`: write a duration"),
        (APP + "limits:\n  cost_usd: $5", "a.yaml:5: `limits.cost_usd`: expected a decimal"),
        (APP + "limits:\n\xa0\xa0steps: 5", "a.yaml:5: unknown key `steps`. It holds an invisible character"),
        (APP + "limits:\n\tsteps: 5", "a.yaml:5: this line is indented with a tab"),
        (APP + "tools: search", "a.yaml:4: `tools`: expected a list"),
        (APP + "tools:\n- a\n- b c", "a.yaml:6: `tools[1]`: a tool's name"),
        (APP + "tools: [a, b\nprompt: x", "that starts on line 4"),
        (APP + "prompt: Note: be brief", "a.yaml:4: not valid YAML: mapping values are not allowed"),
        (APP + 'prompt: "open\ntools: []', "a.yaml:4: not valid YAML: found unexpected end of stream"),
        (APP + "prompt: {{name}}", "a.yaml:4: a key must be text"),
        (APP + "prompt: !env PROMPT", "a.yaml:4: YAML tags are not supported"),
        (APP + "prompt: é\x1b", "a.yaml:4: remove the control character U+001B"),
        (APP + "prompt: \udcff", "a.yaml:4: this is not Unicode text"),
        (APP + 'prompt: "a\x85b"', "a.yaml:4: this line holds an invisible Unicode line separator"),
        ("kind:\xa0App\nname: a", "a.yaml:1: a no-break space follows the colon"),
        (f"\n```yaml\n{APP}```", "a.yaml:2: this is a Markdown code fence"),
        (f"%TAG !a! b\n---\n{APP}", "a.yaml:1: YAML tags are not supported"),
        ('{\n"kind": "App", // why\n"name": "a"}', "a.yaml:2: JSON has no comments"),
        ('// why\n{"kind": "App"}', "a.yaml:1: JSON has no comments"),
        (APP + "model: n", "a.yaml:4: the key `model` is already on line 3"),
        (APP + "<<: text", "a.yaml:4: `<<` merges mappings only"),
        (APP + "tools: &loop [*loop]", "a.yaml:4: this alias has no finished anchor"),
        (APP + "---\n" + APP, "a.yaml:6: App `a` is already defined at a.yaml:2"),
        (TOOL + "effect: raed", "a.yaml:4: `effect`: expected 'read' or 'write'. Did you mean `read`?"),
        (TOOL + "parameters: {type: strng}", "a.yaml:4: `parameters`: not a valid JSON Schema"),
        (MODEL + "parameters: {a: .nan}", "a.yaml:5: `parameters.a`: a number must be finite"),
        (MODEL + "parameters: {seed: 99999999999999999999}", "a.yaml:5: `parameters.seed`: a number must be"),
        ('{"kind": "App", "name": "a", "model": "m", "prompt": "\\ud800"}', "a.yaml:1: an escape here"),
        ('{"a": 1}\n{"a": 2}\n{"a" 3}', "a.yaml:3: not valid JSON at column 6"),
    ],
)
def test_a_mistake_gets_one_message_with_its_line(source, complaint):
    [message] = refusal(source).splitlines()
    assert complaint in message


def test_every_problem_is_listed_in_order():
    lines = refusal(f"{APP}promt: x\nlimits: {{steps: 0}}\n---\nkind: Toll\n---\n{TOOL}effect: 1").splitlines()
    assert [line.split(":")[1] for line in lines] == ["4", "5", "7", "12"]


def test_the_list_of_problems_is_bounded():
    lines = refusal("kind: Nothing\n---\n" * 1000).splitlines()
    assert lines[MOST_PROBLEMS:] == ["There are more problems. Fix these first."]


def test_a_key_in_the_file_is_sent_to_the_environment():
    assert "name an environment variable with `api_key_env`" in refusal(f"{MODEL}api_key: {SECRET}")


@pytest.mark.parametrize(
    "line",
    [
        "api_key: X",
        "api_key_env: X",
        "api_key_env: *X",
        "api_key_env: !X",
        'api_key_env: "X',
        "api_key:X",
        "price: {api_key:X}",
        "X: 1",
        "provider: X",
        "timeout: X",
        "parameters: {X: 1, X: 2}",
        "parameters: {X: .inf}",
        "---\nkind: X",
        "---\nX",
        "---\nkind: Tool\nname: t\nhttp:\n  url: http://user:X/@127.0.0.1",
    ],
)
def test_a_secret_is_never_repeated(line):
    assert SECRET[3:] not in refusal(MODEL + line.replace("X", SECRET))


def bomb(leaf, line):
    return f"a0: &a0 {leaf}\n" + "".join(line.format(n=n + 1, ten=", ".join([f"*a{n}"] * 10)) for n in range(30))


TOO_MUCH = {
    "size": (APP + "#" + "é" * 2**21, "larger than 4 MiB"),
    "aliases": (bomb("[x]", "a{n}: &a{n} [{ten}]\n"), "with its aliases written out"),
    "merges": (bomb("{x: 1}", "a{n}: &a{n} {{<<: [{ten}]}}\n"), "with its aliases written out"),
    "aliased text": (f"- &a {'x' * 10**6}\n" + "- *a\n" * 1000, "with its aliases written out"),
    "brackets": ("[" * 10**6, "levels deep"),
    "closed brackets": ("[" * 500 + "]" * 500, "levels deep"),
    "objects": ('{"a":' * 10**5, "levels deep"),
    "dashes": ("- " * 10**6, "levels deep"),
    "nested aliases": ("- &a0 []\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(500)), "levels deep"),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_what_is_past_a_limit_is_refused(case):
    source, complaint = TOO_MUCH[case]
    assert complaint in refusal(source)


@given(
    st.sampled_from([CLEAN, json.dumps(DOCUMENTS, indent=1)]),
    st.lists(
        st.tuples(st.integers(0, 500), st.integers(0, 6), st.text("\n\t :-,[]{}\"'\\&*!?|<#%0.e\x85", max_size=3))
    ),
)
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
def test_a_damaged_file_loads_or_is_refused_with_a_line(source, edits):
    for place, length, text in edits[:3]:
        source = source[:place] + text + source[place + length :]
    try:
        places = [located.where() for located in load(source, "a.yaml")]
    except Invalid as error:
        places = [str(error)]
    assert all(place.startswith("a.yaml:") for place in places)


def test_any_model_can_be_read_with_lines():
    class Check(Strict):
        type: Literal["contains"]
        text: str

    class Suite(Strict):
        checks: dict[str, list[Check | None]]

    problems = Problems("suite.yaml")
    good, bad = read(
        "checks: {a: [{type: contains, text: 1.50}]}\n---\nchecks:\n a:\n - txet: x\n   type: contains", problems
    )
    assert validate(good, Suite, problems).checks["a"][0].text == "1.50"
    assert validate(bad, Suite, problems) is None
    with pytest.raises(Invalid, match=r"^suite.yaml:5: `checks.a\[0\]`: unknown key `txet`. Did you mean `text`\?$"):
        problems.raise_any()


def test_nearest_suggests_only_what_is_close():
    assert nearest("serch", ["search", "fetch"]) == " Did you mean `search`?"
    assert nearest("zzz", ["search"]) == ""


def test_the_reference_has_a_valid_example_of_every_kind_and_names_every_key():
    page = (Path(__file__).parents[2] / "docs" / "definitions.md").read_text(encoding="utf-8")
    example = page.split("```yaml\n")[1].split("```")[0]
    assert {definition.kind for definition in definitions(example)} == KINDS.keys()
    schemas = [kind.model_json_schema() for kind in KINDS.values()]
    models = [*schemas, *(model for schema in schemas for model in schema.get("$defs", {}).values())]
    assert [key for model in models for key in model.get("properties", {}) if f"`{key}`" not in page] == []
