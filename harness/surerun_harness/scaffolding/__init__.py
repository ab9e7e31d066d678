"""The files that `surerun init` writes: a small app with its suite, or a suite for an app that exists."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.resources import files
from os.path import lexists
from pathlib import Path

from surerun_harness.json_schemas import SCHEMAS, schema_of
from surerun_kernel.errors import Invalid

SCHEMA_FOLDER = ".schemas"


def starter() -> dict[str, str]:
    folder = files(__name__) / "starter"
    return {name: (folder / name).read_text("utf-8") for name in ("app.yaml", "tools.py", "world.py", "suite.yaml")}


def schema_files() -> dict[str, str]:
    return {f"{kind}.json": json.dumps(schema_of(kind), indent=2) + "\n" for kind in SCHEMAS}


def create(folder: Path, texts: Mapping[str, str]) -> list[Path]:
    """Writes them all or none, and overwrites nothing. The schemas go with them, unless they are there."""
    if taken := [str(folder / name) for name in texts if lexists(folder / name)]:
        raise Invalid(f"Nothing was written, since this would overwrite {', '.join(taken)}. Choose another folder.")
    wanted = {folder / name: text for name, text in texts.items()}
    schemas = {folder / SCHEMA_FOLDER / name: text for name, text in schema_files().items()}
    wanted |= {path: text for path, text in schemas.items() if not lexists(path)}
    with ExitStack() as undo:
        for path, text in wanted.items():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("x", encoding="utf-8") as file:
                    undo.callback(path.unlink)
                    file.write(text)
            except OSError as error:
                raise Invalid(f"Cannot write {path}: {error.strerror}. Choose another folder.") from None
        undo.pop_all()
    return list(wanted)
