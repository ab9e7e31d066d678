"""Trials to figures: `sample_of` reduces a trial to counts, and `measure` sums them as the `catalog` says."""

from surerun_harness.metrics.catalog import METRICS, Metric
from surerun_harness.metrics.samples import Sample, sample_of
from surerun_harness.metrics.values import MetricValue, measure

__all__ = ["METRICS", "Metric", "MetricValue", "Sample", "measure", "sample_of"]
