"""What `report` records: every check and trial that fits in its time, in a file fit to share."""

import collections
import getpass
import json
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mxfp4_linear.diagnostics import diagnosis, machine
from mxfp4_linear.diagnostics.diagnosis import Check, Finding
from mxfp4_linear.diagnostics.processes import Crashed, Worker
from mxfp4_linear.diagnostics.trials import PeerTrial, PlanTrial, trials_of
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels.dispatch import execute

FORMAT = "mxfp4-linear-report"
VERSION = 1
HANG_SECONDS = 90.0  # A kernel takes a few seconds to compile, and aiter may build a module.
# After a backend's crashes and hangs have cost this long, the time goes to the others.
_MAX_LOST_SECONDS = 120.0
_FOLDERS = re.compile(r"""(?<![\w.])(?:~?/[^/\s'":]+)+/""")


class Survey:
    """`report` is whole at every moment: what has not run yet says so."""

    def __init__(self, device: torch.device, quick: bool) -> None:
        self._device, self._lost = device, collections.defaultdict[str, float](float)
        backends = dict(machine.backends(device))
        usable = [name for name, lacking in backends.items() if not lacking]
        architecture = execute.architecture_of(device)
        checks = [c for name in usable for c in diagnosis.checks_of(name, architecture, quick)]
        tasks: list[Check | PeerTrial | PlanTrial] = [*checks, *trials_of(usable, device, quick)]
        waiting = Finding("not run", "the time was up")._asdict()
        self._tasks = [(task, task.described() | waiting) for task in tasks]
        rows = [row for _, row in self._tasks]
        self.report: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "environment": {name: anonymous(text) for name, text in machine.environment(device)},
            "backends": {name: text and anonymous(text) for name, text in backends.items()},
            "checks": rows[: len(checks)],
            "timings": rows[len(checks) :],
        }

    def run(self, deadline: float, progress: Callable[[int, int], None]) -> None:
        """`deadline` is a value of `time.monotonic`."""
        plans = [(t.problem, t.plan) for t, _ in self._tasks if not isinstance(t, PeerTrial)]
        with diagnosis.compiling_ahead(plans, self._device), Worker(self._device) as worker:
            for done, (task, row) in enumerate(self._tasks, 1):
                if (left := deadline - time.monotonic()) <= 0:
                    break
                finding = self._attempt(worker, task, row.get("backend") or row["peer"], left)
                row.update(finding._asdict(), detail=anonymous(finding.detail))
                progress(done, len(self._tasks))

    def _attempt(
        self, worker: Worker, task: Callable[[torch.device], Finding], owner: str, seconds: float
    ) -> Finding:
        if self._lost[owner] > _MAX_LOST_SECONDS:
            return Finding("not run", f"{owner} had crashed or hung too often")
        started = time.monotonic()
        try:
            return worker.run(task, min(seconds, HANG_SECONDS))
        except Crashed as error:
            finding = Finding("CRASHED", str(error))
        except TimeoutError as error:
            if seconds < HANG_SECONDS:
                return Finding("not run", f"the time was up while it ran: {error}")
            finding = Finding("HUNG", str(error))
        self._lost[owner] += time.monotonic() - started
        return finding


def anonymous(text: str) -> str:
    """Take out the folders of every path, and the names of the user and the host."""
    if len((home := Path.home()).parts) > 1:
        text = re.sub(rf"(?<![\w.]){re.escape(str(home))}(?!\w)", "~", text)
    text, host = _FOLDERS.sub(".../", text), platform.node()
    names = {host: "HOST", host.partition(".")[0]: "HOST", _user_name(): "USER"}
    for name in filter(None, names):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", names[name], text)
    return text


def read(path: Path) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise MXFP4Error(f"{path} cannot be read as a report ({error})") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise MXFP4Error(f"{path} was not written by `mxfp4-linear report`")
    if report.get("version") != VERSION:
        raise MXFP4Error(f"{path} has version {report.get('version')!r}, and not {VERSION}")
    return report


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""
