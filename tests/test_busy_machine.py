"""The worker's answer to a busy machine. What it gains is measured by benchmarks/busy.py."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import os, threading, time, torch
from repro.runs import busy_machine

def threads_once(condition):
    for _ in range(3000):
        if condition(count := len(os.listdir("/proc/self/task"))):
            return count
        time.sleep(0.01)
    raise TimeoutError

torch.set_num_threads(2)
torch.ones(1 << 20).add_(1)
waiting = [0]
busy_machine._share_of_waiting = lambda: time.sleep(0.01) or waiting[0]
busy_machine.give_way_when_busy()
idle = threads_once(bool)
waiting[0] = 1
threads_once(lambda count: count == idle + 2)  # the thread that holds a team, and its partner
waiting[0] = 0
threads_once(lambda count: count == idle)
"""


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="it needs Linux's scheduler")
def test_a_second_team_lives_only_while_the_machine_is_busy():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
