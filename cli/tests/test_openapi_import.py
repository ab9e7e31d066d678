import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from surerun_cli.main import main
from surerun_kernel.definitions.loading import load

SHOP = (Path(__file__).parents[2] / "tests" / "samples" / "shop.openapi.yaml").read_text()
LOCAL = ("--base-url", "http://127.0.0.1:9")


def run(text, *options):
    return CliRunner().invoke(main, ["tools", "import", "-", *options], input=text)


def imported(text, *options):
    """What `apply` reads in the printed definitions."""
    result = run(text, *options)
    assert result.exit_code == 0, result.output
    return {located.definition.name: located.definition for located in load(result.stdout)}


def api(paths, **more):
    return json.dumps({"openapi": "3.1.0", "servers": [{"url": "http://127.0.0.1:9"}], "paths": paths, **more})


def posting(schema, kind="application/json", **operation):
    return {"post": {"operationId": "t", "requestBody": {"content": {kind: {"schema": schema}}}, **operation}}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def test_operations_become_tools_with_the_requests_own_fields():
    tools = imported(SHOP, *LOCAL)
    read, refund = tools["getOrder"], tools["refundOrder"]
    assert (read.effect, read.http.method, read.http.url) == ("read", "GET", "http://127.0.0.1:9/v1")
    assert (refund.effect, refund.idempotent, refund.has_lookup) == ("write", False, True)
    assert refund.parameters == {
        "type": "object",
        "properties": {
            "amount": {"type": "number", "exclusiveMinimum": 0},
            "notify": {"type": ["string", "null"], "enum": ["yes", "no", None]},
            "order_id": {"type": "string"},
        },
        "required": ["amount", "order_id"],
        "additionalProperties": False,
    }
    assert refund.http.auth.bearer_env == "TOOL_SHOP_TOKEN"
    assert "TOOL_SHOP_TOKEN" in run(SHOP, *LOCAL).stderr


def test_a_recursive_schema_still_checks_every_level():
    following = {"allOf": [ref("Node"), {"description": "The next."}], "nullable": True}
    node = {"type": "object", "properties": {"n": ref("Count"), "next": following}}
    schemas = {"Node": node, "Count": {"type": "integer", "maximum": 2**64}}
    tool = imported(api({"/n": posting(ref("Node"))}, components={"schemas": schemas}))["t"]
    assert tool.validator.is_valid({"n": 1, "next": {"next": {"n": 3, "next": None}}})
    assert not tool.validator.is_valid({"next": {"next": {"n": "three"}}})


def test_shared_schemas_are_written_once():
    schemas = {f"S{n}": {"properties": {"a": ref(f"S{n + 1}"), "b": ref(f"S{n + 1}")}} for n in range(40)} | {"S40": {}}
    assert (
        len(imported(api({"/n": posting(ref("S0"))}, components={"schemas": schemas}))["t"].parameters["$defs"]) == 40
    )


def test_parameters_keep_their_places_when_names_clash():
    parameters = [
        {"name": "id", "in": "path", "required": True},
        {"name": "id", "in": "query", "explode": False, "schema": {"type": "array"}},
        {"name": "page[size]", "in": "query"},
        {"name": "range", "in": "query", "schema": {"properties": {"from": {}}}},
        {"name": "If-Match", "in": "header"},
        {"name": "X-Idempotency-Key", "in": "header", "required": True},
        {"name": "Authorization", "in": "header", "required": True},
    ]
    body = posting({"properties": {"id": {}}}, "application/x-www-form-urlencoded", parameters=parameters)
    tool = imported(api({"/a/{id}?beta=1": body}))["t"]
    assert list(tool.parameters["properties"]) == ["id", "path_id", "query_id", "page_size", "from", "If-Match"]
    assert (tool.http.path, tool.http.body, tool.http.headers) == ("/a/{path_id}", "form", {"If-Match": "{If-Match}"})
    assert tool.http.query == {"beta": "1", "id": "{query_id|,}", "page[size]": "{page_size}", "from": "{from}"}
    assert (tool.idempotent, tool.http.idempotency_header) == (True, "X-Idempotency-Key")


def test_a_body_that_is_no_plain_object_is_one_argument():
    tool = imported(api({"/a": posting({"type": "array"}, "application/json-patch+json")}))["t"]
    assert (tool.http.body_from, tool.http.headers) == ("body", {"Content-Type": "application/json-patch+json"})


