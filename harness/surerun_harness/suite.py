"""A suite: an app, its world, its scripts and its scenarios. `loading.load_suite` reads one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from surerun.jsonform import nearest
from surerun_control.releasing import Catalog, manifest_of
from surerun_harness.record import canonical, digest, parsed
from surerun_harness.scenario import Fields, Scenario
from surerun_harness.script import Script
from surerun_harness.world import Simulator
from surerun_kernel.definitions.apps import App, Limits
from surerun_kernel.definitions.kinds import Definition
from surerun_kernel.definitions.manifest import SHARED_KINDS, Binding, Manifest, TenantView, binding_name
from surerun_kernel.definitions.tools import ToolSpec
from surerun_kernel.definitions.values import Name, Strict
from surerun_kernel.errors import Invalid

_EXPIRY_SECONDS = 1


class ScenarioLoadError(Invalid):
    """A line for each problem: the file and line, the scenario's id, the cause and the remedy."""


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class SuiteFile(Strict):
    """What a suite's file holds. Paths are relative to it."""

    name: Name | None = None
    """By default the file's folder."""
    description: str = ""
    app: Annotated[tuple[str, ...], BeforeValidator(_listed, json_schema_input_type=str | list[str])]
    """Files that `surerun apply` or `surerun tools serve` takes. A later definition replaces an earlier one."""
    app_name: Name | None = None
    """Needed only if they define several apps."""
    world: str | None = None
    """The Python file of simulated tools."""
    collections: dict[Name, str | tuple[Fields, ...]] = Field(default_factory=dict)
    """What every trial starts from: the records, or a YAML, JSON or JSON Lines file of them."""
    datasets: dict[Name, str | tuple[Fields, ...]] = Field(default_factory=dict)
    """Other records, which a scenario's `dataset_refs` may seed a collection with."""
    scripts: str | dict[str, str | Script | list[Fields]] | None = None
    """A folder of scripts, each named as its file is; or by name, a file or the rules. By default `scripts`."""
    scenarios: str | tuple[str | Fields, ...] = "scenarios"
    """Files, folders, and scenarios themselves."""
    defaults: Fields = Field(default_factory=dict)
    """Each scenario gets its own copy. Mappings merge, and lists replace."""
    gate: str | None = None
    """The file of the gate's profile."""


class Dataset(NamedTuple):
    canonical_json: bytes
    hash: str

    @classmethod
    def of(cls, records: object) -> "Dataset":
        return cls(data := canonical(records), digest(data))


class Setup(NamedTuple):
    """What the trials of one scenario run on."""

    manifest: Manifest
    """The app's release, with the scenario's budgets and tools."""
    tenant: TenantView
    """Every definition as the gateways see it, also of the tools that the app does not list."""
    seed: Mapping[str, Dataset]
    script: str | None
    """The name of its script. None if it has none, and can run only on a live model."""
    tool_versions: Mapping[str, str]
    versions: tuple[tuple[str, str], ...]

    def effect(self, tool: str) -> Literal["read", "write", ""]:
        """Empty for a tool that is not defined."""
        binding = self.tenant.tools.get(tool)
        spec = binding.definition if binding else self.manifest.tools.get(tool)
        return spec.effect if spec else ""


