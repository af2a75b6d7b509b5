"""Check each kernel for an AMD card on that card, before it serves.

They have run only in an emulator, and their compilers and libraries change under us. After one
failure, a backend prepares nothing more in this process, so the user hears of it once.
"""

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels.dispatch import selftest
from mxfp4_linear.kernels.dispatch.choose import backend_module, plan_of
from mxfp4_linear.kernels.problem import Launcher, Plan, Problem, Unsupported
from mxfp4_linear.kernels.runtime.driver import is_capturing

LAST_RESORT = "triton"  # behind it is only the reference, which is too slow to serve
GUARDED_BACKENDS = ("hip", "aiter", LAST_RESORT)
# Their kernels take any token count, and a check must fit in the memory that an engine leaves.
_MAX_TOKENS = 261
_SMALL_N, _SMALL_EXPERTS = 256, 8  # of a check that is short of memory

_failures: dict[str, str] = {}


class Rejected(Unsupported):
    """A kernel failed its check, or could not have one. The message says which and why."""


def failure_of(backend: str) -> str | None:
    return _failures.get(backend)


def prepare(problem: Problem, plan: Plan, device: torch.device) -> Launcher:
    """Prepare a plan of any backend. A guarded one is checked, and may raise `Rejected`."""
    backend = backend_module(plan.backend)
    if not _is_guarded(problem, plan):
        return backend.prepare(problem, plan, device)
    if is_capturing(device):
        if plan.backend != LAST_RESORT:
            raise Rejected(
                "a kernel was first needed inside a graph capture, where it cannot be checked; "
                "call mxfp4_linear.warm_up(model) before capturing"
            )
        return _CheckedAfterCapture(problem, plan, device)
    return _checked_within_memory(problem, plan, device)


def checked(problem: Problem, plan: Plan, device: torch.device) -> Launcher:
    """Prepare and check a plan on any card, or raise `Rejected`."""
    try:
        launcher = backend_module(plan.backend).prepare(problem, plan, device)
        selftest.check(problem, launcher, min(problem.tokens, _MAX_TOKENS), device)
    except (torch.OutOfMemoryError, Warning):  # neither is the kernel's fault
        raise
    except Exception as error:  # A foreign library may raise anything.
        _failures[plan.backend] = (
            f"its kernel for {selftest.describe(problem)} failed the check before first use "
            f"({selftest.summarize_error(error)}); "
            "please report this with the file that `mxfp4-linear report --out FILE` writes"
        )
        raise Rejected(_failures[plan.backend]) from error
    return launcher


def _checked_within_memory(problem: Problem, plan: Plan, device: torch.device) -> Launcher:
    """The last resort may take its check on a smaller layer. Nothing serves without one."""
    try:
        return checked(problem, plan, device)
    except torch.OutOfMemoryError:
        reason = (
            f"there was too little free memory to check a kernel for {selftest.describe(problem)}; "
            "call mxfp4_linear.warm_up(model) before the card fills"
        )
    if plan.backend != LAST_RESORT:
        raise Rejected(reason)
    backend, small = backend_module(plan.backend), replace(problem, n=min(problem.n, _SMALL_N))
    if routing := problem.routing:
        experts = min(routing.experts, max(routing.top_k, _SMALL_EXPERTS))
        small = replace(small, routing=routing._replace(experts=experts))
    try:
        checked(
            small, plan if backend.accepts(small, plan) else plan_of(plan.backend, small), device
        )
    except torch.OutOfMemoryError:
        raise Unsupported(reason) from None
    message = f"mxfp4_linear checked {plan.backend} on a smaller layer: {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=1)
    return backend.prepare(problem, plan, device)


class _CheckedAfterCapture:
    """A launcher that was first needed in a graph capture, where nothing can run.

    It takes its check as the capture ends, before the graph can be replayed.
    """

    def __init__(self, problem: Problem, plan: Plan, device: torch.device) -> None:
        self._subject, self._has_passed = (problem, plan, device), False
        self._launch = backend_module(plan.backend).prepare(problem, plan, device)

    def __call__(self, *operands: Any) -> torch.Tensor:
        if not self._has_passed:
            if is_capturing(self._subject[2]):
                _after_capture(self._check)
            else:
                self._check()
        return self._launch(*operands)

    def _check(self) -> None:
        if not self._has_passed:
            _checked_within_memory(*self._subject)
            self._has_passed = True


# By thread, since each may have a capture of its own.
_pending: dict[int, dict[Callable[[], None], None]] = {}
_pending_lock = threading.Lock()


def _after_capture(check: Callable[[], None]) -> None:
    """torch has no hook for that, so `capture_end` is wrapped for as long as a check waits."""
    graph_type: Any = torch.cuda.CUDAGraph
    capture_end = graph_type.capture_end

    def end_and_check(graph: torch.cuda.CUDAGraph) -> None:
        with _pending_lock:
            checks = _pending.pop(threading.get_ident(), {})
            if not _pending:
                graph_type.capture_end = capture_end
        capture_end(graph)
        try:
            for each in checks:
                each()
        except Unsupported:
            graph.reset()  # so that it cannot be replayed
            raise

    with _pending_lock:
        if not _pending:
            graph_type.capture_end = end_and_check
        _pending.setdefault(threading.get_ident(), {})[check] = None


def _is_guarded(problem: Problem, plan: Plan) -> bool:
    return plan.backend in GUARDED_BACKENDS and problem.architecture.is_amd
