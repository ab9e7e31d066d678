"""The settings of the service processes, and of their clients."""

import json
import os
import sys

from surerun_cli.stack import postgres
from surerun_cli.stack.children import Program
from surerun_cli.stack.home import Home, read_json, write_json
from surerun_cli.stack.plan import Plan
from surerun_cli.stack.ports import LOOPBACK
from surerun_kernel.downloads import cache_folder
from surerun_kernel.provisioning import Installation

KAFKA_OPTIONS = {"session.timeout.ms": "3000"}

# Nothing else of the user's environment reaches a service: neither providers' keys nor the client's settings.
_INHERITED = frozenset(
    {"PATH", "HOME", "USER", "TMPDIR", "TZ", "LANG", "PYTHONPATH", "LD_LIBRARY_PATH"}
    | {"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}
    | {"SURERUN_LOG_LEVEL", "SURERUN_CONDA_CHANNEL", "SURERUN_MCP_COMMANDS"}
)
_INHERITED_PREFIXES = ("OTEL_", "HF_", "SSL_", "LC_", "XDG_")
_SERVING_PREFIXES = ("SURERUN_LOCAL_", "SURERUN_RAY_", "CUDA_", "NCCL_", "VLLM_")


def installation_of(home: Home, plan: Plan) -> Installation:
    admin_url = plan.servers.postgres_url or postgres.admin_url(home, plan.ports["postgres"])
    return Installation(admin_url, home.secret("database-roles"), kafka=plan.profile == "kafka")


def write_settings(home: Home, plan: Plan) -> None:
    """Writes `connection.json` for clients, and each service process's environment to `run/NAME.json`."""
    installation = installation_of(home, plan)
    for stale in home.run.glob("*.json"):
        stale.unlink()
    for name in plan.replicas:
        settings = _shared_settings(home, plan, installation, name) | _own_settings(home, plan, plan.replicas[name])
        environment = _inherited(plan.replicas[name]) | {
            f"SURERUN_{setting}": value for setting, value in settings.items()
        }
        write_json(home.run / f"{name}.json", environment)
    connection = {
        "grpc": plan.address("control"),
        "http": plan.http,
        "gateway": plan.gateway(),
        "key": home.secret("default-tenant-key"),
        "operator_key": home.secret("operator-key"),
        "database": installation.admin_url,
    }
    write_json(home.path / "connection.json", connection)


def program(home: Home, plan: Plan, name: str) -> Program:
    module = f"surerun_{plan.replicas[name].replace('-', '_')}"
    return Program(name, [sys.executable, "-m", module], read_json(home.run / f"{name}.json"))


def _inherited(service: str) -> dict[str, str]:
    prefixes = _INHERITED_PREFIXES + (_SERVING_PREFIXES if service == "model-gateway" else ())
    kept = {name for name in os.environ if name.upper() in _INHERITED or name.startswith(prefixes)}
    return {name: os.environ[name] for name in sorted(kept)} | {"no_grpc_proxy": LOOPBACK}


def _shared_settings(home: Home, plan: Plan, installation: Installation, name: str) -> dict[str, str]:
    settings = {
        "DATABASE_URL": installation.url(plan.replicas[name]),
        "LISTEN": plan.address(name),
        "SERVICE_TOKEN": home.secret("service-token"),
        "HASH_KEY": home.secret("hash-key"),
        "BLOB_URL": str(home.blobs),
        "CACHE": str(cache_folder()),
    }
    if plan.gateway(name):
        settings["HTTP_LISTEN"] = plan.address(f"{name}-http")
    if plan.kafka:
        settings |= {"KAFKA": plan.kafka, "KAFKA_OPTIONS": json.dumps(kafka_options(plan))}
    return settings


def kafka_options(plan: Plan) -> dict[str, str]:
    """An existing broker has its own minimum session, and may need a way to log in."""
    return plan.servers.kafka_options if plan.servers.kafka else KAFKA_OPTIONS


def _own_settings(home: Home, plan: Plan, service: str) -> dict[str, str]:
    control = {"CONTROL_ADDRESS": plan.target("control")}
    gateways = {
        "MODEL_GATEWAY_ADDRESS": plan.target("model-gateway"),
        "TOOL_GATEWAY_ADDRESS": plan.target("tool-gateway"),
    }
    if service == "control":
        return gateways | {
            "RUNTIME_ADDRESS": plan.target("runtime"),
            "HTTP_LISTEN": plan.address("http"),
            "OPERATOR_KEY": home.secret("operator-key"),
            "DEFAULT_TENANT_KEY": home.secret("default-tenant-key"),
        }
    if service == "runtime":
        return control | gateways
    return control | {
        "CREDENTIAL_KEY": home.secret(f"{service}-credential-key"),
        "EGRESS_ALLOW": os.environ.get("SURERUN_EGRESS_ALLOW", "public,loopback"),
    }
