"""Run work in other processes, so that a kernel which crashes or hangs takes nothing with it."""

import collections
import contextlib
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from mxfp4_linear.kernels.dispatch.selftest import summarize_error

_Result = TypeVar("_Result")
Job = Callable[[torch.device], _Result]  # it and its result must survive pickling

_CONTEXT: Any = multiprocessing.get_context("spawn")  # a GPU's context does not survive a fork
_MAX_JOBS = 16
_SECONDS_TO_END = 5  # a process whose card has hung may not end even when killed
_SECONDS_FOR_A_CREWS_JOB = 600


class Crashed(Exception):
    """The process ended, or lost its device. The message has its last words."""


def default_jobs() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_JOBS)


class Worker:
    """One process, which starts when it is first needed and again after it is lost."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._process = device, None

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "output")
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._folder.cleanup()

    def run(self, job: Job[_Result], seconds: float) -> _Result:
        """Return the job's result, or raise `Crashed` or `TimeoutError`."""
        if self._process is None:
            self._start()
        self._log.write_bytes(b"")
        try:
            self._connection.send(job)
            if self._connection.poll(seconds):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            raise Crashed(self._cause_of_death()) from None
        self.stop()
        raise TimeoutError(f"no answer within {seconds:.0f} seconds")

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.join(_SECONDS_TO_END)

    def _start(self) -> None:
        self._connection, theirs = _CONTEXT.Pipe()
        process = _CONTEXT.Process(target=_serve, args=(theirs, self._device, self._log))
        process.start()
        theirs.close()
        self._process = process

    def _cause_of_death(self) -> str:
        status = 0
        if process := self._process:
            process.join(_SECONDS_TO_END)
            status = process.exitcode or 0
        self.stop()
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last_lines = self._log.read_text(errors="replace").strip().splitlines()[-3:]
        return "; ".join([str(ending), *last_lines])[:1000]


class Crew:
    """Workers that do jobs in the background, in order, only for what those leave in caches."""

    def __init__(self, jobs: Sequence[Job[None]], device: torch.device, size: int) -> None:
        self._jobs = collections.deque(jobs)
        self._workers = [Worker(device) for _ in range(size)]
        self._threads = [threading.Thread(target=self._work, args=[w]) for w in self._workers]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs.clear()
        for worker, thread in zip(self._workers, self._threads, strict=True):
            while thread.is_alive():  # its process may be only starting
                worker.stop()
                thread.join(0.1)

    def _work(self, worker: Worker) -> None:
        with worker, contextlib.suppress(IndexError):
            while True:
                with contextlib.suppress(Crashed, TimeoutError):
                    worker.run(self._jobs.popleft(), _SECONDS_FOR_A_CREWS_JOB)


def _serve(connection: Connection, device: torch.device, log: Path) -> None:
    with log.open("ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        while True:
            result = connection.recv()(device)
            if device.type == "cuda":
                torch.cuda.synchronize()  # raises if a fault has spoiled the context for good
            connection.send(result)
    except Exception as error:
        os.write(2, f"{summarize_error(error)}\n".encode())
        os._exit(1)  # an orderly exit would wait for the device
