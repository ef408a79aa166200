"""Runs the `fsmount` command in forks of one process that has imported what a daemon needs.

Importing is most of what a mount takes to start, and the tests make hundreds.
"""

import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading

_turn = threading.Lock()


def run(*arguments):
    """As `mounts.fsmount`, in this process's environment and folder as they are now."""
    request = {"arguments": [*map(str, arguments)], "env": {**os.environ}, "cwd": os.getcwd()}
    with _turn:
        server = _server()
        try:
            print(json.dumps(request), file=server.stdin, flush=True)
            status, output = json.loads(server.stdout.readline())
        except BaseException:  # or its late answer would go to the next test
            server.kill()
            _server.cache_clear()
            raise
    assert status == 0, output


@functools.cache
def _server():
    """It ends with its input, and so with the tests."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-P", __file__], **pipes)


def _serve():
    for module in ("fsmount.cli.commands.mount", "fsmount.fuse.daemon"):
        importlib.import_module(module)
    for line in sys.stdin:
        with tempfile.TemporaryFile("w+") as output:
            if (child := os.fork()) == 0:
                _become_command(output, **json.loads(line))
            status = os.waitpid(child, 0)[1]
            output.seek(0)
            print(json.dumps([status, output.read()]), flush=True)


def _become_command(output, arguments, env, cwd):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    output.close()
    sys.argv[1:] = arguments
    try:
        importlib.import_module("fsmount.__main__").main()
    except SystemExit as end:
        sys.stderr.flush()
        os._exit(end.code or 0)


if __name__ == "__main__":
    _serve()
