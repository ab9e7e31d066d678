"""Resolves `ROOTS` with `mvn` and rewrites `jars.lock`: `python -m surerun_cli.stack.pin_jars`."""

import hashlib
import subprocess
import tempfile
from pathlib import Path

from surerun_cli.stack.java import LOCK

# They share one class path. Where two need the same library, the earlier one's version is taken.
ROOTS = (
    "org.apache.kafka:kafka_2.13:4.4.0",
    "org.apache.kafka:connect-runtime:4.4.0",
    "org.slf4j:slf4j-api:1.7.36",
    "org.slf4j:slf4j-simple:1.7.36",
    "io.debezium:debezium-connector-postgres:3.7.1.Final",
)
_ELEMENTS = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>"


def main() -> None:
    dependencies = "".join(f"<dependency>{_ELEMENTS.format(*root.split(':'))}</dependency>" for root in ROOTS)
    project = f"<modelVersion>4.0.0</modelVersion>{_ELEMENTS.format('surerun', 'jars', 1)}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "pom.xml").write_text(f"<project>{project}<dependencies>{dependencies}</dependencies></project>")
        options = ["-DincludeScope=runtime", "-DoutputDirectory=jars", "-Dmdep.useRepositoryLayout=true"]
        subprocess.run(["mvn", "-q", "-B", "-C", "dependency:copy-dependencies", *options], cwd=folder, check=True)
        lines = sorted(_pin(jar.relative_to(folder / "jars"), jar.read_bytes()) for jar in folder.rglob("*.jar"))
    LOCK.write_text("# Coordinates, SHA-256 and size. Written by pin_jars.py.\n" + "".join(lines))


def _pin(path: Path, content: bytes) -> str:
    *group, artifact, version, _ = path.parts
    return f"{'.'.join(group)}:{artifact}:{version} {hashlib.sha256(content).hexdigest()} {len(content)}\n"


if __name__ == "__main__":
    main()
