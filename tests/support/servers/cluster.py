"""A Dask scheduler and worker processes on 127.0.0.1."""

import contextlib
import subprocess
import sys

import distributed


@contextlib.contextmanager
def _running(program, *arguments):
    command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *map(str, arguments)]
    command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def running_cluster(folder, size):
    """The client, and the processes of `size` workers with one thread each."""
    meeting = ("--scheduler-file", folder / "scheduler.json")
    worker = ("worker", *meeting, "--no-nanny", "--nthreads", 1, "--local-directory", folder)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_running("scheduler", *meeting, "--port", 0))
        workers = [stack.enter_context(_running(*worker)) for _ in range(size)]
        client = distributed.Client(scheduler_file=meeting[1], set_as_default=False)
        stack.enter_context(client).wait_for_workers(size, timeout=120)
        yield client, workers
