"""A run as one HTML page that needs nothing else. It is built as a tree, so no text can become markup."""

import base64
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from surerun.printable import safe
from surerun_harness.metrics import MetricValue
from surerun_harness.report.failures import Failure, Incident
from surerun_harness.report.terminal import TONES, counted, figures, first_failures, headline, notes, tally
from surerun_harness.runner import SuiteRun, Trial
from surerun_harness.scorecard import ScenarioScore, Scorecard
from surerun_harness.verdicts import LEVELS, NEUTRAL, WORST_FIRST

Child = Element | str

_MODES = {"A": "scripted", "B": "live", "C": "deployed"}
_MOST_OPEN = 3
_VERDICTS = [name for names in LEVELS.values() for name in names]


def page(run: SuiteRun) -> bytes:
    card, word = run.card, headline(run)
    style, script = Element("style"), Element("script")
    style.text, script.text = (Path(__file__).with_suffix(kind).read_text("utf-8") for kind in (".css", ".js"))
    policy = f"default-src 'none'; style-src {_hash(style.text)}; script-src {_hash(script.text)}; img-src data:"
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", **{"http-equiv": "Content-Security-Policy", "content": policy}),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("link", rel="icon", href="data:,"),
        _tag("title", f"{word}: {card.suite}"),
        style,
    )
    ended = datetime.fromisoformat(card.window[1])
    about = f"{card.candidate['app']} · {card.candidate['release']} · {ended:%Y-%m-%d %H:%M %Z}"
    top = _tag(
        "header",
        _tag("h1", _tag("span", word, kind=f"decision {TONES[word.lower()]}"), card.suite),
        _tag("p", tally(run)),
        _tag("p", about, kind="quiet"),
        _tag("ul", *(_tag("li", _prose(each)) for each in card.reasons), kind=TONES[word.lower()]),
        _tag("ul", *(_tag("li", _prose(each)) for each in card.warnings), kind="doubt"),
    )
    main = _tag("main", *_gate(card), *_scenarios(run), *_metrics(card), *_context(card))
    body = _tag("body", top, main, _tag("footer", card.claim, kind="quiet"), script)
    return f"<!doctype html>\n{tostring(_tag('html', head, body, lang='en'), 'unicode', method='html')}\n".encode()


def _tag(tag: str, /, *children: Child, kind: str = "", **attributes: str) -> Element:
    """`kind` is its class."""
    element = Element(
        tag, {name: safe(value) for name, value in attributes.items()} | ({"class": kind} if kind else {})
    )
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + safe(child)
        else:
            element.text = (element.text or "") + safe(child)
    return element


def _prose(text: str) -> Element:
    """Messages put names between backticks."""
    parts = re.split(r"`([^`]+)`", text)
    return _tag("span", *(_tag("code", part) if index % 2 else part for index, part in enumerate(parts)))


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _table(headers: Sequence[str], rows: Iterable[Sequence[Child]]) -> Element:
    head = [_tag("tr", *(_tag("th", each) for each in headers))] if headers else []
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("div", _tag("table", *head, *body), kind="wide")


def _status(status: str) -> Element:
    return _tag("span", status.replace("_", " "), kind=f"status {TONES.get(status, 'quiet')}")


def _folded(summary: str, content: Element) -> Element:
    return _tag("details", _tag("summary", summary), content, kind="more")


def _gate(card: Scorecard) -> Iterator[Element]:
    if not card.checks:
        return
    yield _tag("h2", "Gate", _tag("small", f"profile {card.profile['name']}, version {card.profile['version']}"))
    routine = [each for each in card.checks if each.status == "pass" and not each.metric]
    rows = [
        (_status(each.status), each.name, _MODES[each.metric.mode] if each.metric else "", each.required, each.achieved)
        for each in card.checks
        if each not in routine
    ]
    yield _table(("", "Check", "Model", "Required", "Achieved"), rows)
    met = _tag("ul", *(_tag("li", _prose(each.message)) for each in routine))
    yield _folded(f"{counted(len(routine), 'standing requirement')} met", met)


def _scenarios(run: SuiteRun) -> Iterator[Element]:
    trials: dict[str, list[Trial]] = {}
    failures: dict[str, list[Failure]] = {}
    for trial in run.trials:
        trials.setdefault(trial.job.scenario, []).append(trial)
    for failure in first_failures(run.failures):
        failures.setdefault(failure.scenario, []).append(failure)
    yield _tag("h2", "Scenarios", _tag("small", "a square for each verdict: response, step, action and workflow"))
    search = _tag("input", id="filter", type="search", placeholder="Filter by id, status, tag or verdict", hidden="")
    search.set("aria-label", "Filter the scenarios")
    yield _tag("p", search, _tag("output", id="shown", kind="quiet"))
    listing = _tag("div", id="scenarios")
    for index, each in enumerate(sorted(run.card.scenarios, key=lambda each: each.status == "pass")):
        listing.append(row := _scenario(each, trials.get(each.id, []), failures.get(each.id, [])))
        if index < _MOST_OPEN and each.id in failures:
            row.set("open", "")
    yield listing


