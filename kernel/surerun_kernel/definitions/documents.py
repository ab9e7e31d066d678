"""YAML or JSON text as trees that remember their lines, and their scalars as they were written."""

import re
from dataclasses import dataclass, replace
from typing import Any

import yaml

from surerun_kernel.definitions.problems import Problems, masked
from surerun_kernel.definitions.syntax import LARGEST_SOURCE, events

DEEPEST = 64
MOST_VALUES = 500_000

_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float", "map", "seq")}
_TEXT_TAGS = {"!", "tag:yaml.org,2002:str"}
_NULLS = {"", "~", "null", "Null", "NULL"}
_KEY_AS_TEXT = re.compile(r"[\w.-]+:[\xa0\u202f\u3000]")


@dataclass(slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    line: int
    """In a mapping, the line of the node's key."""
    plain: bool = False
    """A scalar without quotes, which may be a number, a boolean or null."""

    @property
    def is_null(self) -> bool:
        return self.plain and self.value in _NULLS

    def child(self, part: str | int) -> "Node | None":
        if isinstance(self.value, dict):
            return self.value.get(str(part))
        if isinstance(self.value, list) and isinstance(part, int) and 0 <= part < len(self.value):
            return self.value[part]
        return None

    def find(self, *path: str | int) -> "Node":
        """The node at `path`, or its nearest ancestor that the text has."""
        child = self.child(path[0]) if path else None
        return child.find(*path[1:]) if child else self


def read(source: str, problems: Problems) -> list[Node]:
    """The documents that are not empty."""
    builder = _Builder(problems)
    for line, event in events(source, problems):
        builder.take(line, event)
    return [document for document in builder.documents if not document.is_null]


@dataclass(slots=True)
class _Open:
    """A list or mapping that has not ended yet, and the totals when it began."""

    start: Any
    line: int
    children: list[Node]
    values: int
    characters: int
    height: int = 0


class _Builder:
    """An alias shares its anchor's children but counts at their full size, so the limits bound any walk of a tree."""

    def __init__(self, problems: Problems) -> None:
        self.documents: list[Node] = []
        self._problems = problems
        self._open = [_Open(None, 0, self.documents, 0, 0)]
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}
        self._values = self._characters = 0

    def take(self, line: int, event: Any) -> None:
        if isinstance(event, yaml.ScalarEvent):
            self._scalar(line, event)
        elif isinstance(event, yaml.CollectionStartEvent):
            self._check_tag(line, event.tag)
            self._open.append(_Open(event, line, [], self._values, self._characters))
            self._count(line, 1, 0, 0)
        elif isinstance(event, yaml.CollectionEndEvent):
            self._close(self._open.pop())
        elif isinstance(event, yaml.AliasEvent):
            self._alias(line, event)
        else:
            self._anchors.clear()

    def _scalar(self, line: int, event: Any) -> None:
        text = event.value
        if not text.isascii() and text.encode(errors="ignore").decode() != text:
            self._problems.stop(line, "an escape here gives half of a surrogate pair. Write the character itself.")
        if event.implicit[0] and _KEY_AS_TEXT.match(text):
            self._problems.stop(line, "a no-break space follows the colon. YAML needs a plain space; for text, quotes.")
        node = Node(text, line, event.implicit[0])
        if event.tag:
            self._check_tag(line, event.tag)
            node.plain = event.tag in _CORE_TAGS
        self._count(line, 1, len(text), 0)
        self._open[-1].children.append(node)
        if event.anchor:
            self._anchors[event.anchor] = node, 1, len(text), 0

    def _close(self, ended: _Open) -> None:
        is_list = isinstance(ended.start, yaml.SequenceStartEvent)
        node = Node(ended.children if is_list else self._mapping(ended.children), ended.line)
        self._place(node, ended.height + 1)
        if ended.start.anchor:
            size = self._values - ended.values, self._characters - ended.characters
            self._anchors[ended.start.anchor] = node, *size, ended.height + 1

    def _alias(self, line: int, event: Any) -> None:
        if event.anchor not in self._anchors:
            self._problems.stop(
                line,
                "this alias has no finished anchor before it in the same document. To share values between "
                "documents, make them one list. Put quotes around text that starts with *.",
            )
        node, values, characters, height = self._anchors[event.anchor]
        self._count(line, values, characters, height)
        self._place(replace(node, line=line), height)

    def _place(self, node: Node, height: int) -> None:
        parent = self._open[-1]
        parent.children.append(node)
        parent.height = max(parent.height, height)

    def _count(self, line: int, values: int, characters: int, height: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MOST_VALUES or self._characters > LARGEST_SOURCE:
            limit = f"{MOST_VALUES:,} values or {LARGEST_SOURCE >> 20} MiB"
            self._problems.stop(line, f"with its aliases written out, the file has more than {limit}. Split it.")
        if len(self._open) - 1 + height > DEEPEST:
            self._problems.stop(line, f"this nests more than {DEEPEST} levels deep. Flatten it.")

    def _check_tag(self, line: int, tag: str | None) -> None:
        if tag and tag not in _CORE_TAGS and tag not in _TEXT_TAGS:
            self._problems.stop(line, "YAML tags are not supported. Put quotes around text that starts with !.")

    def _mapping(self, children: list[Node]) -> dict[str, Node]:
        """Keys are always text. Merged keys stand where `<<` does, and yield to the mapping's own."""
        entries: dict[str, Node] = {}
        own: dict[str, int] = {}
        for key, child in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                self._problems.stop(key.line, "a key must be text. Put quotes around text that starts with { or [.")
            child.line = key.line
            if key.value == "<<" and key.plain:
                self._merge(child, entries)
            elif key.value in own:
                remedy = "separate documents with a line of `---`" if len(self._open) == 1 else "rename it"
                cause = f"the key `{masked(key.value)}` is already on line {own[key.value]}"
                self._problems.add(key.line, f"{cause}. Remove one, or {remedy}.")
            else:
                own[key.value], entries[key.value] = key.line, child
        return entries

    def _merge(self, merged: Node, entries: dict[str, Node]) -> None:
        for source in merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(source.value, dict):
                self._problems.stop(merged.line, "`<<` merges mappings only. Give it an alias of one, such as *base.")
            for key, child in source.value.items():
                entries.setdefault(key, child)
