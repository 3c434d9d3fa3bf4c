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
