"""A pinned environment for each Python peer, so that its packages never meet Surerun's."""

import subprocess
import sys
from pathlib import Path

from benchmarks.processes import ROOT
from surerun_kernel.downloads import filled_once, versioned


def python(peer: str, requirements: str) -> Path:
    """The interpreter of the environment that a file in `requirements/` pins. It is made on first use."""
    pins = ROOT / "requirements" / requirements

    def fill(folder: Path) -> None:
        print(f"Installing {peer} (once)", file=sys.stderr)
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
        options = ["--compile-bytecode", "--require-hashes", "--requirement", str(pins)]
        subprocess.run([*uv, "pip", "install", "--python", folder / "bin" / "python", *options], check=True)

    name = versioned(peer.lower(), [sys.version, pins.read_text()])
    return filled_once(ROOT / ".build" / name, fill) / "bin" / "python"
