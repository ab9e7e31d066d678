"""The trials of an earlier release, kept to compare a candidate with."""

from collections.abc import Mapping
from datetime import date

from surerun_harness.metrics import Sample
from surerun_harness.record import Mode
from surerun_kernel.definitions.values import Strict


class Baseline(Strict):
    release: str
    mode: Mode
    expires: date
    """The last day on which it holds."""
    versions: dict[str, str]
    environment: dict[str, str]
    window: tuple[str, str] | None
    samples: tuple[Sample, ...]


def refusal(
    baseline: Baseline, mode: Mode, versions: Mapping[str, str], environment: Mapping[str, str], today: date
) -> str:
    """Why nothing may be compared with it, if that is so."""
    if today > baseline.expires:
        return f"the baseline expired on {baseline.expires}"
    if baseline.mode != mode:
        return f"the baseline is of mode {baseline.mode}"
    if baseline.environment.get("region") != environment.get("region"):
        return "the baseline is from another region"
    if baseline.versions.get("evaluators") != versions.get("evaluators"):
        return "the baseline was judged by another version of the evaluators"
    return ""
