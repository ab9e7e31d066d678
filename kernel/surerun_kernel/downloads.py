"""Programs fetched once from their makers' packages, into a folder that every home shares."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import platformdirs

from surerun_kernel.errors import Unavailable

_COMPLETE = ".complete"


def cache_folder() -> Path:
    return Path(os.environ.get("SURERUN_CACHE") or platformdirs.user_cache_path("surerun")).expanduser().resolve()


def versioned(name: str, pins: Iterable[str]) -> str:
    """A folder name that changes with the pins, so that two versions of Surerun never share an installation."""
    return f"{name}-{hashlib.sha256(' '.join(sorted(pins)).encode()).hexdigest()[:10]}"


def filled_once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Returns `folder` once `fill` has run on it to the end, in this process or another. Blocks.

    The folder is filled in place, because installed programs record their own path. What an interrupted attempt left
    behind is discarded.
    """
    if (folder / _COMPLETE).exists():
        return folder
    from filelock import FileLock

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{folder.name}.lock")):
            if not (folder / _COMPLETE).exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                (folder / _COMPLETE).touch()
    except OSError as error:
        raise Unavailable(
            f"Cannot fill {folder}: {error}. Make room, or set SURERUN_CACHE to another folder."
        ) from error
    return folder


def conda_environment(name: str, specs: Sequence[str], *, within: Path | None = None) -> Path:
    """Installs conda-forge's packages, unless they are there already, and returns their prefix. Blocks.

    The prefix lies in the cache unless `within` names another folder. `SURERUN_CONDA_CHANNEL` names a mirror.
    """

    def fill(prefix: Path) -> None:
        print(f"Fetching {', '.join(specs)} from conda-forge (once)", file=sys.stderr, flush=True)
        # In a process of its own, because rattler's threads cannot be interrupted, and would go on writing.
        command = [sys.executable, "-P", "-m", __name__, str(prefix), *specs]
        installer = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=False)
        if installer.returncode:
            raise Unavailable(
                f"Cannot fetch {', '.join(specs)}: {installer.stdout.strip() or 'the installer was stopped'}\n"
                "Check the network and try again, or set SURERUN_CONDA_CHANNEL to a mirror of conda-forge."
            )

    return filled_once((within or cache_folder()) / "programs" / versioned(name, specs), fill)


async def _install(prefix: str, *specs: str) -> int:
    import rattler

    channel = os.environ.get("SURERUN_CONDA_CHANNEL") or "conda-forge"
    downloads = cache_folder() / "conda"
    try:
        gateway = rattler.Gateway(downloads / "repodata", show_progress=True)
        records = await rattler.solve([channel], specs, gateway, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, downloads / "packages", show_progress=True)
    except Exception as error:  # rattler's errors have no common base
        print(error, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    import asyncio

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os._exit(asyncio.run(_install(*sys.argv[1:])))  # rattler's threads panic if they outlive the interpreter
