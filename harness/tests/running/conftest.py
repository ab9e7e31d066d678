from pathlib import Path

import pytest
from click.testing import CliRunner

from surerun_cli.main import main
from surerun_harness import scaffolding


@pytest.fixture
def surerun(tmp_path, monkeypatch):
    """Runs the command in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def starter(surerun):
    """Writes `init`'s files into `shop`, edited: `starter(world=("old", "new"))`. An empty `old` appends."""

    def write(**edits):
        Path("shop").mkdir(exist_ok=True)
        for name, text in scaffolding.starter().items():
            old, new = edits.get(Path(name).stem, ("", ""))
            assert old in text
            Path("shop", name).write_text(text.replace(old, new) if old else text + new)

    return write
