import threading

import pytest

from fsio import parallel


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_the_first_failure_stops_the_others_promptly(failure):
    started, all_running = [], threading.Barrier(3)

    def work(item):
        started.append(item)
        all_running.wait()
        if item == 0:
            raise failure
        parallel.sleep(3600)

    with pytest.raises(failure):
        parallel.for_each(work, range(100), 3)
    assert sorted(started) == [0, 1, 2]


def test_a_failure_that_an_item_handles_does_not_stop_the_others():
    handled = []

    def work(number):
        try:
            parallel.for_each(lambda divisor: 1 / divisor, [1, 0], workers=2)
        except ZeroDivisionError:
            handled.append(number)

    parallel.for_each(work, range(10), workers=2)
    assert sorted(handled) == list(range(10))