def test_names_are_valid_and_do_not_depend_on_the_order():
    paths = {"/a/{id}": {"get": {}}, "/b": {"get": {"operationId": "x.y"}}, "/c": {"get": {"operationId": "x/y"}}}
    routes = [
        {name: tool.http.path for name, tool in imported(api(dict(order(paths.items())))).items()}
        for order in (list, reversed)
    ]
    assert routes[0] == routes[1]
    assert (len(routes[0]), routes[0]["get_a_by_id"]) == (3, "/a/{id}")


def test_a_name_in_other_letters_keeps_its_meaning():
    paths = {"/a": {"get": {"operationId": "créerCommande"}}, "/orders": {"get": {"operationId": "注文"}}}
    assert list(imported(api(paths))) == ["creerCommande", "GET_orders"]


def test_the_first_usable_way_of_logging_in_is_taken():
    schemes = {
        "cert": {"type": "mutualTLS"},
        "apiKey": {"type": "apiKey", "in": "query", "name": "key"},
        "login": {"type": "http", "scheme": "Basic"},
    }
    paths = {"/a": {"get": {"parameters": [{"name": "key", "in": "query"}]}}, "/b": {"get": {"security": []}}}
    security = [{"cert": []}, {"apiKey": [], "login": []}]
    tools = imported(api(paths, security=security, components={"securitySchemes": schemes}, info={"title": "OpenAI"}))
    assert [use.variable for use in tools["get_a"].secrets()] == ["TOOL_OPENAI_LOGIN", "TOOL_OPENAI_API_KEY"]
    assert (tools["get_a"].parameters["properties"], tools["get_b"].secrets()) == ({}, [])


def test_an_overlay_and_a_selection_apply_by_pattern(tmp_path):
    (overlay := tmp_path / "o.yaml").write_text("'*': {http: {timeout: 5s}}\n'POST *': {approval: required}\n")
    tools = imported(SHOP, *LOCAL, "--only", "tag:refunds", "--prefix", "shop_", "--overlay", str(overlay))
    assert [(name, tool.approval, tool.http.timeout) for name, tool in tools.items()] == [
        ("shop_refundOrder", "required", 5)
    ]


@pytest.mark.parametrize(
    ("overlay", "said"),
    [
        ("refundOrdr: {approval: required}", "Did you mean `refundOrder`"),
        ("refundOrder: {aproval: required}", "Did you mean `approval`"),
        ("refundOrder: {approval: required}\nrefundOrder: {}", "already on line 1"),
        ("refundOrder: {approval: }", "has no value"),
    ],
)
def test_a_slip_in_an_overlay_never_drops_a_control(tmp_path, overlay, said):
    (path := tmp_path / "o.yaml").write_text(overlay)
    result = run(SHOP, *LOCAL, "--overlay", str(path))
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr


@pytest.mark.parametrize(
    ("item", "said"),
    [
        (posting({}, "multipart/form-data"), "only JSON and forms"),
        (posting({"$ref": "other.yaml#/A"}), "is not fetched"),
        (posting(ref("Missing")), "leads nowhere"),
        (posting({}, parameters=[{"in": "query"}]), "not valid OpenAPI"),
        (posting({"properties": {"a": {"type": "file"}}}), "not a valid JSON Schema"),
    ],
)
def test_what_cannot_be_a_tool_is_left_out_aloud_unless_it_was_asked_for(item, said):
    text = api({"/a": item, "/b": {"get": {}}})
    assert list(imported(text)) == ["get_b"]
    assert said in run(text).stderr
    assert run(text, "--only", "t").exit_code == 2


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"swagger": "2.0"}', "is Swagger 2"),
        (SHOP, "--base-url"),
        ("openapi: 3.0.0\npaths: [\n", "<stdin>:3"),
        ("openapi: 3.0.0\n", "no tool to import"),
        ("kind: Tool\n", "not an OpenAPI file"),
        (api({"/a": {"get": {"x-surerun": {"http": {"auth": {"bearer_env": "HOME"}}}}}}), "cannot set"),
    ],
)
def test_a_file_that_cannot_be_imported_says_why(text, said):
    result = run(text)
    assert result.exit_code == 2
    assert said in result.stderr
