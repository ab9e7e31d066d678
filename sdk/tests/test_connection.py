import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from surerun import Invalid, Unauthenticated, Unavailable
from surerun.connection import Address, Connection, resolve

LOCAL = Address("grpc", "127.0.0.1", 7001)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SURERUN_HOME", str(tmp_path))
    monkeypatch.delenv("SURERUN_URL", raising=False)
    monkeypatch.delenv("SURERUN_KEY", raising=False)
    saved = {"grpc": "127.0.0.1:7001", "http": "http://127.0.0.1:7000", "key": "home", "operator_key": "operator"}
    (tmp_path / "connection.json").write_text(json.dumps(saved))
    return tmp_path


@pytest.fixture
def web():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append((self.path, self.headers.get("Authorization")))
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(server.body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.status, server.body = [], 200, b'{"grpc_port": 7443}'
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_home_supplies_the_address_and_both_keys():
    assert resolve() == Connection(LOCAL, "home", "operator")


def test_arguments_beat_the_environment_which_beats_the_home(monkeypatch):
    monkeypatch.setenv("SURERUN_KEY", "env\n")
    assert resolve() == Connection(LOCAL, "env", "env")
    monkeypatch.setenv("SURERUN_URL", "127.0.0.1:1")
    assert resolve() == Connection(Address("grpc", "127.0.0.1", 1), "env", "env")
    assert resolve("127.0.0.1:2", "given") == Connection(Address("grpc", "127.0.0.1", 2), "given", "given")


@pytest.mark.parametrize("url", ["127.0.0.1:7001", "grpc://127.0.0.1:7001", "http://127.0.0.1:7000/"])
def test_the_homes_key_serves_any_spelling_of_the_homes_address(url):
    assert resolve(url) == Connection(LOCAL, "home", "operator")


def test_the_homes_key_is_kept_from_any_other_address(web):
    for url in ("127.0.0.1:7002", "127.0.0.1:7000", web.url):
        with pytest.raises(Unauthenticated, match="Set SURERUN_KEY"):
            resolve(url)
    assert web.seen == []


def test_an_http_address_is_asked_for_its_grpc_port_without_the_key_or_a_proxy(web, monkeypatch):
    monkeypatch.setenv("http_proxy", web.url)  # a request through a proxy would carry the whole URL as its path
    monkeypatch.setenv("no_proxy", "")
    assert resolve(web.url, "key").address == Address("grpc", "127.0.0.1", 7443)
    assert web.seen == [("/.well-known/surerun", None)]


@pytest.mark.parametrize(("status", "body"), [(404, b""), (200, b"<html>"), (200, b"[]")])
def test_another_web_server_is_not_taken_for_surerun(web, status, body):
    web.status, web.body = status, body
    with pytest.raises(Invalid, match="does not answer as Surerun"):
        resolve(web.url, "key")


@pytest.mark.parametrize(
    ("url", "authority", "tls"),
    [("grpcs://api.example", "api.example:443", True), ("[::1]:9", "[::1]:9", False), ("HOST:9", "host:9", False)],
)
def test_a_url_gives_the_target_and_whether_to_use_tls(url, authority, tls):
    address = Address.parse(url)
    assert (address.authority, address.tls) == (authority, tls)


@pytest.mark.parametrize(
    "url", ["host", "host:port", "host:99999", "ftp://host:21", "http://me:hush@host", "://", "[:1"]
)
def test_a_malformed_url_is_refused_without_being_repeated(url):
    with pytest.raises(Invalid, match="must be HOST:PORT") as raised:
        Address.parse(url)
    assert "hush" not in str(raised.value)


def test_a_key_that_cannot_travel_in_a_header_is_refused():
    with pytest.raises(Invalid, match="SURERUN_KEY"):
        resolve(key="two\nlines")


def test_a_home_without_a_usable_stack_names_the_remedy(home):
    (home / "connection.json").write_text("{")
    with pytest.raises(Unavailable, match=r"damaged.*surerun up"):
        resolve()
    (home / "connection.json").unlink()
    with pytest.raises(Unavailable, match=r"No stack is running.*surerun up"):
        resolve()


def test_importing_the_package_loads_neither_grpc_nor_the_kernel():
    script = (
        "import sys, surerun; assert not {'grpc', 'google.protobuf', 'asyncio'} & set(sys.modules);"
        "[getattr(surerun, name) for name in surerun.__all__]; assert 'surerun_kernel' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
