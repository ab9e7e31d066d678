"""What a stack consists of, and on which ports."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from urllib.parse import urlsplit

from surerun_cli.stack.home import Home, read_json, write_json
from surerun_cli.stack.ports import LOOPBACK, Claims
from surerun_kernel.errors import Invalid
from surerun_kernel.topics import SERVICES

DEFAULT_PORT = 7700
SCALABLE = tuple(service for service in SERVICES if service != "control")
MOST_REPLICAS = 16


@dataclass(frozen=True, slots=True)
class Options:
    kafka: bool = False
    port: int | None = None
    """The HTTP port, with gRPC on the next. 0 picks free ones. None prefers the home's last, and then the default."""
    scale: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Servers:
    """Existing servers to use instead of starting them."""

    postgres_url: str = field(default="", repr=False)
    kafka: str = ""
    connect_url: str = field(default="", repr=False)
    kafka_options: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def from_environment(cls) -> "Servers":
        postgres_url, kafka, connect_url, kafka_options = (
            os.environ.get(f"SURERUN_{name}", "") for name in ("POSTGRES_URL", "KAFKA", "CONNECT_URL", "KAFKA_OPTIONS")
        )
        try:
            servers = cls(postgres_url, kafka, connect_url, {**json.loads(kafka_options or "{}")})
        except (ValueError, TypeError):
            raise Invalid('SURERUN_KAFKA_OPTIONS must be a JSON object, like {"security.protocol": "ssl"}.') from None
        if servers.postgres_url and not _is_url(servers.postgres_url, ("postgresql", "postgres"), needs_path=True):
            raise Invalid("SURERUN_POSTGRES_URL must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE.")
        if bool(servers.kafka) != bool(servers.connect_url):
            raise Invalid("SURERUN_KAFKA and SURERUN_CONNECT_URL go together. Set both, or neither.")
        if servers.connect_url and not _is_url(servers.connect_url, ("http", "https")):
            raise Invalid("SURERUN_CONNECT_URL must look like http://HOST:8083.")
        return servers


def _is_url(text: str, schemes: tuple[str, ...], *, needs_path: bool = False) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in schemes and bool(url.hostname) and url.port != 0 and (len(url.path) > 1 or not needs_path)
    except ValueError:
        return False


@dataclass(frozen=True, slots=True)
class Plan:
    profile: str
    replicas: dict[str, str]
    """Each service process's name, and its service."""
    ports: dict[str, int]
    """By process, and for `http`, `kafka-controller` and each `model-gateway*-http`. An existing server has none."""
    servers: Servers

    @classmethod
    def read(cls, home: Home) -> "Plan | None":
        saved = read_json(home.path / "stack.json")
        return cls(**{**saved, "servers": Servers(**saved["servers"])}) if saved else None

    def write(self, home: Home) -> None:
        write_json(home.path / "stack.json", asdict(self), durable=True)

    @property
    def processes(self) -> list[str]:
        return [*(name for name in ("postgres", "kafka", "connect") if name in self.ports), *self.replicas]

    def address(self, name: str) -> str:
        return f"{LOOPBACK}:{self.ports[name]}"

    def target(self, service: str) -> str:
        """The gRPC target for all the replicas of a service."""
        addresses = [self.address(name) for name in self.replicas if self.replicas[name] == service]
        return addresses[0] if len(addresses) == 1 else f"ipv4:{','.join(addresses)}"

    @property
    def http(self) -> str:
        return f"http://{self.address('http')}"

    def gateway(self, name: str = "model-gateway") -> str | None:
        """The base URL of a replica's public endpoints. None for any other process."""
        return f"http://{self.address(f'{name}-http')}/v1" if f"{name}-http" in self.ports else None

    @property
    def kafka(self) -> str | None:
        return (self.servers.kafka or self.address("kafka")) if self.profile == "kafka" else None

    @property
    def connect_url(self) -> str:
        return self.servers.connect_url.rstrip("/") or f"http://{self.address('connect')}"


def profile_of(options: Options, servers: Servers) -> str:
    return "kafka" if options.kafka or servers.kafka else "embedded"


def replicas_of(options: Options) -> dict[str, str]:
    for service, count in options.scale.items():
        if service not in SCALABLE or not 1 <= count <= MOST_REPLICAS:
            raise Invalid(
                f"Cannot scale {service!r} to {count}. Scale {', '.join(SCALABLE)} from 1 to {MOST_REPLICAS}."
            )
    return {
        service if number == 1 else f"{service}-{number}": service
        for service in SERVICES
        for number in range(1, options.scale.get(service, 1) + 1)
    }


def draw_up(options: Options, servers: Servers, previous: Plan | None, claims: Claims) -> Plan:
    profile, replicas = profile_of(options, servers), replicas_of(options)
    last = previous.ports if previous else {}
    ports = {}
    for offset, name in enumerate(("http", "control")):
        if not options.port:
            ports[name] = claims.take_any([last.get(name), None if options.port == 0 else DEFAULT_PORT + offset])
        elif claims.take(options.port + offset):
            ports[name] = options.port + offset
        else:
            raise Invalid(
                f"Port {options.port + offset}, for {'gRPC' if offset else 'HTTP'}, is in use or not open to this "
                "user. Stop what listens there, choose another --port, or let --port 0 pick free ones."
            )
    # Programs keep this address in their settings, so it stays near the others where it can.
    beside = options.port + 2 if options.port else None if options.port == 0 else DEFAULT_PORT + 2
    faces = [f"{name}-http" for name in replicas if replicas[name] == "model-gateway"]
    ports[faces[0]] = claims.take_any([beside if options.port else last.get(faces[0]), beside])
    others = [name for name in replicas if name != "control"] + faces[1:]
    if not servers.postgres_url:
        others.append("postgres")
    if profile == "kafka" and not servers.kafka:
        others += ["kafka", "kafka-controller", "connect"]
    return Plan(profile, replicas, ports | {name: claims.take_any([last.get(name)]) for name in others}, servers)
