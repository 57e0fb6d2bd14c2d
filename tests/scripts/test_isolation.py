from scripts.yardstick.isolation import Failure, Result, isolated
from tests.scripts import workers


def test_a_failure_loses_only_its_own_step():
    events = list(isolated({"worker": workers.eventful}, 60))
    assert [event for event in events if isinstance(event, Failure)] == [
        Failure("raises", "ValueError: refused"),
        Failure("aborts", "the process ended with SIGABRT"),
        Failure("hangs", "timed out"),
    ]
    first, same, last = (event.value for event in events if isinstance(event, Result))
    assert first == same != last


def test_a_spoilt_process_is_replaced():
    failure, result = isolated({"worker": workers.spoilt}, 60)
    assert (failure.name, result) == ("fault", Result("after", True))


def test_a_death_with_no_step_to_blame_is_not_repeated():
    assert list(isolated({"worker": workers.dies_outside_a_step}, 60)) == [
        Result("started", True),
        Failure("worker", "the process ended with exit status 3"),
    ]


def test_the_deadline_ends_the_run():
    assert list(isolated({"slow": workers.endless}, 0.2)) == [
        Failure("slow", "unfinished after 0.2 s")
    ]
