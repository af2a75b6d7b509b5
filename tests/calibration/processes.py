"""The command line in processes of its own, forked from one that has done the slow imports."""

import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from mxfp4_linear import cli

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        __name__,
        "mxfp4_linear.calibration.mixed_precision",
        "mxfp4_linear.convert",
        "mxfp4_linear.evaluate",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.qwen2_moe.modeling_qwen2_moe",
    ]
)
_HANG_SECONDS = 600


class Ending(NamedTuple):
    status: int
    output: str
    steps: int  # calls of the package's functions
    peak_kb: int


class Command:
    def __init__(self, *arguments, environment=None, prepare=None):
        """`prepare` is called first in the new process."""
        self._folder = tempfile.TemporaryDirectory()
        given = list(map(str, arguments)), environment or {}, prepare, Path(self._folder.name)
        self._process = _CONTEXT.Process(target=_main, args=given)
        self._process.start()

    def wait(self):
        self._process.join(_HANG_SECONDS)
        self._process.kill()
        with self._folder as name:
            figures = Path(name, "figures")
            numbers = map(int, figures.read_text().split()) if figures.exists() else (0, 0)
            return Ending(self._process.exitcode, Path(name, "output").read_text(), *numbers)


def run_ranks(count, *arguments, prepare=None):
    """As `torchrun` would, but its store listens on every interface, and this one on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=os.dup(listener.fileno())
        )
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        shared |= {"TORCHELASTIC_USE_AGENT_STORE": True}
        commands = [
            Command(*arguments, environment=shared | {"RANK": n, "LOCAL_RANK": n}, prepare=prepare)
            for n in range(count)
        ]
        endings = [command.wait() for command in commands]
        del store
    return endings


_steps = 0


def count_steps(kill_at=None):
    def step(frame, event, _):
        global _steps
        if event == "call" and "mxfp4_linear" in frame.f_code.co_filename:
            _steps += 1
            if _steps == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.settrace(step)


def _main(arguments, environment, prepare, folder):
    os.environ.update({name: str(value) for name, value in environment.items()})
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    sys.argv = ["mxfp4-linear", *arguments]
    if prepare:
        prepare()
    try:
        cli.main()
    finally:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        (folder / "figures").write_text(f"{_steps} {peak}")
