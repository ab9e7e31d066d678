"""The HTTP client through which gateways reach providers and tools, and the addresses it may connect to."""

import socket
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

import aiohttp

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
_METADATA = {ip_address("fd00:ec2::254"), ip_address("100.100.100.200")}

NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL)
"""The errors that prove that a request was never sent."""


class Forbidden(OSError):
    pass


class AllowList:
    """Entries are networks, or the words `public`, `private` and `loopback`. Link-local addresses never pass."""

    def __init__(self, entries: Iterable[str]) -> None:
        wanted = {entry.strip() for entry in entries} - {""}
        self._words = wanted & {"public", "private", "loopback"}
        self._networks = [ip_network(entry) for entry in wanted - self._words]

    def check(self, host: str) -> None:
        address = _unwrapped(ip_address(host))
        if address.is_link_local or address.is_multicast or address in _METADATA:
            raise Forbidden(f"{address} is a link-local, multicast or metadata address, which is never allowed")
        # A connection to the unspecified address reaches this machine.
        local = address.is_loopback or address.is_unspecified
        word = "loopback" if local else "public" if _is_public(address) else "private"
        if word not in self._words and not any(address in network for network in self._networks):
            raise Forbidden(f"{address} is not allowed; the operator can add it to SURERUN_EGRESS_ALLOW")


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    """`is_global` alone passes IPv6's site-local and reserved blocks, which hold a local NAT64's addresses."""
    return address.is_global and (isinstance(address, IPv4Address) or address in _GLOBAL_UNICAST)


def _unwrapped(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(int(address) & 0xFFFFFFFF)
    return address.ipv4_mapped or address.sixtofour or address


def open_session(allowed: AllowList) -> aiohttp.ClientSession:
    """Checks each address as it connects, so neither a redirect nor a changed DNS answer gets around the list."""

    def guarded_socket(info: Any) -> socket.socket:
        family, kind, protocol, _, address = info
        allowed.check(address[0])
        return socket.socket(family, kind, protocol)

    # Idle connections are dropped before servers commonly drop them: a write that meets a closing connection
    # would have an unknown outcome. Tenants share the session, so it must keep no cookies.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1.5, socket_factory=guarded_socket)
    session = aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar(), headers={"User-Agent": "surerun"}
    )
    session._retry_connection = False  # aiohttp would silently send a PUT or DELETE a second time
    return session


def is_forbidden(error: BaseException) -> bool:
    return isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, Forbidden)


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a `Retry-After` header asks for, or 0."""
    value = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, min(float(value), 86400))
    with suppress(ValueError):
        return max(0.0, min(parsedate_to_datetime(value).timestamp() - time.time(), 86400))
    return 0.0
