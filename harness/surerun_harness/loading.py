"""Reads a suite. Nothing is ever skipped: whatever is wrong is a `ScenarioLoadError`, with where it is."""

import inspect
import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from pydantic import BaseModel

from surerun import errors, sources
from surerun_control import releasing
from surerun_harness import references
from surerun_harness.record import digest
from surerun_harness.scenario import Fields, Scenario
from surerun_harness.script import Script
from surerun_harness.suite import Dataset, ScenarioLoadError, Suite, SuiteFile
from surerun_harness.world import Simulator
from surerun_kernel.definitions import loading as definitions
from surerun_kernel.definitions.apps import App
from surerun_kernel.definitions.documents import Node, read
from surerun_kernel.definitions.problems import Problems
from surerun_kernel.definitions.tools import Tool
from surerun_kernel.definitions.validation import validate
from surerun_kernel.definitions.values import Strict
from surerun_kernel.errors import Invalid

Shape = TypeVar("Shape", bound=BaseModel)

_SUFFIXES = (".yaml", ".yml", ".json", ".jsonl")
_READ_APART = ("scripts", "scenarios", "defaults")


class _Records(Strict):
    records: tuple[Fields, ...]


class _About(Problems):
    """Names the scenario in each of its problems, and takes a negative line to be one of the suite's defaults."""

    def __init__(self, own: Problems, suite: Problems, id: str) -> None:
        self._own, self._suite, self._id = own, suite, id

    def add(self, line: int, message: str) -> None:
        about = f"scenario `{self._id}`: " if self._id else ""
        if line < 0:
            self._suite.stop(-line, f"`defaults`, as {about or 'merged: '}{message}")
        self._own.add(line, about + message)


def load_suite(path: str | os.PathLike[str]) -> Suite:
    """`path` is a suite's file, or the folder of a `suite.yaml`. Loading runs the world's module."""
    path = Path(path)
    try:
        return _Loader(path / "suite.yaml" if path.is_dir() else path).suite()
    except (Invalid, errors.Invalid) as error:
        raise ScenarioLoadError(str(error)) from None


def load_scenario(suite: Suite, text: str) -> Scenario:
    """One more scenario, from YAML or JSON, with the suite's defaults and checks."""
    try:
        problems = Problems("")
        nodes = _items(read(text, problems)) or [Node({}, 1)]
        scenario = _Loader(suite.path).scenario(suite, nodes[0], problems)
        problems.raise_any()
    except (Invalid, errors.Invalid) as error:
        raise ScenarioLoadError(str(error)) from None
    assert scenario
    return scenario


def load_catalog(paths: Sequence[Path]) -> releasing.Catalog:
    """Of files and folders of definitions, and Python files of `@surerun.tool` functions, which are never called."""
    found: dict[tuple[str, str], definitions.Located] = {}
    for path in (file for given in paths for file in _files(given)):
        source = sources.load(path)
        text = _tool_definitions(path, source.text) if path.suffix == ".py" else source.text
        for located in definitions.load(text, source.filename):
            found[located.definition.kind, located.definition.name] = located
    releasing.plan(catalog := releasing.Catalog({}, {}), list(found.values()), None)
    return catalog


def _tool_definitions(path: Path, source: str) -> str:
    """As `surerun tools serve` applies them. The address is a binding, so the release is the same."""
    from surerun.functions import tools_in

    if not (tools := tools_in(vars(_imported(path, source, "the tools")))):
        raise Invalid(f"{path} has no tools. Put `@surerun.tool` above a function.")
    return json.dumps([tool.definition("http://127.0.0.1", "SURERUN_TOOL_SECRET") for tool in tools])


