"""`AllowList.check` only reads an address. The session is tried on a loopback server of the test's own."""

import time
from email.utils import formatdate

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from surerun_kernel.gateway.egress import AllowList, Forbidden, is_forbidden, open_session, retry_after

WORDS = ("public", "private", "loopback")


def passes(address, *entries):
    try:
        AllowList(entries).check(address)
    except Forbidden:
        return False
    return True


@pytest.mark.parametrize(
    ("word", "addresses"),
    [
        ("loopback", ["127.0.0.1", "127.9.9.9", "::1", "0.0.0.0", "::"]),
        ("loopback", ["::ffff:127.0.0.1", "64:ff9b::127.0.0.1", "2002:7f00:1::"]),
        ("private", ["10.0.0.1", "172.16.0.1", "192.168.0.1", "100.64.0.1", "192.0.2.1", "fd12::1"]),
        ("private", ["::ffff:10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"]),
        ("private", ["fec0::1", "64:ff9b:1::10.0.0.1", "::10.0.0.1"]),
        ("public", ["11.22.33.44", "2a00::1", "::ffff:11.22.33.44", "64:ff9b::11.22.33.44"]),
    ],
)
def test_an_address_passes_under_its_own_word_alone_however_it_is_written(word, addresses):
    allowed_by = {address: [each for each in WORDS if passes(address, each)] for address in addresses}

    assert allowed_by == {address: [word] for address in addresses}


@pytest.mark.parametrize(
    "address",
    ["169.254.1.1", "::ffff:169.254.1.1", "64:ff9b::169.254.1.1", "fe80::1", "fe80::1%1", "224.0.0.1", "ff02::1"],
)
def test_no_entry_admits_a_link_local_or_multicast_address(address):
    with pytest.raises(Forbidden, match="never allowed"):
        AllowList([*WORDS, "0.0.0.0/0", "::/0"]).check(address)


def test_a_network_admits_its_own_addresses_and_no_others():
    entries = (" 10.1.0.0/16", "192.168.0.7 ", "fd12::/16", "")
    inside, outside = ["10.1.2.3", "::ffff:10.1.2.3", "192.168.0.7", "fd12::1"], ["10.2.0.1", "192.168.0.8", "fd13::1"]

    assert [address for address in inside + outside if passes(address, *entries)] == inside


def test_an_empty_list_admits_nothing_and_names_the_setting():
    with pytest.raises(Forbidden, match="SURERUN_EGRESS_ALLOW"):
        AllowList([]).check("11.22.33.44")


def test_a_mistyped_entry_is_an_error_and_not_ignored():
    with pytest.raises(ValueError, match="pubilc"):
        AllowList(["pubilc"])


@pytest.fixture
async def backend():
    async def answer(request):
        server.requests.append(request)
        if request.path == "/hang-up":
            request.transport.close()
        return web.Response(headers={"Set-Cookie": "session=of-one-tenant"})

    server = RawTestServer(answer, host="127.0.0.1")
    server.requests = []
    async with server:
        yield server


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_the_session_checks_the_address_that_a_name_resolves_to(backend, host):
    async with open_session(AllowList(["public", "private"])) as session:
        with pytest.raises(aiohttp.ClientError) as raised:
            await session.get(f"http://{host}:{backend.port}/")

    assert is_forbidden(raised.value)
    assert backend.requests == []


async def test_the_session_carries_no_cookie_from_one_call_to_the_next(backend):
    async with open_session(AllowList(["127.0.0.1"])) as session:
        for _ in range(2):
            (await session.get(f"http://localhost:{backend.port}/")).release()

    assert [request.headers.get("Cookie") for request in backend.requests] == [None, None]


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
async def test_the_session_never_sends_a_request_a_second_time(backend, method):
    async with open_session(AllowList(["loopback"])) as session:
        (await session.get(backend.make_url("/"))).release()
        with pytest.raises(aiohttp.ClientError) as raised:
            await session.request(method, backend.make_url("/hang-up"))

    assert not is_forbidden(raised.value)
    assert [request.method for request in backend.requests] == ["GET", method]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("7", 7), ("0.5", 0.5), ("-3", 0), ("1e99", 86400), ("nan", 0), ("soon", 0), ("", 0), (formatdate(0), 0)],
)
def test_retry_after_is_read_within_bounds(value, seconds):
    assert retry_after({"Retry-After": value}) == seconds


def test_retry_after_may_be_a_date():
    assert retry_after({"Retry-After": formatdate(time.time() + 3600, usegmt=True)}) == pytest.approx(3600, abs=300)
