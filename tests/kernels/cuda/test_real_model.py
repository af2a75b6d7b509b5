"""SmolLM2 on the card, alone and in each engine that is installed, beside the reference backend.

On a host without the hub, SMOLLM2_MXFP4 names what `mxfp4-linear convert` made of it elsewhere.
"""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch

from mxfp4_linear import load_model
from mxfp4_linear.kernels.dispatch import execute, planning
from tests.checkpoints.helpers import DATA, SMOLLM2

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
ROWS = json.loads((DATA / "smollm2-tokens.json").read_text())["eval_ids"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    if not (folder := os.environ.get("SMOLLM2_MXFP4")):
        folder = str(tmp_path_factory.mktemp("smollm2") / "mxfp4")
        subprocess.run(
            [sys.executable, "-m", "mxfp4_linear", "convert", SMOLLM2, folder], check=True
        )
    return folder


@torch.no_grad()
def logprobs_of(checkpoint, backend):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(planning.BACKEND_VARIABLE, backend)
        execute.forget_launchers()
        model, ids = load_model(checkpoint).cuda(), torch.tensor(ROWS, device="cuda")
        every = model(ids).logits[:, :-1].float().log_softmax(-1)
    execute.forget_launchers()
    return every.gather(2, ids[:, 1:, None])[..., 0].cpu()


def assert_same_perplexity(found, expected, tolerance=0.005):
    ours, reference = ((-each.mean()).exp().item() for each in (found, expected))
    print(f"perplexity {ours:.3f}, and {reference:.3f} on the reference backend")
    assert ours == pytest.approx(reference, rel=tolerance)


def test_the_kernels_keep_the_perplexity(checkpoint):
    assert_same_perplexity(*(logprobs_of(checkpoint, name) for name in ("cuda", "reference")))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engine_keeps_the_perplexity_with_graphs_and_fusion(checkpoint, engine):
    if not importlib.util.find_spec(engine):
        pytest.skip(f"needs {engine}")
    command = [sys.executable, "-m", "tests.kernels.cuda.served", engine, checkpoint]
    output = subprocess.check_output(command, input=json.dumps(ROWS), text=True)
    result = json.loads(output.partition("\nRESULT")[2].partition("\n")[0])
    assert any("GraphLaunch" in name for name in result["events"])
    assert {"mxfp4_decode", "mxfp4_stream"} & set(result["events"])
    assert not any("silu" in name.lower() for name in result["events"])  # it is in our kernel
    found = torch.tensor(result["passes"])  # of log-probabilities; the last was decoded
    expected = logprobs_of(checkpoint, "reference")[:, -found.shape[2] :]
    assert_same_perplexity(found, expected)
    assert_same_perplexity(found[-1], expected, 0.01)
