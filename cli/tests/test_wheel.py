import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def source_files():
    """By their names in a wheel. Links are followed, since the Avro schemas reach the kernel through one."""
    for package in [*ROOT.glob("[a-z]*/surerun*/__init__.py"), *ROOT.glob("services/*/surerun*/__init__.py")]:
        for folder, _, names in os.walk(package.parent, followlinks=True):
            for path in (Path(folder, name) for name in names if not name.startswith(".")):
                if "__pycache__" not in path.parts:
                    yield path.relative_to(package.parent.parent).as_posix(), path


def test_the_wheel_holds_every_module_and_data_file_of_the_source_tree(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    sources = dict(source_files())

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == set(sources)
        assert [name for name, path in sources.items() if wheel.read(name) != path.read_bytes()] == []
    assert {".sql", ".avsc", ".jinja", ".lock", ".typed"} <= {path.suffix for path in sources.values()}
