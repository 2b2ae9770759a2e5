"""Subprocess targets: a build or publish that fails at its n-th file-system change, and a publish as another user."""

import errno
import itertools
import os
import signal
import sys
import tempfile
from pathlib import Path

from udcsit_builder import build, publish
from udcsit_builder.commands.verify import verify_dataset
from udcsit_datasets.io.revisions import locate_revision


def inject_failure(failure_step, failure_mode, step_counter=None):
    """Make this process fail at its file-system change number `failure_step`, counted from 0.

    `failure_mode` "disk" raises ENOSPC, and counts only files opened for writing. "kill" sends SIGKILL, and any other
    value sends SIGINT. `step_counter` is a `multiprocessing.Value` that receives the number of the latest change.
    """
    steps = itertools.count()

    def handle_audit_event(event, arguments):
        is_write = event == "open" and isinstance(arguments[1], str) and "w" in arguments[1]
        is_directory_change = event in ("os.rename", "os.remove", "os.link")
        if not (is_write or (is_directory_change and failure_mode != "disk")):
            return
        step = next(steps)
        if step_counter is not None:
            step_counter.value = step
        if step != failure_step:
            return
        if failure_mode == "disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.kill(os.getpid(), signal.SIGKILL if failure_mode == "kill" else signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    sys.addaudithook(handle_audit_event)


def run_failing_build(failure_step, failure_mode, step_counter, *arguments, **options):
    inject_failure(failure_step, failure_mode, step_counter)
    build(*arguments, **options)


def run_failing_publish(failure_step, *arguments, **options):
    inject_failure(failure_step, "kill")
    publish(*arguments, **options)


def publish_as_user(user_id, group_id, umask, dataset_directory, lab_directory, tag):
    """Publish as `user_id`, then assert that this user can read every file of every revision."""
    # Trigger the lazy imports first, while the process still has permission to read the modules.
    with tempfile.TemporaryDirectory() as warmup_directory:
        publish(dataset_directory, Path(warmup_directory), tag=tag)
    os.setgroups([group_id])
    os.setgid(user_id)
    os.setuid(user_id)
    os.umask(umask)
    publish(dataset_directory, lab_directory, tag=tag)
    for revision_directory in lab_directory.glob("revisions/v*"):
        assert not verify_dataset(locate_revision(lab_directory, revision_directory.name)).errors
        assert all(path.read_bytes() for path in revision_directory.rglob("*.*"))
