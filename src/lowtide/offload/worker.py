"""A thread that runs jobs in order.

`ThreadPoolExecutor`'s futures and locks would cost the training thread more time than the rest of starting a copy.
"""

from __future__ import annotations

import queue
import threading
import time
import weakref
from collections.abc import Callable

_THREAD_NAME = "lowtide-disk"


class Job:
    """References the `buffers` that `function` uses, in case Ctrl-C interrupts the owner's `wait`."""

    is_done = False
    cpu_seconds = 0.0
    #: Stored without its traceback, which would form a reference cycle through C++ with the step's frames.
    error: Exception | None = None

    def __init__(self, function: Callable[[], None], *buffers: object) -> None:
        self._function, self._buffers = function, buffers
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        start = time.thread_time()
        try:
            self._function()
        except Exception as error:
            self.error, error.__context__ = error.with_traceback(None), None
        self.cpu_seconds, self.is_done = time.thread_time() - start, True
        self._running.release()

    def wait(self) -> None:
        """Also releases the buffers. On the worker, that could deadlock a device's allocator with the GIL."""
        if not self.is_done:
            with self._running:
                pass
        self._buffers = ()


class Worker:
    """Its thread ends when this object is deleted."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        thread = threading.Thread(target=_run_jobs, args=(self._jobs,), name=_THREAD_NAME, daemon=True)
        thread.start()
        self._finalizer = weakref.finalize(self, _stop_worker, self._jobs, thread)

    def submit(self, job: Job) -> None:
        if self._finalizer.alive:
            self._jobs.put(job)
        else:  # the interpreter is exiting
            job.run()


def is_worker_thread() -> bool:
    """The garbage collector runs destructors on any thread, and a worker cannot wait for itself."""
    return threading.current_thread().name == _THREAD_NAME


def _run_jobs(jobs: queue.SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        job.run()
        del job


def _stop_worker(jobs: queue.SimpleQueue[Job | None], thread: threading.Thread) -> None:
    jobs.put(None)
    if not threading.main_thread().is_alive() and not is_worker_thread():  # at exit, it would be killed mid-job
        thread.join()
