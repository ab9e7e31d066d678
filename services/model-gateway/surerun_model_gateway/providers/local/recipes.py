"""The command lines of the engines: llama.cpp on a CPU, and vLLM on GPUs."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from surerun_kernel.downloads import cache_folder
from surerun_model_gateway.providers.local.settings import LocalSettings
from surerun_model_gateway.providers.local.supplies import Supplies, revision_of

_TEMPLATE = Path(__file__).with_name("chat.jinja")
_CONTEXT_TOKENS = 8192


@dataclass(frozen=True, slots=True)
class Recipe:
    """All that an engine is made from. It may travel to another machine, so it names nothing of this one."""

    model: str
    revision: str
    cpus: int | None
    gpus: int
    vllm: str
    vllm_arguments: str

    @classmethod
    def of(cls, model: str, given: LocalSettings) -> Self:
        """Raises `Invalid` unless the operator allows the model."""
        revision = revision_of(model)
        return cls(model, revision, given.local_cpus, given.local_gpus, given.local_vllm, given.local_vllm_arguments)

    @property
    def slots(self) -> int:
        """Calls at a time. In llama.cpp they would share the context, and one could crowd out another."""
        return 32 if self.gpus else 1


class Launch(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str]
    probe: str
    """A path that needs the key, and answers once the model is loaded."""
    start_seconds: float
    remedy: str


def llama_cpp(recipe: Recipe, supplies: Supplies, port: int, key: str) -> Launch:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    options = {
        "--model": supplies.weights,
        "--chat-template-file": _TEMPLATE,
        "--host": "127.0.0.1",
        "--port": port,
        "--ctx-size": _CONTEXT_TOKENS,
        "--threads": recipe.cpus or min(usable or 1, psutil.cpu_count(logical=False) or 8, 8),
        "--parallel": recipe.slots,
        "--cache-ram": 0,
    }
    command = [str(supplies.server), "--jinja", "--offline", "--no-webui", "--no-slots", *_words(options)]
    # Its threads sleep when they have no work: spinning ones slow each other down a hundredfold on a busy machine.
    environment = {"LLAMA_API_KEY": key, "OMP_WAIT_POLICY": "passive"}
    remedy = f"Check the free memory, or delete {supplies.weights.parent} to fetch the model again."
    return Launch("llama.cpp", command, environment, "/props", 120, remedy)


def vllm(recipe: Recipe, port: int, key: str) -> Launch:
    options = {
        "--revision": recipe.revision,
        "--host": "127.0.0.1",
        "--port": port,
        "--tensor-parallel-size": recipe.gpus,
        "--distributed-executor-backend": "mp" if recipe.gpus > 1 else "uni",  # never a Ray of its own
        "--max-num-seqs": recipe.slots,
        "--tool-call-parser": "hermes",
        "--allowed-media-domains": "none.invalid",  # or a prompt could make it fetch any address
    }
    if "smollm2" in recipe.model.lower():  # its own template drops the tools
        options["--chat-template"] = _TEMPLATE
    own = [*_words(options), "--enable-auto-tool-choice"]
    command = [recipe.vllm, "serve", recipe.model, *own, *shlex.split(recipe.vllm_arguments)]
    environment = {
        "VLLM_CACHE_ROOT": str(cache_folder() / "vllm"),
        **{name: value for name, value in os.environ.items() if not name.startswith(("SURERUN_", "RAY_", "OTEL_"))},
        "VLLM_API_KEY": key,
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    remedy = "Check SURERUN_LOCAL_VLLM, SURERUN_LOCAL_VLLM_ARGUMENTS and the GPUs' free memory."
    return Launch("vLLM", command, environment, "/v1/models", 1800, remedy)  # it fetches the weights itself


def _words(options: Mapping[str, object]) -> list[str]:
    return [str(word) for option in options.items() for word in option]
