"""Statistics on plain numbers. Only `resampling` needs numpy, and imports it when it is first used."""

from surerun_harness.statistics.proportions import (
    Interval,
    clean_trials,
    clean_trials_by_wilson,
    difference,
    mcnemar,
    paired_difference,
    paired_trials,
    pass_hat_k,
    wilson,
    zero_event_bound,
)
from surerun_harness.statistics.ranks import in_flight, percentile, settled_from
from surerun_harness.statistics.resampling import (
    Cluster,
    bootstrap,
    bootstrap_difference,
    bootstrap_percentile,
    estimate,
)

__all__ = [
    "Cluster",
    "Interval",
    "bootstrap",
    "bootstrap_difference",
    "bootstrap_percentile",
    "clean_trials",
    "clean_trials_by_wilson",
    "difference",
    "estimate",
    "in_flight",
    "mcnemar",
    "paired_difference",
    "paired_trials",
    "pass_hat_k",
    "percentile",
    "settled_from",
    "wilson",
    "zero_event_bound",
]
