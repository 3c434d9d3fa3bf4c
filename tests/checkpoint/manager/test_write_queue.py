import subprocess
import sys
import threading

import pytest

from fsio import checkpoint


def test_jobs_run_in_order_until_one_fails():
    queue, gate, done = checkpoint.WriteQueue(), threading.Event(), []
    for job in (gate.wait, lambda: done.append(1), lambda: 1 / 0, lambda: done.append(2)):
        queue.submit("file", job)
    queue.wait(leaving=4)
    assert done == []
    gate.set()
    with pytest.raises(ZeroDivisionError):
        queue.wait()
    queue.submit("file", lambda: done.append(3))
    queue.wait()
    assert done == [1, 3]


def test_an_exit_waits_and_tells_of_a_failure():
    program = (
        "import threading; from fsio import checkpoint; queue = checkpoint.WriteQueue();"
        "queue.submit('a', threading.main_thread().join); queue.submit('b', lambda: 1 / 0)"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 120 and "division by zero" in run.stderr
