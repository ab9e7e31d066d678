import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from surerun_cli.main import main
from surerun_harness.loading import load_suite

SHOP = Path(__file__).parent.parent / "shop"


@pytest.fixture(scope="session")
def suite():
    return load_suite(SHOP)


@pytest.fixture
def suite_with(tmp_path):
    """A copy of the shop, with text replaced: `suite_with(app=("old", "new"))`. An empty `old` appends."""

    def copy(**edits):
        shutil.copytree(SHOP, tmp_path, dirs_exist_ok=True)
        for stem, (old, new) in edits.items():
            file = tmp_path / f"{stem}.yaml"
            text = file.read_text()
            assert old in text
            file.write_text(text.replace(old, new) if old else text + new)
        return load_suite(tmp_path)

    return copy


@pytest.fixture
def surerun():
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
