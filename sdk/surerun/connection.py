"""Where the stack is, and which key to show it: from arguments, else the environment, else the home."""

import ipaddress
import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

from surerun.errors import Invalid, Unauthenticated, Unavailable

_DEFAULT_PORTS = {"grpc": None, "grpcs": 443, "http": 80, "https": 443}


@dataclass(frozen=True, slots=True)
class Address:
    scheme: str
    host: str
    port: int

    @classmethod
    def parse(cls, url: str) -> "Address":
        """The URL stays out of the error, since a mistaken one may hold a key."""
        try:
            parts = urlsplit(url if "://" in url else f"grpc://{url}")
            port = parts.port or _DEFAULT_PORTS[parts.scheme]
            if parts.scheme in _DEFAULT_PORTS and parts.hostname and port and parts.username is None:
                return cls(parts.scheme, parts.hostname, port)
        except (ValueError, KeyError):
            pass
        raise Invalid(
            "The stack's URL (SURERUN_URL) must be HOST:PORT, grpc://HOST:PORT, grpcs://HOST:PORT or its http(s)://"
            " address, with no credentials in it. `surerun status` shows a local stack's addresses."
        )

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def tls(self) -> bool:
        return self.scheme in ("grpcs", "https")

    @property
    def loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


@dataclass(frozen=True, slots=True)
class Connection:
    address: Address
    """Always of the gRPC port."""
    key: str = field(repr=False)
    operator_key: str = field(repr=False)
    """For the operator's methods. It differs from `key` only when both come from the home."""


def default_home() -> Path:
    return Path(os.environ.get("SURERUN_HOME") or "~/.surerun").expanduser()


def resolve(url: str | None = None, key: str | None = None, home: Path | None = None) -> Connection:
    """Blocks, to read the home and to ask an HTTP address for its gRPC port.

    The home's keys go only to the home's own addresses.
    """
    url = (os.environ.get("SURERUN_URL", "") if url is None else url).strip()
    key = (os.environ.get("SURERUN_KEY", "") if key is None else key).strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise Invalid("The key (SURERUN_KEY) has a space or a character that no Surerun key has. Copy it again.")
    address = Address.parse(url) if url else None
    if address and key:
        return Connection(_grpc_address(address), key, key)

    home = home or default_home()
    local, addresses = _read_home(home)
    if address and address not in addresses:
        raise Unauthenticated(
            f"No key was given for {address.authority}, which is not the stack in {home}. Set SURERUN_KEY."
        )
    if local is None:
        raise Unavailable(
            f"No stack is running in {home}. Start one with `surerun up`, or set SURERUN_URL and SURERUN_KEY."
        )
    return replace(local, key=key, operator_key=key) if key else local


def nothing_answers(address: Address, cause: object) -> Unavailable:
    if address.loopback and "refused" in str(cause):
        return Unavailable(f"Nothing is listening at {address.authority}. Start the stack with `surerun up`.")
    return Unavailable(
        f"Cannot reach Surerun at {address.authority} ({cause})."
        " Check the address (SURERUN_URL), or start a local stack with `surerun up`."
    )


def _read_home(home: Path) -> tuple[Connection | None, list[Address]]:
    path = home / "connection.json"
    try:
        saved = json.loads(path.read_bytes())
        addresses = [Address.parse(saved["grpc"]), Address.parse(saved["http"])]
        return Connection(addresses[0], saved["key"], saved["operator_key"]), addresses
    except FileNotFoundError:
        return None, []
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}. Check SURERUN_HOME.") from None
    except (ValueError, LookupError, TypeError, Invalid):
        raise Unavailable(f"{path} is damaged. `surerun down` and then `surerun up` write it again.") from None


def _grpc_address(address: Address) -> Address:
    if address.scheme.startswith("grpc"):
        return address
    import http.client
    import urllib.error
    import urllib.request

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if address.loopback else None))
    url = f"{address.scheme}://{address.authority}/.well-known/surerun"
    stranger = Invalid(f"{url} does not answer as Surerun's HTTP port does. Check the address (SURERUN_URL).")
    try:
        with opener.open(url, timeout=10) as response:
            port = int(json.loads(response.read(65536))["grpc_port"])
    except urllib.error.HTTPError as error:
        error.close()
        raise (nothing_answers(address, error) if error.code >= 500 else stranger) from None
    except OSError as error:
        raise nothing_answers(address, getattr(error, "reason", error)) from None
    except (http.client.HTTPException, ValueError, LookupError, TypeError):
        raise stranger from None
    return Address("grpcs" if address.tls else "grpc", address.host, port)
