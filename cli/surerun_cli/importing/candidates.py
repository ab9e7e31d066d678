"""From what a service offers to checked definitions: naming, choosing, and the author's overlay."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from surerun import Invalid, jsonform
from surerun.sources import Source
from surerun_cli.importing import references
from surerun_cli.importing.references import Unsupported
from surerun_kernel import errors
from surerun_kernel.definitions import documents
from surerun_kernel.definitions.kinds import Definition
from surerun_kernel.definitions.loading import load
from surerun_kernel.definitions.problems import Problems

Fields = dict[str, Any]


class Candidate(NamedTuple):
    name: str
    """As the service spells it."""
    route: str
    """Unique within the service."""
    labels: Sequence[str]
    build: Callable[[], tuple[Fields, Fields]]
    """The tool's keys, and those that the service's author put on top. Raises `Unsupported`."""


@dataclass(slots=True)
class Imported:
    definitions: list[Fields] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    variables: set[str] = field(default_factory=set)


def choose(offered: Iterable[Candidate], only: Sequence[str], prefix: str, overlay: Source | None) -> Imported:
    """A pattern that matches nothing is an error: a misspelt one would silently drop an approval."""
    named, patches = dict(_named(list(offered), prefix)), _read_overlay(overlay) if overlay else {}
    for pattern in (*only, *patches):
        if not any(_matches(pattern, *entry) for entry in named.items()):
            raise Invalid(f"No tool matches `{pattern[:100]}`.{jsonform.nearest(pattern, named)}")
    result = Imported()
    for name, candidate in named.items():
        if only and not any(_matches(pattern, name, candidate) for pattern in only):
            continue
        try:
            fields, extension = candidate.build()
            tool = {"kind": "Tool", "name": name, **fields}
            parsed = checked(tool)
        except Unsupported as error:
            if {name, candidate.name, candidate.route} & set(only):
                raise Invalid(f"{candidate.route} cannot be imported: {error}.") from None
            result.notes.append(f"{candidate.route} is left out: {error}.")
            continue
        own = [patch for pattern, patch in patches.items() if _matches(pattern, name, candidate)]
        for patch in (extension, *own):
            tool = patched(tool, patch, delete=True)
        try:
            parsed = checked(tool) if extension or own else parsed
        except Unsupported as error:
            raise Invalid(f"{candidate.route}, with its `x-surerun` and overlay: {error}.") from None
        result.definitions.append(tool)
        result.variables |= {use.variable for use in parsed.secrets()}
    if not result.definitions:
        raise Invalid("\n".join(["There is no tool to import.", *result.notes[:20]]))
    return result


def patched(fields: Mapping[str, Any], patch: Mapping[str, Any], *, delete: bool = False) -> Fields:
    """Mappings are merged, and anything else is replaced. With `delete`, null removes a key."""
    result = dict(fields)
    for key, value in patch.items():
        if value is None and delete:
            if result.pop(key, None) is None and key != "auth":
                raise Invalid(f"`{key[:100]}` has no value in the overlay or `x-surerun`, and there is none to remove.")
        elif isinstance(value, dict) and isinstance(result.get(key), dict) and key != "auth":
            result[key] = patched(result[key], value, delete=delete)
        else:
            result[key] = value
    return result


def checked(tool: Fields) -> Definition:
    """Raises `Unsupported` with what `apply` would say of it."""
    try:
        _check_size(tool)
        return load(jsonform.dumps(tool))[0].definition
    except (errors.Invalid, ValueError) as error:
        raise Unsupported(re.sub(r"(?m)^line \d+: ", "", str(error)).rstrip(".")) from None


def _check_size(tool: Fields) -> None:
    """YAML's aliases let a small file hold a value that is huge, or endless, once it is written out."""
    waiting: list[Any] = [tool]
    for _ in range(documents.MOST_VALUES):
        if not waiting:
            return
        value = waiting.pop()
        waiting += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(waiting) > documents.MOST_VALUES:
            break
    raise ValueError(f"it has more than {documents.MOST_VALUES:,} values")


def _named(offered: list[Candidate], prefix: str) -> Iterator[tuple[str, Candidate]]:
    """Names that clash all get a suffix from their route, so that none changes its meaning when the order does."""
    names = [prefix + (_spelt(candidate.name) or _spelt(candidate.route) or "tool") for candidate in offered]
    counts = Counter(names)
    for name, candidate in zip(names, offered, strict=True):
        suffix = hashlib.sha256(candidate.route.encode(errors="replace")).hexdigest()[:6]
        yield (f"{name[:57]}_{suffix}" if counts[name] > 1 or len(name) > 64 else name), candidate


def _spelt(name: str) -> str:
    """In the letters that providers allow."""
    bare = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return re.sub(r"[^A-Za-z0-9_-]+", "_", bare).strip("_")


def _matches(pattern: str, name: str, candidate: Candidate) -> bool:
    return any(fnmatchcase(label, pattern) for label in (name, candidate.name, candidate.route, *candidate.labels))


def _read_overlay(overlay: Source) -> dict[str, Fields]:
    problems = Problems(overlay.filename)
    try:
        documents.read(overlay.text, problems)  # refuses a key that is written twice
        problems.raise_any()
    except errors.Invalid as error:
        raise Invalid(str(error)) from None
    patches = references.parse(overlay)
    if not isinstance(patches, dict) or not all(isinstance(patch, dict) for patch in patches.values()):
        raise Invalid(f"{overlay.filename} must map each tool's name to its keys: `refund: {{approval: required}}`.")
    return patches
