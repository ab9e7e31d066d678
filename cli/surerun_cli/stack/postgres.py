"""PostgreSQL as a child process.

It refuses to run as root, so root runs it as `nobody`, who may be unable to reach the cache or the home. Then its
programs go to the system's cache folder, and it inherits its own folder as an open descriptor. The data always stays
in the home, and no folder of the user's is opened up.
"""

import asyncio
import os
import pwd
import signal
import stat
from pathlib import Path
from typing import Any

import platformdirs

from surerun_cli.stack.children import Program, Setup
from surerun_cli.stack.home import Home, write_private
from surerun_cli.stack.ports import LOOPBACK
from surerun_cli.stack.records import Ending
from surerun_kernel.downloads import cache_folder, conda_environment
from surerun_kernel.errors import Invalid

DATABASE = "surerun"

_PACKAGES = ["postgresql=18.6"]
_SETTINGS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",
    "fsync": "on",
    "synchronous_commit": "on",
    "max_connections": 300,
    "shared_buffers": "256MB",
    "min_wal_size": "256MB",
    "max_wal_size": "2GB",
    "max_slot_wal_keep_size": "20GB",
    "io_method": "sync",
    "jit": "off",
    "max_parallel_workers_per_gather": 0,
    "max_logical_replication_workers": 0,
    "log_error_verbosity": "terse",  # a detail would quote the failing row, and with it users' content
    "log_checkpoints": "off",
}


def install() -> Path:
    """Returns the folder of PostgreSQL's programs."""
    if os.geteuid() != 0:
        return conda_environment("postgresql", _PACKAGES) / "bin"
    mask = os.umask(0o022)
    try:
        within = None if _anyone_reaches(cache_folder()) else platformdirs.site_cache_path("surerun")
        return conda_environment("postgresql", _PACKAGES, within=within) / "bin"
    finally:
        os.umask(mask)


def admin_url(home: Home, port: int, database: str = DATABASE) -> str:
    return f"postgresql://postgres:{home.secret('postgres')}@{LOOPBACK}:{port}/{database}"


def program(home: Home, port: int, *, logical: bool) -> Program:
    folder = home.path / "postgres"
    folder.mkdir(0o700, exist_ok=True)
    write_private(folder / "password", home.secret("postgres"))
    write_private(folder / "hba.conf", f"host all all {LOOPBACK}/32 scram-sha-256\n")
    seen_as, options = _hand_over(folder) if os.geteuid() == 0 else (folder, {})
    # A server that has a logical slot does not start without logical decoding, not even to drop the slot.
    logical = logical or any((folder / "data" / "pg_replslot").glob("*"))
    settings = {"port": port, "hba_file": seen_as / "hba.conf", "wal_level": "logical" if logical else "replica"}
    programs = install()
    initdb = [str(programs / "initdb"), f"--pgdata={seen_as / 'draft'}", f"--pwfile={seen_as / 'password'}"]
    initdb += ["--username=postgres", "--auth=scram-sha-256", "--no-instructions", "--encoding=UTF8", "--locale=C"]
    initdb += ["--locale-provider=builtin", "--builtin-locale=C.UTF-8"]
    server = [str(programs / "postgres"), "-D", str(seen_as / "data")]
    return Program(
        "postgres",
        server + [f"--{name}={value}" for name, value in (_SETTINGS | settings).items()],
        {"PATH": os.defpath, "LC_ALL": "C", "TZ": "UTC"},
        Ending(stage=2, signal=signal.SIGINT, grace_seconds=20, workplace=str(folder / "data")),
        Setup(initdb, folder / "draft", folder / "data"),
        options,
    )


async def await_database(home: Home, port: int, name: str = DATABASE) -> None:
    """Waits for the server to start, and creates the database unless it exists."""
    import psycopg

    from surerun_kernel.provisioning import create_database

    server = admin_url(home, port, "postgres")
    while psycopg.pq.PGconn.ping(f"{server}?connect_timeout=2".encode()) != psycopg.pq.Ping.OK:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    await create_database(server, name)


def _hand_over(folder: Path) -> tuple[Path, dict[str, Any]]:
    """Gives the folder to `nobody`. Returns its path as that user can follow it, and how to start the process."""
    user = pwd.getpwnam("nobody")
    inherited = folder.stat().st_uid != user.pw_uid  # as after `cp -r` of a home
    for path in [*(folder.rglob("*") if inherited else folder.iterdir()), folder]:
        os.chown(path, user.pw_uid, user.pw_gid, follow_symlinks=False)
    options = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": [], "cwd": "/"}
    if _anyone_reaches(folder.parent):
        return folder, options
    descriptor = os.open(folder, os.O_RDONLY)
    if not (seen_as := Path(f"/dev/fd/{descriptor}")).joinpath("password").exists():
        raise Invalid(
            f"PostgreSQL cannot run as root, and no other user can reach {folder}. "
            "Run this as an ordinary user, or set SURERUN_HOME to a folder such as /var/lib/surerun."
        )
    return seen_as, {**options, "pass_fds": [descriptor]}


def _anyone_reaches(folder: Path) -> bool:
    return all(path.stat().st_mode & stat.S_IXOTH for path in (folder, *folder.parents) if path.exists())
