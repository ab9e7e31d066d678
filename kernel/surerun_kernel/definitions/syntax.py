"""YAML or JSON text as one stream of YAML's parse events. Nothing here recurses on the text's nesting."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from surerun_kernel.definitions.problems import Problems

LARGEST_SOURCE = 4 * 1024 * 1024

Events = Iterator[tuple[int, Any]]
"""Each with its line."""

_SPACE = re.compile(r"[ \t\n]*")
_SEPARATOR = re.compile(r"^---[ \t]*+$", re.MULTILINE)
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}\n]|[^\[\]{},:" \t\n]+')
_JSON_CHECKER = json.JSONDecoder(parse_int=len, parse_float=len)
_BRACKETS = {
    "{": yaml.MappingStartEvent(None, None, True),
    "}": yaml.MappingEndEvent(),
    "[": yaml.SequenceStartEvent(None, None, True),
    "]": yaml.SequenceEndEvent(),
}
_NO_COMMENTS = "JSON has no comments. Remove this one, or write YAML and start it with #."
# libyaml would turn the first into a space without a word, and takes quadratic time over many of the second.
_NOT_FOR_LIBYAML = {
    "[\x85\u2028\u2029]": "this line holds an invisible Unicode line separator. Use an ordinary line break.",
    r"(?m)^%TAG": "YAML tags are not supported. Remove this directive.",
    r"\A\s*+```": "this is a Markdown code fence. Remove it, and the one at the end.",
    r"\A\s*+/[/*]": _NO_COMMENTS,
}
_REMEDIES = {
    "nesting depth": "It is too many levels deep. Flatten it.",
    "mapping values are not allowed": "Check the indentation, and put quotes around text that holds `: `.",
    "cannot start any token": "Put quotes around text that starts with a sign such as @, % or `.",
    "escape": "Inside double quotes, write a backslash as \\\\, or use single quotes.",
    "hexdecimal": "Inside double quotes, write a backslash as \\\\, or use single quotes.",
    "quoted scalar": "Close the quote.",
    "flow": "Check the commas and brackets, and put quotes around text that holds any.",
    "simple key": "Write `key: value`, with a space after the colon.",
    "document start": "Separate documents with a line of `---`.",
    "alias": "Put quotes around text that starts with *.",
}


def events(source: str, problems: Problems) -> Events:
    """JSON has its own reader: libyaml refuses JSON Lines, long keys, and the escapes that JSON uses for emoji."""
    text = _tidy(source, problems)
    json_error = None
    joined = _SEPARATOR.sub("", text)
    if joined.lstrip().startswith(("{", "[")):
        try:
            _check_json(joined)
        except json.JSONDecodeError as error:
            if joined.startswith(("//", "/*"), error.pos):
                problems.stop(error.lineno, _NO_COMMENTS)
            json_error = error
        except RecursionError:
            pass  # either reader's events show the nesting, to whoever limits it
        else:
            yield from _json_events(joined)
            return
    yield from _yaml_events(text, problems, json_error)


def _yaml_events(text: str, problems: Problems, json_error: json.JSONDecodeError | None) -> Events:
    """Of text that is neither YAML nor JSON, the reader that got further says what is wrong."""
    for pattern, message in _NOT_FOR_LIBYAML.items():
        if found := re.search(pattern, text):
            problems.stop(text.count("\n", 0, found.end()) + 1, message)
    event: Any
    try:
        for event in yaml.parse(text, yaml.CSafeLoader):
            yield event.start_mark.line + 1, event
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        problems.stop(line, f"remove the control character U+{error.character:04X}, and save the file as UTF-8.")
    except yaml.MarkedYAMLError as error:
        line, message = _explain(error, text)
        if json_error and json_error.lineno >= line:
            cause = json_error.msg.removesuffix(" at").removesuffix(" starting")
            remedy = "Check the commas, quotes and brackets."
            problems.stop(json_error.lineno, f"not valid JSON at column {json_error.colno}: {cause}. {remedy}")
        problems.stop(line, message)


def _tidy(source: str, problems: Problems) -> str:
    """Takes away what editors differ in. Files that were joined have a byte-order mark in the middle."""
    try:
        if len(source) > LARGEST_SOURCE or len(source.encode()) > LARGEST_SOURCE:
            problems.stop(1, f"the file is larger than {LARGEST_SOURCE >> 20} MiB. Split it into several.")
    except UnicodeEncodeError as error:
        problems.stop(source.count("\n", 0, error.start) + 1, "this is not Unicode text. Save the file as UTF-8.")
    text = source.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff").replace("\n\ufeff", "\n")
    return text if text.endswith("\n") else f"{text}\n"


def _check_json(text: str) -> None:
    position = 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        _, position = _JSON_CHECKER.raw_decode(text, space.end())


def _json_events(text: str) -> Events:
    line = 1
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token in _BRACKETS:
            yield line, _BRACKETS[token]
        elif token[0] == '"':
            yield line, yaml.ScalarEvent(None, None, (False, True), json.loads(token) if "\\" in token else token[1:-1])
        else:
            yield line, yaml.ScalarEvent(None, None, (True, False), token)


def _explain(error: yaml.MarkedYAMLError, text: str) -> tuple[int, str]:
    """libyaml's words never quote the text. An unclosed quote or a bare word is noticed only further down."""
    lines = text.split("\n")
    cause = f"{error.problem} {error.context or ''}".strip()
    began_earlier = "simple key" in cause or "found unexpected" in cause
    mark = error.context_mark if began_earlier and error.context_mark else error.problem_mark
    line = min(mark.line + 1 if mark else 1, len(lines) - 1)
    if error.context_mark and error.context_mark.line + 1 < line and "flow" in cause:
        cause += f" that starts on line {error.context_mark.line + 1}"
    if "flow" not in cause and re.match(r" *(\t|\xa0)", lines[line - 1]):
        return line, "this line is indented with a tab or a no-break space. YAML needs plain spaces."
    for number in (line, line - 1):
        if number and ":\xa0" in lines[number - 1]:
            return number, "a no-break space follows the colon. YAML needs a plain space."
    remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in cause), "Check the indentation and quotes.")
    return line, f"not valid YAML: {cause}. {remedy}"
