"""The definitions in a YAML or JSON file."""

from dataclasses import dataclass

from surerun.jsonform import nearest
from surerun_kernel.definitions.documents import Node, read
from surerun_kernel.definitions.kinds import KINDS, Definition
from surerun_kernel.definitions.problems import Problems, masked
from surerun_kernel.definitions.validation import validate

__all__ = ["Located", "load", "nearest"]


@dataclass(frozen=True, slots=True)
class Located:
    definition: Definition
    _node: Node
    _problems: Problems

    def where(self, *path: str | int) -> str:
        """Such as `apps.yaml:14`: the line of what `path` leads to, or of the nearest thing around it."""
        return self._problems.where(self._node.find(*path).line)


def load(source: str, filename: str = "", default_kind: str | None = None) -> list[Located]:
    """Raises `Invalid` with a line for each problem. Names that refer to other definitions are not looked up."""
    problems = Problems(filename)
    nodes = [
        node
        for document in read(source, problems)
        for node in (document.value if isinstance(document.value, list) else [document])
        if not node.is_null
    ]
    if not nodes:
        problems.stop(1, "there are no definitions here. Write at least one, starting with its `kind` and `name`.")
    found: dict[tuple[str, str], Located] = {}
    for node in nodes:
        kind = _kind(node, default_kind, problems)
        if kind and (definition := validate(node, kind, problems)):
            located = Located(definition, node, problems)
            first = found.setdefault((definition.kind, definition.name), located)
            if first is not located:
                cause = f"{definition.kind} `{definition.name}` is already defined at {first.where('name')}"
                problems.add(node.find("name").line, f"{cause}. Remove or rename one.")
    problems.raise_any()
    return list(found.values())


def _kind(node: Node, default: str | None, problems: Problems) -> type[Definition] | None:
    if not isinstance(node.value, dict):
        problems.add(node.line, "a definition is a mapping. Write one `key: value` a line, starting with `kind`.")
        return None
    given = node.child("kind")
    name = default if given is None or given.is_null else given.value
    if isinstance(name, str) and name in KINDS:
        return KINDS[name]
    kinds = f" The kinds are: {', '.join(KINDS)}."
    if name is not None:
        word = name if isinstance(name, str) else ""
        problems.add(node.find("kind").line, f"unknown kind `{masked(word)}`.{nearest(word, KINDS) or kinds}")
    elif given is None and (key := next((key for key in list(node.value)[:50] if nearest(key, ["kind"])), None)):
        problems.add(node.find(key).line, f"unknown key `{masked(key)}`. Did you mean `kind`?")
    else:
        problems.add(node.find("kind").line, f"`kind` is missing.{kinds}")
    return None
