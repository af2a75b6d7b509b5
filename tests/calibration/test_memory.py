"""Peak memory does not depend on the number of blocks."""

import gc
import tempfile
from pathlib import Path

import pytest
import torch

from tests.calibration.processes import Command
from tests.checkpoints.helpers import add_tokenizer
from tests.checkpoints.models import TEXT, build_model

# A block has 2.4 million weights, so 18 more would take 85 MB even in bfloat16.
WIDE = TEXT | {"hidden_size": 384, "intermediate_size": 1792, "initializer_range": 0.02}


def commands(blocks, ids_file, parent, device):
    folder = Path(tempfile.mkdtemp(dir=parent))
    source, out = folder / "in", folder / "out"
    model = build_model("MistralForCausalLM", WIDE | {"num_hidden_layers": blocks})
    model.bfloat16().save_pretrained(source)
    add_tokenizer(source)
    yield "convert", source, out, "--calibration", ids_file, "--bits", 5, "--device", device
    answers = ["--answers", int(device == "cpu")]  # for which a GPU keeps the blocks that fit
    yield "eval", out, "--against", source, "--text", ids_file, "--device", device, *answers


@pytest.mark.slow
def test_ten_times_the_blocks_take_no_more_of_the_host(ids_file, tmp_path):
    few, many = (
        [Command(*each).wait() for each in commands(blocks, ids_file, tmp_path, "cpu")]
        for blocks in (2, 20)
    )
    for small, large in zip(few, many, strict=True):
        assert small.status == large.status == 0
        print(f"peaks: {small.peak_kb} and {large.peak_kb} kB")
        assert large.peak_kb < 1.1 * small.peak_kb


@pytest.mark.gpu
def test_ten_times_the_blocks_take_no_more_of_the_gpu(cli, ids_file, tmp_path):
    def peak(command):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        assert cli(*command).status == 0
        return torch.cuda.max_memory_allocated()

    _, few, many = (  # the first fills the caches of graphs and workspaces
        list(map(peak, commands(blocks, ids_file, tmp_path, "cuda"))) for blocks in (2, 2, 20)
    )
    assert all(large < 1.1 * small for small, large in zip(few, many, strict=True))