class _Loader:
    def __init__(self, path: Path) -> None:
        self._path = path
        documents, self._problems = _read(path)
        if len(documents) != 1 or not isinstance(documents[0].value, dict):
            self._problems.stop(1, "a suite is one mapping, with `app`, `world` and `scenarios`.")
        self._root = documents[0]
        self._keys = {key: node for key, node in documents[0].value.items() if not node.is_null}
        self._defaults = _negated(self._keys.get("defaults") or Node({}, 1))

    def suite(self) -> Suite:
        own = {key: node for key, node in self._keys.items() if key not in _READ_APART}
        file = _validated(replace(self._root, value=own), SuiteFile, self._problems)
        self._check_defaults()
        catalog = load_catalog([self._file(name, "app", index) for index, name in enumerate(file.app)])
        simulators, version = self._world(file, catalog.names("Tool"))
        suite = Suite(
            self._path, file, catalog, self._app(file, catalog), simulators, version, self._datasets(file), {}, (), {}
        )
        self._check_simulators(suite)
        suite = replace(suite, scripts=self._scripts())
        scenarios, places = self._scenarios(suite)
        return replace(suite, scenarios=scenarios, places=places)

    def scenario(self, suite: Suite, node: Node, problems: Problems) -> Scenario | None:
        id = node.child("id")
        about = _About(problems, self._problems, id.value[:128] if id and isinstance(id.value, str) else "")
        node = _merged(self._defaults, node)
        if (stimulus := node.child("stimulus")) and isinstance(node.value, dict):
            node.value["stimulus"] = _as_turns(stimulus)
        if scenario := validate(node, Scenario, about):
            for path, message in references.problems(suite, scenario):
                about.add(node.find(*path).line, message)
        return scenario

    def _check_defaults(self) -> None:
        if not isinstance(self._defaults.value, dict):
            self._problems.stop(-self._defaults.line, "`defaults` is a mapping, with keys that a scenario may have.")
        expectations = self._defaults.child("expectations") or Node({}, 1)
        for key in ("pass_criteria", "control_fixture"):
            if node := expectations.child(key):
                self._problems.stop(-node.line, f"`defaults` cannot set `{key}`. Put it in the scenario.")

    def _file(self, name: str, *key: str | int) -> Path:
        if not (path := self._path.parent / name).exists():
            self._problems.stop(self._root.find(*key).line, f"there is no file or folder {path}.")
        return path

    def _app(self, file: SuiteFile, catalog: releasing.Catalog) -> App:
        apps = {name: app for name in catalog.names("App") if isinstance(app := catalog.get("App", name), App)}
        name = file.app_name or (next(iter(apps)) if len(apps) == 1 else "")
        if name not in apps:
            remedy = f"Set `app_name` to one of: {', '.join(apps)}." if apps else "Add one, with `kind: App`."
            line = self._root.find("app_name" if file.app_name else "app").line
            self._problems.stop(line, f"these files do not define the one app to test. {remedy}")
        return apps[name]

    def _world(self, file: SuiteFile, tools: list[str]) -> tuple[dict[str, Simulator], str]:
        if file.world is None:
            return {}, ""
        path = self._file(file.world, "world")
        source = sources.load(path).text
        module = _imported(path, source)
        functions = {name: getattr(module, name.replace("-", "_"), None) for name in tools}
        return {name: f for name, f in functions.items() if callable(f)}, _version(source)

    def _check_simulators(self, suite: Suite) -> None:
        line = self._root.find("world").line
        for name, spec in (suite.manifest.tools | suite.manifest.support).items():
            if not isinstance(tool := suite.definitions.get(("Tool", name)), Tool):
                continue
            names: Any = spec.parameters.get("properties") or ()
            signature = f"def {name.replace('-', '_')}({', '.join(['world', *names])})"
            if tool.mcp and "parameters" not in tool.model_fields_set:
                remedy = "No server is asked here, so write them in its definition, as `surerun tools import` does"
                self._problems.add(self._root.find("app").line, f"`{name}` has no `parameters`. {remedy}.")
            elif name not in suite.simulators:
                where = suite.file.world or "a Python file, and name that as `world`"
                self._problems.add(line, f"`{name}` is not simulated. Add `{signature}` to {where}.")
            elif inspect.iscoroutinefunction(suite.simulators[name]):
                self._problems.add(line, f"`{name}` is async. Write a plain `{signature}`.")
        self._problems.raise_any()

    def _datasets(self, file: SuiteFile) -> dict[str, Dataset]:
        catalog = {}
        for key, given in (("collections", file.collections), ("datasets", file.datasets)):
            for name, records in given.items():
                if name in catalog:
                    self._problems.stop(self._root.find(key, name).line, f"`{name}` is a collection too. Rename it.")
                if isinstance(records, str):
                    documents, problems = _read(self._file(records, key, name))
                    records = _validated(Node({"records": Node(_items(documents), 1)}, 1), _Records, problems).records
                catalog[name] = Dataset.of(records)
        return catalog

    def _scripts(self) -> dict[str, Script]:
        node = self._keys.get("scripts")
        if node is None and not (self._path.parent / "scripts").is_dir():
            return {}
        if node is None or isinstance(node.value, str):
            files = _files(self._file(str(node.value) if node else "scripts", "scripts"))
            stems = [path.stem for path in files]
            if twice := next((path for path in files if stems.count(path.stem) > 1), None):
                raise Invalid(f"{twice}: another script is named `{twice.stem}` too. Rename one.")
            return {path.stem: _script(*_read(path)) for path in files}
        if isinstance(node.value, list):
            self._problems.stop(node.line, "`scripts` is a folder, or a mapping from each name to its rules or file.")
        return {
            name: _script(*_read(self._file(given.value, "scripts", name)))
            if isinstance(given.value, str)
            else _script([given], self._problems)
            for name, given in node.value.items()
        }

    def _scenarios(self, suite: Suite) -> tuple[tuple[Scenario, ...], dict[str, tuple[Path, int]]]:
        scenarios: list[Scenario] = []
        places: dict[str, tuple[Path, int]] = {}
        for path, nodes, problems in self._scenario_sources():
            for node in nodes:
                if (scenario := self.scenario(suite, node, problems)) is None:
                    continue
                if first := places.get(scenario.id):
                    cause = f"scenario `{scenario.id}`: this id is already used at {first[0]}:{first[1]}"
                    problems.add(node.find("id").line, f"{cause}. Rename one.")
                places.setdefault(scenario.id, (path, node.line))
                scenarios.append(scenario)
            problems.raise_any()
        if not scenarios:
            self._problems.stop(self._root.find("scenarios").line, "the suite has no scenarios. Write at least one.")
        return tuple(scenarios), places

    def _scenario_sources(self) -> Iterator[tuple[Path, list[Node], Problems]]:
        given = _items([self._keys.get("scenarios") or Node("scenarios", 1)])
        for index, node in enumerate(given):
            for path in _files(self._file(node.value, "scenarios", index)) if isinstance(node.value, str) else ():
                documents, problems = _read(path)
                yield path, _items(documents), problems
        yield self._path, [node for node in given if not isinstance(node.value, str)], self._problems


