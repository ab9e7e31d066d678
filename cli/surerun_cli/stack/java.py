"""The JVM, and the jars of Kafka, Kafka Connect and Debezium, which `jars.lock` pins by coordinates and checksum."""

import hashlib
import http.client
import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from surerun_kernel.downloads import cache_folder, conda_environment, filled_once, versioned
from surerun_kernel.errors import Unavailable

JDK = "openjdk=25.0.2"
LOCK = Path(__file__).with_name("jars.lock")
ENVIRONMENT = {"PATH": os.defpath, "LC_ALL": "C.UTF-8", "MALLOC_ARENA_MAX": "2"}

_CENTRAL = "https://repo.maven.apache.org/maven2"
_ATTEMPTS = 3
_OPTIONS = [
    # The serial collector and the quick compiler alone start soonest, and leave most of a small machine to the rest.
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:-UsePerfData",
    "-XX:+DisableAttachMechanism",
    "-Xms96m",
    "-Xmx512m",
    "--enable-native-access=ALL-UNNAMED",
    "--sun-misc-unsafe-memory-access=allow",
    "-Djava.awt.headless=true",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss.SSSXXX",
    "-Dorg.slf4j.simpleLogger.showThreadName=false",
]


class Jar(NamedTuple):
    coordinates: str
    """group:artifact:version"""
    sha256: str
    size: int

    @property
    def path(self) -> str:
        """Where it lies in a Maven repository."""
        group, artifact, version = self.coordinates.split(":")
        return f"{group.replace('.', '/')}/{artifact}/{version}/{artifact}-{version}.jar"


def command(main_class: str, scratch: Path, *options: str) -> list[str]:
    """The command that runs a class of the pinned jars. Downloads what is missing."""
    java = conda_environment("openjdk", [JDK]) / "lib" / "jvm" / "bin" / "java"
    return [str(java), *_OPTIONS, f"-Djava.io.tmpdir={scratch}", *options, "-cp", f"{install_jars()}/*", main_class]


def install() -> None:
    conda_environment("openjdk", [JDK])
    install_jars()


def install_jars(lock: Path = LOCK) -> Path:
    pins = [line.split() for line in lock.read_text().splitlines() if not line.startswith("#")]
    jars = [Jar(coordinates, sha256, int(size)) for coordinates, sha256, size in pins]
    folder = cache_folder() / "programs" / versioned("kafka", (jar.sha256 for jar in jars))
    return filled_once(folder, lambda _: _fetch_all(jars, folder))


def _fetch_all(jars: list[Jar], folder: Path) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress

    columns = ("Fetching Kafka and Debezium from Maven Central (once)", BarColumn(), DownloadColumn())
    fetchers = ThreadPoolExecutor(8)
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task("", total=sum(jar.size for jar in jars))
        try:
            for fetched in as_completed([fetchers.submit(_fetch, jar, folder) for jar in jars]):
                progress.advance(bar, fetched.result())
        finally:
            fetchers.shutdown(cancel_futures=True)


def _fetch(jar: Jar, folder: Path) -> int:
    content = _download(jar)
    if hashlib.sha256(content).hexdigest() != jar.sha256:
        raise Unavailable(
            f"{jar.coordinates} does not match its pinned checksum. Check SURERUN_MAVEN_URL or the proxy."
        )
    (folder / f"{jar.coordinates.replace(':', '-')}.jar").write_bytes(content)
    return jar.size


def _download(jar: Jar, attempt: int = 1) -> bytes:
    repository = (os.environ.get("SURERUN_MAVEN_URL") or _CENTRAL).rstrip("/")
    try:
        with urllib.request.urlopen(f"{repository}/{jar.path}", timeout=30) as response:
            return bytes(response.read())
    except (OSError, ValueError, http.client.HTTPException) as error:
        if attempt == _ATTEMPTS:
            raise Unavailable(
                f"Cannot fetch {jar.coordinates}: {error}\n"
                "Check the network and try again, or set SURERUN_MAVEN_URL to a mirror of Maven Central."
            ) from error
    time.sleep(attempt / 4)
    return _download(jar, attempt + 1)


def properties(settings: dict[str, object]) -> str:
    """A properties file. Java reads it as Latin-1, so whatever else a path holds is escaped."""

    def escaped(value: object) -> str:
        units = memoryview(str(value).encode("utf-16")).cast("H")[1:]
        return "".join(chr(unit) if 32 <= unit < 127 and chr(unit) != "\\" else f"\\u{unit:04x}" for unit in units)

    return "".join(f"{name}={escaped(value)}\n" for name, value in settings.items())
