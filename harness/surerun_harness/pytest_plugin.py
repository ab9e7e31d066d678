"""Shows each scenario of a suite as a test, and its gate as one more.

pytest loads this module in every project that has Surerun installed. So it imports nothing of the harness, and collects
only the suites that the `surerun_suites` setting or `--surerun` names.
"""

from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("surerun_suites", "Surerun suites to collect, as glob patterns from the root directory.", "args")
    parser.getgroup("surerun").addoption(
        "--surerun", action="store_true", help="Collect the YAML and JSON files that are named as Surerun suites."
    )


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    config = parent.config
    if file_path.suffix not in (".yaml", ".yml", ".json"):
        return None
    named = config.getoption("surerun") and parent.session.isinitpath(file_path)
    if not (named or _matches(file_path, config.rootpath, config.getini("surerun_suites"))):
        return None
    from surerun_harness.pytest_items import SuiteFile

    return SuiteFile.from_parent(parent, path=file_path)


def _matches(path: Path, root: Path, patterns: Sequence[str]) -> bool:
    return path.is_relative_to(root) and any(fnmatch(path.relative_to(root).as_posix(), each) for each in patterns)
