"""A run as JUnit XML: a test for each scenario, and one for the gate."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from surerun.printable import safe
from surerun_harness.report.terminal import decision_lines, failure_lines, first_failures, plain
from surerun_harness.runner import SuiteRun

_NOT_XML = {0xFFFE: "\\ufffe", 0xFFFF: "\\uffff"}


def junit(run: SuiteRun) -> bytes:
    card, root = run.card, Element("testsuites")
    suite = SubElement(root, "testsuite", name=_text(card.suite), timestamp=card.window[0], time=f"{run.seconds:.3f}")
    milliseconds: dict[str, float] = {}
    for trial in run.trials:
        milliseconds[trial.job.scenario] = milliseconds.get(trial.job.scenario, 0) + trial.sample.wall_ms
    failures = {failure.scenario: failure for failure in reversed(first_failures(run.failures))}
    for each in card.scenarios:
        case = _case(suite, each.id, milliseconds.get(each.id, 0))
        if failure := failures.get(each.id):
            kind = "skipped" if each.quarantined else "error" if each.status == "error" else "failure"
            message = _text(failure.incidents[0].problems[0].observed)
            SubElement(case, kind, type=each.status, message=message).text = _text(plain(failure_lines(failure)))
        elif each.status != "pass":
            SubElement(case, "error", type=each.status, message="It did not run.")
    gate = _case(suite, "(gate)", 0)
    if not card.passed:
        kind, message = "skipped" if run.succeeded else "failure", _text(" ".join(card.reasons))
        SubElement(gate, kind, type=card.decision, message=message).text = _text(plain(decision_lines(run)))
    kinds = Counter(outcome.tag for case in suite for outcome in case)
    counts = {"tests": len(suite), "failures": kinds["failure"], "errors": kinds["error"], "skipped": kinds["skipped"]}
    suite.attrib |= {name: str(count) for name, count in counts.items()}
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True))


def _case(suite: Element, name: str, milliseconds: float) -> Element:
    return SubElement(suite, "testcase", classname=suite.attrib["name"], name=name, time=f"{milliseconds / 1000:.3f}")


def _text(text: str) -> str:
    return safe(text).translate(_NOT_XML)
