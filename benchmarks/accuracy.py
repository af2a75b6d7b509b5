"""The table of docs/accuracy.md: `eval`'s figures, and the same for formats that it cannot load.

python benchmarks/accuracy.py SOURCE ROW... --text FILE [--text FILE]

A row is an MXFP4 checkpoint, or FP8, Q8_0 or Q4_0. Those are rounded to nearest, in the linear
layers that `convert` quantizes. The last two need `pip install gguf`. All runs in float32 on a CPU.
"""

import argparse
import copy

import torch
from transformers import AutoModelForCausalLM

from mxfp4_linear import load_model
from mxfp4_linear.calibration.data.corpus import Corpus
from mxfp4_linear.calibration.data.tokens import Encoder, token_sequences
from mxfp4_linear.calibration.objective import Objective
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.evaluate import batch_scores, mean_and_interval
from mxfp4_linear.format import round_tokens

TOKENS, CONTEXT = 4096, 512
PEERS = ("FP8", "Q8_0", "Q4_0")


def in_peer_format(source, name):
    """FP8 has a scale for each row and each token. The other two round only the weights."""
    model = copy.deepcopy(source)
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear) and name == "FP8":
            layer.weight.copy_(round_tokens(layer.weight))
            layer.register_forward_pre_hook(lambda _, args: round_tokens(args[0]))
        elif isinstance(layer, torch.nn.Linear):
            import gguf

            kind = gguf.GGMLQuantizationType[name]
            values = gguf.dequantize(gguf.quantize(layer.weight.detach().numpy(), kind), kind)
            layer.weight.copy_(torch.from_numpy(values))
    return model


def cells(predictions, exact):
    scores = list(map(batch_scores, predictions, exact))
    perplexity, (kl, (_, high)), agreement = (
        mean_and_interval(torch.cat([each[figure] for each in scores]), figure)
        for figure in ("perplexity", "mean_kl", "top1_agreement")
    )
    return f"{perplexity[0]:.2f} | {kl:.4f} ± {high - kl:.4f} | {agreement[0]:.1%}"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source")
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--text", action="append", required=True)
    options = parser.parse_args()
    source = AutoModelForCausalLM.from_pretrained(options.source, dtype=torch.float32)
    encoder = Encoder.of(Checkpoint.open(options.source))
    run = Objective(type(source), encoder)
    texts = [token_sequences(Corpus(text), encoder, TOKENS, CONTEXT) for text in options.text]
    exact = [[run(source, ids) for ids in sequences] for sequences in texts]
    print("| source |", " | ".join(cells(each, each) for each in exact), "|", flush=True)
    for row in options.rows:
        is_peer = row in PEERS
        model = in_peer_format(source, row) if is_peer else load_model(row, dtype=torch.float32)
        found = ([run(model, ids) for ids in sequences] for sequences in texts)
        print(f"| {row} |", " | ".join(map(cells, found, exact)), "|", flush=True)


if __name__ == "__main__":
    main()