def _scenario(scenario: ScenarioScore, trials: list[Trial], failures: list[Failure]) -> Element:
    remarks, decided = notes(scenario, trials), []
    squares = _tag("span", kind="squares")
    for name in _VERDICTS:
        counts = scenario.verdicts.get(name, {})
        worst = next((each for each in (*WORST_FIRST, "pass") if each in counts), "")
        said = ", ".join(f"{n} {status}" if scenario.trials > 1 else status for status, n in counts.items())
        squares.append(_tag("i", title=f"{name}: {said}", kind=TONES.get(worst, "")))
        decided += [f"{name}: {said}"] if counts.keys() - NEUTRAL else []
    summary = _tag("summary", _status(scenario.status), _tag("b", scenario.id), _tag("small", remarks), squares)
    facts = [_tag("p", " · ".join(words), kind="quiet") for words in (scenario.slices, decided)]
    words = " ".join([scenario.id, scenario.status, *scenario.slices, remarks]).lower()
    explained = (part for failure in failures for part in _failure(failure))
    return _tag("details", summary, _tag("div", *explained, *facts), **{"data-words": words})


def _failure(failure: Failure) -> Iterator[Element]:
    yield _tag("p", f"{failure.place}, {_MODES[failure.mode]} trial {failure.trial}", kind="quiet")
    for incident in failure.incidents:
        yield from _incident(incident)
    if failure.more_incidents:
        yield _tag("p", f"{counted(failure.more_incidents, 'more fault')} of the sweep made it fail.")


def _incident(incident: Incident) -> Iterator[Element]:
    if incident.fault:
        yield _tag("h3", f"With the fault {incident.fault}")
    rows = [
        (_tag("span", each.verdict, _tag("small", each.code)), _prose(each.expected), _prose(each.observed))
        for each in incident.problems
    ]
    yield _table(("Verdict", "Expected", "Happened"), rows)
    if incident.more_problems:
        yield _tag("p", f"And {counted(incident.more_problems, 'more finding')}.", kind="quiet")
    steps = [
        _tag(
            "li",
            _tag("span", step.label),
            _tag("div", step.text, *(_tag("small", note) for note in step.notes)),
            kind="culprit" if index == incident.culprit else "",
        )
        for index, step in enumerate(incident.steps)
    ]
    earlier, later = (
        [_tag("li", f"… {counted(number, what)}", kind="quiet")] if number else []
        for number, what in ((incident.earlier_steps, "earlier step"), (incident.later_steps, "later step"))
    )
    yield _tag("ol", *earlier, *steps, *later, kind="steps")
    yield _tag("pre", incident.replay, title="Replays it")


def _metrics(card: Scorecard) -> Iterator[Element]:
    for mode in dict.fromkeys(each.mode for each in reversed(card.metrics)):
        own = [each for each in card.metrics if each.mode == mode]
        note = "scripted, in virtual time: they say nothing of a real model" if mode == "A" else card.candidate["model"]
        yield _tag("h2", f"Metrics of mode {mode}", _tag("small", note))
        yield _figures([each for each in own if each.value is not None])
        if unmeasured := [each.name for each in own if each.value is None]:
            yield _folded(f"{len(unmeasured)} not measured", _tag("p", ", ".join(unmeasured), kind="quiet"))
        for part in (each for each in card.slices if each.mode == mode):
            yield _folded(f"{part.name}, {part.share:.0%} of the trials", _figures(part.metrics))


def _figures(values: Sequence[MetricValue]) -> Element:
    columns = 4 if any(each.confidence_level for each in values) else 3
    rows = [
        (each.name + ("" if each.aggregate == "pooled" else f", {each.aggregate.replace('_', ' ')}"), *figures(each))
        for each in values
    ]
    return _table(("Metric", "Value", "Of", "Interval")[:columns], [row[:columns] for row in rows])


def _context(card: Scorecard) -> Iterator[Element]:
    whole = card.to_json()
    for title, entries in (("Exceptions", whole["exceptions"]), ("Quarantine", whole["quarantine"])):
        if entries:
            yield _tag("h2", title)
            headers = [name.replace("_", " ").capitalize() for name in entries[0]]
            yield _table(headers, [[_words(value) for value in entry.values()] for entry in entries])
    yield _tag("h2", "What was tested")
    parts = ("candidate", "versions", "environment", "profile", "baseline")
    rows = [(f"{part}.{name}", _words(value)) for part in parts for name, value in (whole[part] or {}).items() if value]
    yield _table((), rows)


def _words(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {part}" for name, part in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
