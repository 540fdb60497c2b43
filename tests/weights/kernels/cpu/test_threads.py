"""torch's own threads, on which the kernels run."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from layerfeed.weights.kernels.cpu.threads import dismiss_team
from tests.support.jobs import wait_until


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.skipif(sys.platform != "linux", reason="Only GNU's OpenMP ends its threads")
def test_a_dismissed_team_ends_and_comes_back_when_it_is_needed():
    def compute():
        """Return the threads that it has started."""
        before = thread_ids()
        assert torch.ones(1 << 20).sum() == 1 << 20
        return thread_ids() - before

    def on_a_new_thread():
        torch.get_num_threads()  # A thread's first call would undo the next line.
        torch.set_num_threads(3)
        team = compute()
        assert len(team) == 2
        dismiss_team()
        wait_until(lambda: not team & thread_ids())
        assert len(compute()) == 2

    usual = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(on_a_new_thread).result()
    finally:
        torch.set_num_threads(usual)
