"""Answers ft's calls, one line of JSON each. worker.rs is the other end.

The process that ft starts forks at once. The child is the worker. The parent is its guardian: it runs no
user code, so it can always kill the worker and whatever that started, even after ft itself was killed.
This file runs on Python 3.9 and later, with the standard library alone.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import select
import signal
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PR_SET_CHILD_SUBREAPER = 36
POLL_MILLISECONDS = 20


class WorkerError(Exception):
    """An error whose message says everything, so that it needs no traceback."""


def describe(error: BaseException) -> str:
    """The error's traceback, without the frames of ft's own code or of the import system."""
    if isinstance(error, WorkerError):
        return str(error)
    own = ('  File "<ft ', '  File "<frozen importlib')
    parts = traceback.format_exception(type(error), error, error.__traceback__)
    return "".join(part for part in parts if not part.startswith(own)).rstrip()


def load(name: str, source: str) -> None:
    module = sys.modules[name] = ModuleType(name)
    exec(compile(source, f"<ft {name}>", "exec"), module.__dict__)


def report(text: str) -> None:
    """Adds to the stack that ft has asked for."""
    os.write(CHANNEL, text.encode(errors="replace"))


def silence(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, descriptor, inheritable=descriptor == 0)
    os.close(null)


def children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def adopt_orphans() -> None:
    """On Linux, makes this process the parent of any descendant whose own parent ends."""
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def guard(worker: int) -> NoReturn:
    """Waits until the worker ends or ft hangs up, kills what is left, and ends as the worker did."""
    signal.signal(signal.SIGUSR1, lambda *_: os.kill(worker, signal.SIGUSR1))
    hangup = select.poll()
    hangup.register(CHANNEL, select.POLLHUP)
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == worker:
            break
        if not ended and hangup.poll(POLL_MILLISECONDS):
            os.kill(worker, signal.SIGKILL)
            status = os.waitpid(worker, 0)[1]
            break
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    # A process that left the worker's group has become a child of this one.
    with contextlib.suppress(OSError):
        while left := children():
            for child in left:
                os.kill(child, signal.SIGKILL)
            for child in left:
                os.waitpid(child, 0)
    if os.WIFSIGNALED(status):
        with contextlib.suppress(OSError):
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


def restore_signals_in_forks() -> None:
    """Gives a process that user code forks the usual signals, and no access to ft."""

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def detach() -> None:
        silence(CHANNEL)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is keep_going:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
        after_in_parent=unblock,
        after_in_child=detach,
    )


def keep_going(*_: Any) -> None:
    """Lets the step finish when a scheduler signals every process. SIG_IGN would pass to programs too."""


def report_tasks(*_: Any) -> None:
    """Reports where each coroutine of the running event loop waits, which no thread's stack shows."""
    with contextlib.suppress(KeyError, RuntimeError):
        for task in sys.modules["asyncio"].all_tasks():
            frames, waiting = [], task.get_coro()
            while frame := getattr(waiting, "cr_frame", None):
                frames.append((frame, frame.f_lineno))
                waiting = waiting.cr_await
            lines = traceback.StackSummary.extract(iter(frames)).format()
            if any('File "<ft ' not in line for line in lines):
                report("Task (most recent call last):\n" + "".join(lines))


def serve() -> None:
    restore_signals_in_forks()
    # faulthandler needs no interpreter lock, so it also finds a hang inside C code.
    signal.signal(signal.SIGUSR1, report_tasks)
    faulthandler.register(signal.SIGUSR1, file=CHANNEL, chain=True)
    faulthandler.enable(file=CHANNEL)
    worker = os.getpid()
    with open(CHANNEL, "rb", closefd=False) as requests, open(CHANNEL, "wb", closefd=False) as replies:
        for line in requests:
            try:
                path, arguments = json.loads(line)
                module, _, function = path.rpartition(".")
                result = getattr(sys.modules[module], function)(**arguments)
                reply = json.dumps({"result": result}, allow_nan=False, ensure_ascii=False)
            except BaseException as error:
                reply = json.dumps({"error": describe(error)}, ensure_ascii=False)
            if os.getpid() != worker:
                os._exit(0)
            replies.write(reply.encode(errors="replace") + b"\n")
            replies.flush()


CHANNEL = os.dup(0)
silence(0)
for stop in STOP_SIGNALS:
    signal.signal(stop, keep_going)
adopt_orphans()
if forked := os.fork():
    guard(forked)
# In a session of its own, the worker can be killed with its children, and cannot wait for the terminal.
os.setsid()
with contextlib.suppress(ConnectionError):
    serve()
