import pytest
from benchmarks import gateway_mock
from benchmarks.gateway import check
from benchmarks.workload import Refused

EVENTS = [*gateway_mock.EVENTS, b"data: [DONE]\n\n"]


@pytest.mark.parametrize("lost", [0, 50, -2, -1], ids=["first", "middle", "usage", "end marker"])
def test_a_stream_counts_only_when_it_is_whole(lost):
    check(b"".join(EVENTS), streamed=True)
    with pytest.raises(Refused):
        check(b"".join(event for event in EVENTS if event is not EVENTS[lost]), streamed=True)


def test_an_error_is_not_an_answer():
    with pytest.raises(Refused):
        check(b'{"error": {"code": "budget_exceeded"}}', streamed=False)
