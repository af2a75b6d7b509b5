"""`mxfp4-linear tune`."""

from dataclasses import replace
from enum import StrEnum
from statistics import geometric_mean
from typing import TYPE_CHECKING, Annotated

import typer

from mxfp4_linear.cli._display import SchemeChoice, memory_errors, plain_warnings, warn
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.operation import scheme_named

if TYPE_CHECKING:
    import torch

    from mxfp4_linear.bench.tuner import Outcome
    from mxfp4_linear.kernels.problem import Problem

_NEEDS_GPU = "tuning times kernels on the card that will serve the model, so run it there"


class DtypeChoice(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


def tune(
    model: Annotated[str, typer.Argument(help="An MXFP4 checkpoint: a folder or a hub name.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="Tune calls of up to this size.")] = 256,
    tensor_parallel_size: Annotated[
        int, typer.Option(min=1, help="The number of GPUs that will share each layer.")
    ] = 1,
    fused: Annotated[
        bool,
        typer.Option(
            "--fused/--unfused",
            help="vLLM and SGLang join q, k and v, and gate and up. Transformers does not.",
        ),
    ] = True,
    dtype: Annotated[
        DtypeChoice | None, typer.Option(help="Of the activations.", show_default="the model's")
    ] = None,
    device: Annotated[str, typer.Option(help="The GPU, such as cuda:1.")] = "cuda",
    scheme: Annotated[
        SchemeChoice | None, typer.Option(help="To run it under.", show_default="the model's")
    ] = None,
    expert_parallel: Annotated[
        bool, typer.Option("--expert-parallel", help="Each GPU will hold some experts whole.")
    ] = False,
) -> None:
    """Time the candidate plans for a model's layers, and save the winners for dispatch."""
    import torch

    from mxfp4_linear.bench.tuner import Tuner, experts_problem, layer_problems
    from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
    from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint
    from mxfp4_linear.checkpoints.served_shapes import served_experts, served_shapes
    from mxfp4_linear.cli._devices import select_device
    from mxfp4_linear.kernels.dispatch import execute, tuning
    from mxfp4_linear.kernels.dispatch.selftest import describe
    from mxfp4_linear.kernels.problem import TOKEN_BUCKETS, token_bucket

    target = select_device(device, without_gpu=_NEEDS_GPU)
    architecture = execute.architecture_of(target)
    if not (architecture.is_amd or architecture.is_nvidia):
        raise MXFP4Error(f"there is nothing to tune on {architecture.name}; {_NEEDS_GPU}")
    stored = QuantizedCheckpoint.require(Checkpoint.open(model))
    shapes = served_shapes(stored, fused, tensor_parallel_size)
    blocks = served_experts(stored, tensor_parallel_size, expert_parallel)
    if scheme:
        shapes = [shape._replace(scheme=scheme.value) for shape in shapes]
        chosen = scheme_named(scheme.value)
        blocks = [b._replace(operation=b.operation._replace(scheme=chosen)) for b in blocks]
    if any(block.top_k is None for block in blocks):
        warn("the config does not say how many experts a token takes, so they are not tuned")
    config = stored.checkpoint.text_config
    is_half = (dtype or config.get("dtype") or config.get("torch_dtype")) == DtypeChoice.FLOAT16
    activations = torch.float16 if is_half else torch.bfloat16
    buckets = [bucket for bucket in TOKEN_BUCKETS if bucket <= token_bucket(max_tokens)]
    kinds = [each for shape in shapes for each in layer_problems(shape, architecture, activations)]
    kinds += [experts_problem(block, architecture, activations) for block in blocks if block.top_k]
    problems = dict.fromkeys(replace(kind, tokens=tokens) for kind in kinds for tokens in buckets)
    if not problems:
        raise MXFP4Error(f"{model}: it has no MXFP4 layer to tune")
    tuning.update(architecture, {})  # An unusable file is refused before any time is spent.

    winners, tuner = 0, Tuner(target)
    width = max(len(describe(problem)) for problem in problems) + 2
    typer.echo(f"{'layer':{width}}{'rules, us':>10}{'best, us':>10}  plan, if not the rules' own")
    with plain_warnings(), memory_errors("free the GPU, or lower --max-tokens"):
        for problem in problems:
            outcome = tuner.tune(problem)
            _report(describe(problem), outcome, width)
            has_won = outcome.best != outcome.by_rules
            choice = tuning.Choice.of(outcome.best) if has_won else tuning.RULES
            # Saved as it goes, so that an interrupted run keeps what it found.
            tuning.update(architecture, {tuning.Key.of(problem): choice})
            winners += has_won
        execute.forget_launchers()
        for kind in kinds:
            if kind.routing:
                _choose_owner(kind, target)
    typer.echo(
        f"\n{winners} of {len(problems)} cases have a faster plan than the rules'. "
        f"Saved in {tuning.path_for(architecture)}."
    )


def _choose_owner(block: "Problem", device: "torch.device") -> None:
    """Time a block of experts beside aiter's, and store who should run it in an engine."""
    from mxfp4_linear.bench import engine_experts
    from mxfp4_linear.kernels.dispatch import tuning
    from mxfp4_linear.kernels.dispatch.stopwatch import MIN_GAIN

    if not engine_experts.has_aiter(block):
        return
    if (peer := engine_experts.peer_of(block)) is None:
        typer.echo("\nThese experts are not timed beside aiter's, so the engine's default holds.")
        return
    typer.echo(f"\n{'experts':32}{'ours, us':>10}{'aiter, us':>10}")
    speedups = []
    for result in engine_experts.timings(block, peer, device):
        for name, cause in result.failures.items():
            warn(f"{result.shape}: {name} failed, so the engine's default holds: {cause}")
        if result.failures:
            return
        ours, theirs = (result.microseconds[name] for name in (engine_experts.OURS, peer.name))
        typer.echo(f"{result.shape!s:32}{ours:10.2f}{theirs:10.2f}")
        speedups.append(theirs / ours)
    speedup = geometric_mean(speedups)
    owner, runner = (tuning.OURS, "ours") if speedup > MIN_GAIN else (tuning.ENGINE, "aiter's")
    tuning.update(block.architecture, {tuning.Key.of(replace(block, tokens=0)): owner})
    typer.echo(f"Ours have {speedup:.2f} times aiter's speed, so an engine will run {runner}.")


def _report(case: str, outcome: "Outcome", width: int) -> None:
    from mxfp4_linear.diagnostics.diagnosis import describe_plan

    for plan, cause in outcome.failures.items():
        warn(f"{case}: left out {plan.backend} {describe_plan(plan)}: {cause}")
    if not outcome.microseconds:
        raise MXFP4Error(f"no kernel works for {case}; run `mxfp4-linear doctor`")
    times = "".join(
        f"{outcome.microseconds[plan]:10.2f}" if plan in outcome.microseconds else f"{'failed':>10}"
        for plan in (outcome.by_rules, outcome.best)
    )
    best = outcome.best
    winner = "" if best == outcome.by_rules else f"  {best.backend} {describe_plan(best)}"
    typer.echo(f"{case:{width}}{times}{winner}")
