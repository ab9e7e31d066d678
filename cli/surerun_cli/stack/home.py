"""The folder that holds one stack's data, secrets and logs."""

import json
import os
import secrets
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surerun_kernel.errors import Invalid


@dataclass(frozen=True, slots=True)
class Home:
    path: Path

    @classmethod
    def from_environment(cls) -> "Home":
        return cls(Path(os.environ.get("SURERUN_HOME") or "~/.surerun").expanduser().resolve())

    @property
    def run(self) -> Path:
        return self.path / "run"

    @property
    def records(self) -> Path:
        return self.run / "processes"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def blobs(self) -> Path:
        return self.path / "blobs"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def create(self) -> "Home":
        """Others may pass through the home, as PostgreSQL must under root, but everything in it is private."""
        try:
            self.path.mkdir(0o711, parents=True, exist_ok=True)
            for folder in (self.run, self.records, self.logs, self.blobs):
                folder.mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise Invalid(f"Cannot use {self.path}: {error.strerror}. Set SURERUN_HOME to another folder.") from error
        return self

    def secret(self, name: str) -> str:
        """A secret that is made at its first use and never changes. For the holder of the home's lock."""
        path = self.path / "secrets.json"
        known: dict[str, str] = read_json(path) or {}
        if name not in known:
            known[name] = f"sr_{secrets.token_urlsafe(32)}"
            write_json(path, known, durable=True)
        return known[name]


def read_json(path: Path) -> Any:
    """The file's value, or None without the file."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise Invalid(f"Cannot read {path}: {error}. Restore that file, or choose another SURERUN_HOME.") from error


def write_json(path: Path, value: Mapping[str, Any], *, durable: bool = False) -> None:
    write_private(path, json.dumps(value, indent=2) + "\n", durable=durable)


def write_private(path: Path, text: str, *, durable: bool = False) -> None:
    """Replaces the file in one step, with mode 600."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, prefix=".", delete=False) as draft:
        draft.write(text)
        draft.flush()
        if durable:
            os.fsync(draft.fileno())
    Path(draft.name).replace(path)
    if durable:
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
