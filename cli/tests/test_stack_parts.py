"""Provisioning, downloads and supervision, each by itself."""

import dataclasses
import hashlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import psycopg
import pytest

from surerun_cli.stack import java
from surerun_cli.stack.children import Children, Program
from surerun_cli.stack.home import Home, write_json
from surerun_cli.stack.ports import Claims
from surerun_cli.stack.records import Ending, Record, end_all
from surerun_cli.stack.relay import Relay
from surerun_cli.stack.tails import Tail
from surerun_kernel.downloads import conda_environment, filled_once
from surerun_kernel.errors import Unavailable
from surerun_kernel.provisioning import RELAY, provision, read_slot

APPEND = (
    "INSERT INTO runtime.events (tenant, topic, entity, revision, key, envelope, body)"
    " VALUES ('t', 'run-events', 'r', %s, 't/r', %s, 'what a user wrote')"
)


def sql(url, query, *params):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, params)
        return cursor.fetchall() if cursor.description else None


@pytest.fixture
async def on_kafka(postgres):
    yield dataclasses.replace(postgres, kafka=True)
    await provision(postgres)


def test_a_service_reads_only_the_outboxes_of_the_others(postgres):
    sql(postgres.url("runtime"), APPEND, 1, b"envelope")
    assert sql(postgres.url("control"), "SELECT envelope FROM runtime.outbox") == [(b"envelope",)]
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        sql(postgres.url("control"), "SELECT body FROM runtime.events")


async def test_on_kafka_no_service_logs_in_before_the_slot_exists_or_reads_another(postgres, on_kafka):
    with pytest.raises(psycopg.OperationalError, match="password"):
        sql(on_kafka.url("runtime"), "SELECT 1")
    await provision(on_kafka)
    for url in (on_kafka.url("control"), on_kafka.url(RELAY)):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            sql(url, "SELECT 1 FROM runtime.outbox")
    with pytest.raises(psycopg.OperationalError, match="password"):
        sql(postgres.url("runtime"), "SELECT 1")


async def test_the_slot_carries_the_earlier_log_once_in_order_and_never_a_body(postgres, on_kafka):
    for revision in (1, 2):
        sql(postgres.url("runtime"), APPEND, revision, b"envelope-%d" % revision)
    await provision(on_kafka)
    await provision(on_kafka)
    sql(on_kafka.url("runtime"), APPEND, 3, b"envelope-3")
    changes = sql(
        on_kafka.admin_url,
        "SELECT data FROM pg_logical_slot_peek_binary_changes("
        "%s, NULL, NULL, 'proto_version', '1', 'publication_names', 'surerun', 'binary', 'true')",
        on_kafka.slot,
    )
    stream = b"".join(data for (data,) in changes)
    assert [part[:1] for part in stream.split(b"envelope-")[1:]] == [b"1", b"2", b"3"]
    assert b"what a user wrote" not in stream


async def test_a_dropped_slot_is_reported_and_made_again_with_the_log(on_kafka):
    await provision(on_kafka)
    sql(on_kafka.url("runtime"), APPEND, 1, b"envelope")
    sql(on_kafka.admin_url, "SELECT pg_drop_replication_slot(%s)", on_kafka.slot)
    assert await Relay("", on_kafka).health() == "slot missing"
    await provision(on_kafka)
    assert (await read_slot(on_kafka)).wal_status == "reserved"
    assert sql(on_kafka.admin_url, "SELECT envelope FROM runtime.repeats") == [(b"envelope",)]


def test_a_folder_is_filled_once_however_many_ask_and_afresh_after_a_failure(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        filled_once(tmp_path / "program", interrupted)
    fills = []
    with ThreadPoolExecutor(8) as threads:
        folders = set(threads.map(lambda _: filled_once(tmp_path / "program", fills.append), range(8)))
    assert list(folders) == fills == [tmp_path / "program"]
    assert not (tmp_path / "program" / "half").exists()


def test_jars_come_from_the_mirror_and_must_match_their_checksums(tmp_path, monkeypatch):
    monkeypatch.setenv("SURERUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SURERUN_MAVEN_URL", (tmp_path / "mirror").as_uri())
    lock, jar = tmp_path / "jars.lock", tmp_path / "mirror/org/example/tiny/1/tiny-1.jar"
    lock.write_text(f"org.example:tiny:1 {hashlib.sha256(b'right').hexdigest()} 5\n")
    with pytest.raises(Unavailable, match="set SURERUN_MAVEN_URL"):
        java.install_jars(lock)
    jar.parent.mkdir(parents=True)
    jar.write_bytes(b"wrong")
    with pytest.raises(Unavailable, match="checksum"):
        java.install_jars(lock)
    jar.write_bytes(b"right")
    assert [found.read_bytes() for found in java.install_jars(lock).glob("*.jar")] == [b"right"]


def test_a_dead_childs_own_children_end_before_it_starts_again(tmp_path):
    home = Home(tmp_path).create()

    def started(restarts):
        deadline = time.monotonic() + 30
        while True:
            record = Record.read(home, "parent")
            if record and record.restarts == restarts and record.process().children():
                return record.process()
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with Children(home) as children:
        children.start(Program("parent", ["/bin/sh", "-c", "sleep 60 & wait"], {}))
        first = started(0)
        (orphan,) = first.children()
        first.kill()
        started(1)
        assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE


def test_a_stranger_with_a_recorded_id_is_never_signalled(tmp_path):
    home = Home(tmp_path).create()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        record = Record.write(home, "runtime", stranger.pid, Ending())
        write_json(home.records / "runtime.json", {**dataclasses.asdict(record), "created": record.created - 100})
        assert end_all(home) == []
        stranger.communicate(b"\n")
    assert stranger.returncode == 0


def test_two_stacks_never_choose_the_same_free_port():
    with Claims() as first, Claims() as second:
        port = first.take_any()
        assert second.take_any([port]) != port


def test_a_tail_gives_whole_lines_once(tmp_path):
    log = tmp_path / "a.log"
    log.write_text("old\nnew\nha")
    tail = Tail(log, last=1)
    assert tail.read() == ["new"]
    with log.open("a") as appending:
        appending.write("lf\n")
    assert tail.read() == ["half"]


def test_a_channel_without_the_package_is_an_error_that_names_the_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("SURERUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SURERUN_CONDA_CHANNEL", (tmp_path / "mirror").as_uri())
    with pytest.raises(Unavailable, match="set SURERUN_CONDA_CHANNEL"):
        conda_environment("postgresql", ["postgresql"])
