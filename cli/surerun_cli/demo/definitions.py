"""The definitions that the demo applies, on the model that its user chose."""

import os
from importlib.resources import files
from typing import Any

import click
import yaml
from pydantic import ValidationError

from surerun_kernel.definitions.models import Model

_SERVERS = {"ollama": ("http://127.0.0.1:11434/v1", None), "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY")}


def choose_model(name: str | None, base_url: str | None, api_key_env: str | None) -> Model:
    """Raises `click.UsageError` for a choice that cannot work, before anything is fetched or started."""
    fields: dict[str, Any] = yaml.safe_load(_shipped()[0])
    server, _, rest = (name or "").partition("/")
    if base_url and not name:
        raise click.UsageError("--base-url needs --model, with the name that the server gives the model.")
    if server in _SERVERS and not base_url:
        name, base_url, api_key_env = rest, _SERVERS[server][0], api_key_env or _SERVERS[server][1]
    if base_url:
        # No temperature: some reasoning models refuse one.
        fields = {"kind": "Model", "name": "main", "model": name, "base_url": base_url, "api_key_env": api_key_env}
    elif api_key_env:
        raise click.UsageError("--api-key-env needs --base-url, or a --model that starts with openai/ or ollama/.")
    elif server == "local":
        fields["model"] = rest
    elif name:
        raise click.UsageError("Write --model as ollama/NAME, openai/NAME or local/REPOSITORY, or add --base-url.")
    try:
        model = Model(**fields)
    except ValidationError as error:
        problem = error.errors()[0]
        option = str(problem["loc"][0]).replace("_", "-")
        raise click.UsageError(f"--{option}: {problem['msg'].removeprefix('Value error, ')}.") from None
    if model.api_key_env and not os.environ.get(model.api_key_env):
        raise click.UsageError(f"The variable {model.api_key_env} is not set. Put the provider's API key in it.")
    return model


def source(model: Model, tool_port: int) -> str:
    chosen = yaml.safe_dump(model.model_dump(mode="json", exclude_unset=True), sort_keys=False)
    return f"{chosen}---\n{_shipped()[1].replace(':PORT/', f':{tool_port}/')}"


def _shipped() -> list[str]:
    """The model's document, and the rest."""
    return files("surerun_cli.demo").joinpath("apps.yaml").read_text(encoding="utf-8").split("---\n", 1)
