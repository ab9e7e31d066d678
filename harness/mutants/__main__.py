"""`python -m harness.mutants [TEXT...]` tries the mutants whose names hold any of the texts, or else all."""

import os
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from harness.mutants.operators import mutants_of
from harness.mutants.running import Bench
from rich.progress import track

_HERE = Path(__file__).resolve().parent
_PACKAGE = _HERE.parent / "surerun_harness"
_SOURCES = ("evaluators/*.py", "expectations.py", "verdicts.py", "gate/*.py")
_TESTS = ("evaluators", "release/test_gate.py", "release/test_scorecard.py")


def main(chosen: list[str]) -> int:
    os.nice(10)
    began, files = time.monotonic(), sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern))
    bench = Bench({str(path) for path in files})
    # In pytest's shared folder, another session would remove the tests' files, and every mutant would seem killed.
    scratch = TemporaryDirectory()
    tests = (str(_HERE.parent / "tests" / name) for name in _TESTS)
    if pytest.main(["-q", "--timeout=0", f"--basetemp={scratch.name}", *tests], [bench]):
        return 1
    bench.prepare()
    mutants = [each for path in files for each in mutants_of(path) if any(t in each.name for t in chosen or [""])]
    survivors = [each for each in track(mutants, "Mutants", auto_refresh=False) if not bench.kills(each)]
    bench.check_unmutated()
    lines = (_HERE / "harmless.txt").read_text().splitlines()
    listed = Counter(line for line in lines if line and not line.startswith("#"))
    unused, new = listed.copy(), []
    for mutant in survivors:
        whole = f"{mutant.name.partition(':')[0]}: *"
        if unused[mutant.name] > 0 or whole in listed:
            unused.subtract([mutant.name, whole])
        else:
            new.append(mutant)
            print(f"survived, line {mutant.original.lineno}: {mutant.name}")
    stale = [] if chosen else list(unused.elements())
    for line in stale:
        print(f"no longer survives: {line}")
    cpu = sum(os.times()[:4])
    print(
        f"{len(mutants):,} mutants: {len(mutants) - len(survivors):,} killed, {len(survivors) - len(new):,} harmless,"
        f" {len(new):,} new survivors, in {time.monotonic() - began:.0f} s ({cpu:.0f} s of CPU)."
    )
    if new or stale:
        print("Kill a survivor with a test. List it in harness/mutants/harmless.txt only if it hides no failure.")
    return 1 if new or stale else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
