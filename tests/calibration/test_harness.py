"""The recipe of docs/accuracy.md for lm-evaluation-harness."""

import json

import pytest
import torch

from mxfp4_linear import load_model
from mxfp4_linear.convert import convert

pytestmark = pytest.mark.tools


def test_the_harness_scores_a_checkpoint_as_the_model_does(source_with_tokenizer, tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    out = tmp_path / "out"
    convert(source_with_tokenizer, out, scheme="w4a8", rotate=True)
    (tmp_path / "task.jsonl").write_text(json.dumps({"start": "The sky is", "end": "blue"}))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "task.jsonl"), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "loglikelihood",
        "doc_to_text": "{{start}}",
        "doc_to_target": " {{end}}",
        "metric_list": [{"metric": "perplexity"}],
    }
    model = load_model(out, dtype=torch.float32)
    results = lm_eval.simple_evaluate(
        HFLM(model, tokenizer=str(out), prefix_token_id=1),  # this tokenizer has no end token
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )

    ids = torch.tensor([list(b"The sky is blue")])
    scores = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    expected = scores[-len(" blue") :].sum().neg().exp().item()
    assert results["results"]["local"]["perplexity,none"] == pytest.approx(expected, rel=1e-3)
