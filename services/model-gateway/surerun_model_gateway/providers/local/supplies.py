"""Fetches the engine and the weights, once for all homes."""

import os
import platform
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from surerun_kernel.downloads import cache_folder, conda_environment, filled_once, versioned
from surerun_kernel.errors import Invalid, Unavailable

_DEFAULT_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac,"
    "HuggingFaceTB/SmolLM2-360M-Instruct@a10cc1512eabd3dde888204e902eca88bddb4951,"
    "HuggingFaceTB/SmolLM2-1.7B-Instruct@31b70e2e869a7173562077fd711b654946d38674"
)
# On Apple's own processors, conda-forge's build for the CPU is the one that can also use Metal.
_ENGINE = "llama.cpp ==9222" if (sys.platform, platform.machine()) == ("darwin", "arm64") else "llama.cpp ==9222 cpu*"
_FORMAT = "q8_0-1"
"""Changes whenever the converter's output does."""


class Supplies(NamedTuple):
    server: Path
    weights: Path


def revision_of(model: str) -> str:
    """Raises `Invalid` unless the operator allows the model."""
    entries = os.environ.get("SURERUN_LOCAL_MODELS", _DEFAULT_MODELS).replace(",", " ").split()
    allowed = {name: revision or "main" for name, _, revision in (entry.partition("@") for entry in entries)}
    if model not in allowed or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise Invalid(
            f"{model!r} is not among the Hugging Face repositories allowed here ({', '.join(allowed) or 'none'})."
            " Choose one of those, or ask the operator to add it to SURERUN_LOCAL_MODELS."
        )
    return allowed[model]


def prepare(model: str, revision: str = "") -> Supplies:
    """Blocks, with progress on standard error. With everything cached, it returns at once and uses no network."""
    revision = revision or revision_of(model)
    prefix = conda_environment("llama.cpp", [_ENGINE])
    folder = cache_folder() / "models" / versioned(model.replace("/", "--"), [revision, _FORMAT])
    filled_once(folder, lambda _: _fetch(model, revision, folder / "model.gguf"))
    return Supplies(prefix / "bin" / "llama-server", folder / "model.gguf")


def _fetch(model: str, revision: str, target: Path) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read on import
    from huggingface_hub import snapshot_download

    from surerun_model_gateway.providers.local.convert import convert

    # Outside the target's folder, so that an interrupted attempt keeps the files that it has fetched.
    download = target.parent.with_name(f"{target.parent.name}.download")
    print(f"Fetching {model} from Hugging Face (once)", file=sys.stderr, flush=True)
    try:
        wanted = ["config.json", "tokenizer.json", "model*.safetensors"]
        snapshot_download(model, revision=revision, local_dir=download, allow_patterns=wanted)
    except Exception as error:  # the errors of the hub's HTTP client have no common base
        raise Unavailable(
            f"Cannot fetch {model}: {' '.join(str(error).split())[:300]}\n"
            "Check the network and the free space, or set HF_ENDPOINT to a mirror of Hugging Face."
        ) from error
    convert(download, target)
    shutil.rmtree(download)