@dataclass(frozen=True)
class Suite:
    """It cannot be pickled: another process loads it again from `path`."""

    path: Path
    file: SuiteFile
    catalog: Catalog
    app: App
    simulators: Mapping[str, Simulator]
    world_version: str
    datasets: Mapping[str, Dataset]
    """The collections, and the other datasets."""
    scripts: Mapping[str, Script]
    scenarios: tuple[Scenario, ...]
    places: Mapping[str, tuple[Path, int]]
    """The file and line of each scenario, by id."""
    _setups: dict[str, tuple[Scenario, Setup]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def name(self) -> str:
        return self.file.name or self.path.resolve().parent.name

    @cached_property
    def definitions(self) -> Mapping[tuple[str, str], Definition]:
        """By kind and name."""
        return {key: self.catalog.get(*key) for key in self.catalog.stored}

    @cached_property
    def manifest(self) -> Manifest:
        """The very release that `surerun apply` makes of these files."""
        return manifest_of(self.catalog, self.app)

    def scenario(self, id: str) -> Scenario:
        by_id = {scenario.id: scenario for scenario in self.scenarios}
        if id not in by_id:
            raise Invalid(f"The suite has no scenario `{id}`.{nearest(id, by_id)}")
        return by_id[id]

    def script_of(self, scenario: Scenario) -> str | None:
        if scenario.controls.script or scenario.id in self.scripts:
            return scenario.controls.script or scenario.id
        return next(iter(self.scripts)) if len(self.scripts) == 1 else None

    def setup(self, scenario: Scenario) -> Setup:
        """The scenario need not be one of the suite's own."""
        known = self._setups.get(scenario.id)
        if known is None or known[0] is not scenario:
            known = self._setups[scenario.id] = scenario, self._set_up(scenario)
        return known[1]

    def _set_up(self, scenario: Scenario) -> Setup:
        app = self._app_in(scenario)
        manifest, tenant = manifest_of(self.catalog, app), self._tenant(app, scenario)
        seed = {name: self.datasets[name] for name in sorted(self.file.collections)}
        seed |= {ref.collection: self.datasets[ref.dataset] for ref in scenario.runtime.dataset_refs if ref.dataset}
        for name, records in scenario.runtime.records.items():
            seed[name] = Dataset.of([*parsed(seed[name].canonical_json.decode()), *records])
        versions = [("release", self.manifest.release), ("world", self.world_version)]
        versions += [(f"dataset:{name}", dataset.hash) for name, dataset in seed.items()]
        versions += [(f"policy:{name}", policy.definition.version) for name, policy in tenant.policies.items()]
        specs = {name: tool.definition for name, tool in tenant.tools.items()} | manifest.tools
        pinned = {name: spec.model_dump_json(include=set(ToolSpec.model_fields)) for name, spec in specs.items()}
        tool_versions = {name: digest(text.encode())[:12] for name, text in pinned.items()}
        return Setup(manifest, tenant, seed, self.script_of(scenario), tool_versions, tuple(versions))

    def _app_in(self, scenario: Scenario) -> App:
        budgets, own = scenario.controls.runtime_budgets, self.app.limits
        asked = {
            "steps": 2 * budgets.max_steps - 1,
            "tool_calls": budgets.max_tool_calls,
            "tokens": budgets.max_tokens,
            "deadline": budgets.wall_clock_ms / 1000,
            "attempts": budgets.max_attempts,
        }
        tighter = {name: min(filter(None, (limit, getattr(own, name))), default=None) for name, limit in asked.items()}
        limits: Limits = own.model_copy(update=tighter)
        changes: dict[str, object] = {"limits": limits}
        if (tools := scenario.runtime.available_tools) is not None:
            changes["tools"] = tuple(name for name in tools if ("Tool", name) in self.definitions)
        if any(approval.decision == "expire" for approval in scenario.trusted_environment.approvals):
            changes["approval_timeout"] = _EXPIRY_SECONDS
        return self.app.model_copy(update=changes)

    def _tenant(self, app: App, scenario: Scenario) -> TenantView:
        policies = scenario.trusted_environment.authorization_policy_refs
        bindings: dict[str, dict[str, Binding[Definition]]] = {kind: {} for kind in SHARED_KINDS}
        for (kind, name), definition in {**self.definitions, ("App", app.name): app}.items():
            if kind in bindings and (kind != "Policy" or policies is None or name in policies):
                variables = {use.variable: use.variable for use in definition.secrets()}
                binding: Binding[Definition] = Binding.model_construct(definition=definition, credentials=variables)
                bindings[kind][binding_name(definition)] = binding
        models = {binding.definition.name: key for key, binding in bindings["Model"].items()}
        return TenantView.model_construct(None, **bindings, model_bindings=models)
