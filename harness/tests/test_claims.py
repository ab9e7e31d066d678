import pytest

from surerun_harness.drills.claims import Append, Read, violations

LOG = [Append(1, 0, False), Append(2, 1, True), Append(3, 1, False), Append(4, 3, True), Append(5, 3, False)]


def test_a_history_with_an_unlogged_claim_and_overlapping_reads_is_linearizable():
    reads = [Read(0, 9, 3, "c", 5), Read(1, 2, 1, "a", 2), Read(3, 4, 2, "b", 3), Read(5, 6, 3, "c", 3)]
    assert list(violations(LOG, reads)) == []


@pytest.mark.parametrize(
    ("log", "reads", "found"),
    [
        ([*LOG, Append(6, 1, False)], [], "epoch 1 appended revision 6 while epoch 3 held the run"),
        ([*LOG, Append(6, 3, True)], [], "epoch 3 was claimed after epoch 3"),
        ([*LOG, Append(7, 3, False)], [], "revision 7 is at place 6"),
        (LOG, [Read(0, 1, 1, "a", 2), Read(2, 3, 1, "b", 3)], "epoch 1 had 2 owners"),
        (LOG, [Read(0, 1, 2, "b", 2)], "epoch 2 was read at revision 2, which the log contradicts"),
        (LOG, [Read(0, 1, 3, "c", 6)], "revision 6 was read, and is not in the log"),
        (LOG, [Read(0, 1, 3, "c", 4), Read(2, 3, 1, "a", 3)], "epoch 1, revision 3 was read after epoch 3, revision 4"),
    ],
)
def test_each_kind_of_anomaly_is_named(log, reads, found):
    assert list(violations(log, reads)) == [found]
