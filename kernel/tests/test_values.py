from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from surerun_kernel.definitions.values import JsonSchema, Money, Name, Seconds, Url, format_money

SECONDS, MONEY = TypeAdapter(Seconds), TypeAdapter(Money)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (90, 90),
        (0.5, 0.5),
        ("90", 90),
        ("250ms", 0.25),
        ("5m", 300),
        ("1.5h", 5400),
        ("1h30m", 5400),
        (" 1d 2 h 1m5s ", 93665),
        ("366d", 366 * 86400),
    ],
)
def test_a_duration_is_a_number_of_seconds_or_amounts_with_units(written, seconds):
    assert SECONDS.validate_python(written) == seconds


@pytest.mark.parametrize("written", ["", "m", "5 minutes", "5M", "-5s", "1h30", "1e3", "inf", "1s" * 100_000], ids=len)
def test_text_that_is_no_duration_is_refused_with_an_example(written):
    with pytest.raises(ValidationError, match="such as 90s"):
        SECONDS.validate_python(written)


@pytest.mark.parametrize(
    "written", [0, "0s", -1, "367d", True, None, [5], float("nan"), float("inf"), 10**400], ids=type
)
def test_a_duration_is_positive_and_at_most_a_year(written):
    with pytest.raises(ValidationError):
        SECONDS.validate_python(written)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (100, "100"),
        (0.1, "0.1"),
        ("0.50", "0.5"),
        ("1e2", "100"),
        (1e-9, "0.000000001"),
        ("0.000", "0"),
        (-0.0, "0"),
        ("999999999.999999999", "999999999.999999999"),
    ],
)
def test_money_is_exact_and_shown_without_an_exponent_or_needless_zeros(written, shown):
    assert MONEY.dump_python(MONEY.validate_python(written), mode="json") == shown


@pytest.mark.parametrize(
    "written", [-1, "$5", "1,000", "", "NaN", float("inf"), 10**9, "1e-10", "1e999999", True, None]
)
def test_what_is_no_amount_or_would_be_rounded_is_refused(written):
    with pytest.raises(ValidationError):
        MONEY.validate_python(written)


@settings(derandomize=True, deadline=None)
@given(st.decimals(-(10**12), 10**12, places=15))
def test_formatting_never_changes_an_amount(amount):
    assert Decimal(format_money(amount)) == amount
    assert set(format_money(amount)) <= set("-.0123456789")


@pytest.mark.parametrize("name", ["", "-a", "a/b", "a b", "a\n", "é", "a" * 65])
def test_a_name_holds_nothing_that_could_break_a_key_or_a_path(name):
    with pytest.raises(ValidationError, match="a name has up to 64"):
        TypeAdapter(Name).validate_python(name)


@pytest.mark.parametrize(
    "url",
    ["host/v1", "ftp://host", "http://", "http://host:0", "http://host:99999", "http://host/a\nb", "http://me:pw@host"],
)
def test_a_url_is_http_with_a_host_and_without_credentials(url):
    with pytest.raises(ValidationError):
        TypeAdapter(Url).validate_python(url)


def test_a_schema_is_checked_and_reads_no_file(tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "string"}')

    for schema in ({"type": "text"}, {"pattern": "("}, {"$ref": (tmp_path / "schema.json").as_uri()}):
        with pytest.raises(ValidationError, match="not a valid JSON Schema"):
            TypeAdapter(JsonSchema).validate_python(schema)
