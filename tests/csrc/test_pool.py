"""The threads of a build without OpenMP."""

import subprocess

import pytest

from ckpd_fast.ops.cuda.compiler import SOURCES
from tests.csrc import host_build

PROGRAM = """
#include <sys/wait.h>
#include <vector>
#include "cpu/parallel.h"

// Each task runs once, and no two at a time have the same thread number, which indexes a workspace.
void many_calls() {
    for (int call = 0; call < 500; ++call) {
        std::vector<std::atomic<int>> done(call % 40 + 2), busy(2 + call % 4);
        parallel_for(done.size(), busy.size(), [&](int64_t task, int thread) {
            if (busy.at(thread)++) abort();
            std::this_thread::yield();
            ++done[task], --busy[thread];
        });
        for (auto& count : done)
            if (count != 1) abort();
    }
}

// Ends only if two tasks run at once.
void meet() {
    std::atomic<int> arrived{0};
    parallel_for(2, 2, [&](int64_t, int) {
        for (++arrived; arrived < 2;) std::this_thread::yield();
    });
}

int main() {
    std::thread other(many_calls);
    many_calls();
    other.join();
    meet();
    if (!fork()) alarm(60), meet(), _exit(0);
    int status;
    wait(&status);
    return status != 0;
}
"""


@pytest.mark.skipif(not host_build.POSSIBLE, reason="needs g++ on x86-64 Linux")
def test_tasks_run_side_by_side_for_two_callers_and_in_a_forked_child(tmp_path):
    command = ["g++", "-std=c++17", "-pthread", f"-I{SOURCES}", "-xc++", "-", "-o", tmp_path / "pool"]
    subprocess.run(command, input=PROGRAM.encode(), check=True)
    subprocess.run([tmp_path / "pool"], check=True, timeout=120)