def _read(path: Path) -> tuple[list[Node], Problems]:
    source = sources.load(path)
    problems = Problems(source.filename)
    return read(source.text, problems), problems


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES)
    return sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))


def _items(documents: list[Node]) -> list[Node]:
    return [node for each in documents for node in (each.value if isinstance(each.value, list) else [each])]


def _validated(node: Node, shape: type[Shape], problems: Problems) -> Shape:
    value = validate(node, shape, problems)
    problems.raise_any()
    assert value
    return value


def _script(documents: list[Node], problems: Problems) -> Script:
    if len(documents) == 1 and documents[0].child("rules"):
        return _validated(documents[0], Script, problems)
    line = documents[0].line if documents else 1
    return _validated(Node({"rules": Node(_items(documents), line)}, line), Script, problems)


def _as_turns(stimulus: Node) -> Node:
    """So that a message such as `42` stays text."""
    turns = [Node({"message": t}, t.line) if isinstance(t.value, str) else t for t in _items([stimulus])]
    return stimulus if stimulus.is_null else Node(turns, stimulus.line)


def _merged(default: Node, own: Node) -> Node:
    if not (isinstance(default.value, dict) and isinstance(own.value, dict)):
        return own
    defaults = default.value
    return Node(defaults | {k: _merged(defaults[k], v) if k in defaults else v for k, v in own.value.items()}, own.line)


def _negated(node: Node) -> Node:
    """Marks the lines of the defaults, which are in another file than the scenario that they are merged into."""
    value: Any = node.value
    if isinstance(value, dict):
        value = {key: _negated(child) for key, child in value.items()}
    elif isinstance(value, list):
        value = [_negated(child) for child in value]
    return Node(value, -node.line, node.plain)


def _version(source: str) -> str:
    return digest(source.replace("\r\n", "\n").encode())[:16]


def _imported(path: Path, source: str, what: str = "the world") -> ModuleType:
    """As a script is run: it may import the files beside it."""
    module = ModuleType(f"surerun_world_{digest(os.fsencode(path.resolve()))[:12]}")
    module.__file__, folder = str(path), str(path.resolve().parent)
    sys.modules[module.__name__] = module
    sys.path.insert(0, folder)
    try:
        exec(compile(source, str(path), "exec"), module.__dict__)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        Problems(str(path)).stop(line or 1, f"{what} cannot be loaded: {type(error).__name__}: {error}")
    finally:
        sys.path.remove(folder)
    return module
