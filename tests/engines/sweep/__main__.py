"""Check every architecture, or those named. Checking all rewrites the tables of their page.

What passes is kept until all have passed, so that the next run takes only the rest.
"""

import gc
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from torch import distributed

from tests.checkpoints.helpers import ROOT
from tests.engines.sweep import limits, page
from tests.engines.sweep.check import architectures, check

RESULTS = ROOT / "build" / "architectures"
# vLLM imports much only as it starts an engine, which takes longer than a check.
WARM_UP = "Qwen3MoeForCausalLM"
MAX_SECONDS = 600
_GROUPS = []


def main(asked):
    names = asked or [name for name in architectures() if name not in limits.NOT_CHECKED]
    due = [name for name in names if asked or not result_of(name).exists()]
    print(f"Checking {len(due)} of {len(names)}, with logs and results in {RESULTS}", flush=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    if len(due) > 1:
        warm_up()
    if failed := [name for name in due if not passes(name)]:
        return f"failed: {' '.join(failed)}"
    if not asked:
        page.rewrite({name: json.loads(result_of(name).read_text()) for name in names})
        shutil.rmtree(RESULTS)
    return None


def warm_up():
    """Its process groups are kept: a child that freed one would wait for threads that it lacks."""
    new_group = distributed.new_group

    def keep(*args, **kwargs):
        _GROUPS.extend((distributed.group.WORLD, new_group(*args, **kwargs)))
        return _GROUPS[-1]

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(distributed, "new_group", keep):
        check(WARM_UP, Path(folder))
    gc.freeze()


def result_of(name):
    return RESULTS / f"{name}.json"


def passes(name):
    """Each has a process of its own, since models leave vLLM changed."""
    result_of(name).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        child = multiprocessing.get_context("fork").Process(target=record, args=(name, folder))
        child.start()
        child.join(MAX_SECONDS)
        child.kill()
    has_passed = result_of(name).exists()
    print(f"{name}: {'served rightly' if has_passed else 'FAILED'}", flush=True)
    return has_passed


def record(name, folder):
    with (RESULTS / f"{name}.log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    result_of(name).write_text(json.dumps(check(name, Path(folder))))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
