"""Kills a function with SIGKILL before each of its file system operations in turn."""

import os
import signal
import sys
import traceback
from itertools import count

OPERATIONS = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "fcntl.flock")  # audit events


def run_until_operation(function, operation_index):
    """Calls `function` in a forked process, which is killed before its operation number `operation_index`.

    Returns whether the process was killed. The caller must have no threads.
    """
    process_id = os.fork()
    if process_id == 0:
        indices = count()

        def kill_at_operation(event, _):
            if event in OPERATIONS and next(indices) == operation_index:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill_at_operation)
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0
