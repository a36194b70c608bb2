import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from replay.errors import ReplayError
from replay.isolation import Job, Lost, run_isolated
from tests.helpers import ROOT

STUCK_PARENT = """
import signal
from functools import partial
from replay.isolation import Job, run_isolated
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
work = partial(exec, "import time; print('stuck', flush=True); time.sleep(600)")
run_isolated([Job(work, {seconds})] * 3, 1, int, int)
"""


def test_a_crash_or_an_overrun_costs_one_job():
    crash = Job(partial(signal.raise_signal, signal.SIGKILL), 60)
    jobs = [Job(partial(abs, -1), 60), crash, Job(partial(time.sleep, 60), 0.2), Job(partial(abs, -2), 60)]
    assert run_isolated(jobs, 2, int, int) == [1, Lost(timed_out=False), Lost(timed_out=True), 2]
    assert multiprocessing.active_children() == []


def test_a_worker_that_cannot_start_is_one_error():
    with pytest.raises(ReplayError, match="could not start"):
        run_isolated([Job(partial(len, "x" * 10**5), 60)] * 5, 1, partial(os._exit, 1), int)


@pytest.mark.parametrize(("ending", "seconds"), [(signal.SIGINT, 600), (signal.SIGKILL, 0.5)])
def test_no_child_outlives_its_parent(ending, seconds):
    command = [sys.executable, "-c", STUCK_PARENT.format(seconds=seconds)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        assert parent.stdout.readline() == b"stuck\n"
        parent.send_signal(ending)
        parent.communicate(timeout=120)  # The child holds the pipe open for as long as it lives.
    assert parent.returncode == -ending
