"""A model that scores answers. It advises: no verdict, metric or gate reads what it says.

with Live([model]) as live:
    judge = Judge(model, live)
    judgement = await judge.assess(case_of(scenario, record))
    report = await calibrate(judge, load_labels("labels.csv"))
"""

from surerun_harness.judge.calibration import Calibration, calibrate, fingerprint
from surerun_harness.judge.cases import Case, Labelled, case_of, load_cases, load_labels
from surerun_harness.judge.judging import Judge, Judgement
from surerun_harness.judge.rubric import Rubric

__all__ = [
    "Calibration",
    "Case",
    "Judge",
    "Judgement",
    "Labelled",
    "Rubric",
    "calibrate",
    "case_of",
    "fingerprint",
    "load_cases",
    "load_labels",
]
