import shlex
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from mxfp4_linear import MXFP4Error
from mxfp4_linear.calibration import whole_models
from mxfp4_linear.calibration.data import generation
from mxfp4_linear.calibration.data.generation import cut_in, draw, generate_text, hard_wrapped
from mxfp4_linear.calibration.data.sampling import Sampling
from mxfp4_linear.calibration.data.tokens import Encoder
from mxfp4_linear.calibration.job import no_progress
from mxfp4_linear.calibration.ranks import ALONE, Ranks
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.convert import convert
from mxfp4_linear.errors import FallbackWarning
from tests.checkpoints.helpers import SOURCE, logits, mxfp4_layers
from tests.checkpoints.models import NO_HEAD_DIM, build_model, tiny_model


def test_the_model_writes_its_own_text(cli, source_with_tokenizer, tmp_path):
    def calibrate(name, seed):
        options = ["--scheme", "w4a8", "--calibrate", "--calibration-tokens", 256, "--seed", seed]
        outcome = cli("convert", source_with_tokenizer, tmp_path / name, *options)
        assert "calibrated" in outcome.out
        assert "round-to-nearest" not in outcome.out
        return (tmp_path / name / "model.safetensors").read_bytes()

    assert calibrate("a", 1) == calibrate("b", 1) != calibrate("c", 2)


def test_the_advice_of_a_plain_conversion_can_be_run(cli, source_with_tokenizer, tmp_path):
    printed = cli("convert", source_with_tokenizer, tmp_path / "a b").out
    better, measure = (shlex.split(line)[1:] for line in printed.splitlines()[-3::2])
    assert "calibrated" in cli(*better, "--calibration-tokens", 256).out
    assert "Mean KL" in cli(*measure, "--tokens", 16).out


def test_cudnn_never_gets_to_plan_for_each_length(
    cli, source_with_tokenizer, tmp_path, monkeypatch
):
    attend, allowed = torch.nn.functional.scaled_dot_product_attention, set()

    def watch(*args, **kwargs):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    convert(source_with_tokenizer, tmp_path / "out")
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watch)
    encoder = Encoder.of(Checkpoint.open(source_with_tokenizer))
    generate_text(encoder, 8, 0, no_progress, tiny_model("qwen2"))
    options = "--against", source_with_tokenizer, "--tokens", 16, "--answers", 0
    assert cli("eval", tmp_path / "out", *options).status == 0
    assert allowed == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_written_text_is_sampled_from_the_model_in_chats_and_documents(source_with_tokenizer):
    encoder = Encoder.of(Checkpoint.open(source_with_tokenizer))
    encoder.tokenizer.chat_template = "<{{ messages[0].content[:9] }}>"
    model, steps = tiny_model("qwen2"), []
    model.generation_config.update(do_sample=True, top_k=1, eos_token_id=5)
    sequences = generate_text(encoder, 1000, 0, lambda *step: steps.append(step), model)
    assert sum(ids.numel() for ids in sequences) == 1000
    assert [chr(ids[0, 0]) == "<" for ids in sequences[:3]] == [False, False, True]
    assert steps[-1][0] == steps[-1][1]
    assert model.generation_config.top_k == 1


@pytest.mark.parametrize(
    ("widest", "has_experts", "expected"),
    [(1536, False, 12_288), (1536, True, 16_384), (14_336, False, 57_344), (53_248, True, 131_072)],
)
def test_wide_layers_and_experts_get_more_text(widest, has_experts, expected):
    assert Sampling(None, None, widest, has_experts, None, 0).tokens == expected


def test_the_text_does_not_depend_on_who_generates_it(source_with_tokenizer):
    encoder, model = Encoder.of(Checkpoint.open(source_with_tokenizer)), tiny_model("qwen2")

    def text(ranks, rows):
        found = generate_text(encoder, 150, 0, no_progress, model, ranks, rows, longest=32)
        return [ids.tolist() for ids in found]

    assert text(ALONE, 8) == text(Ranks(0, 2), 2) + text(Ranks(1, 2), 1)


def test_some_documents_are_broken_into_lines(source_with_tokenizer):
    encoder = Encoder.of(Checkpoint.open(source_with_tokenizer))
    first, *others = hard_wrapped([torch.tensor([list(b"word " * 50)])] * 3, encoder)
    assert first.shape == (1, 250)
    assert all(len(line) <= 80 for line in bytes(first[0].tolist()).split(b"\n"))
    assert [bytes(ids[0].tolist()) for ids in others] == [b"word " * 50] * 2


@pytest.mark.parametrize("opening", [[], [7]])
def test_documents_start_anywhere_but_keep_their_opening_token(opening):
    ids = torch.tensor([[*opening, *range(100, 200)]])
    found = cut_in([ids] * 30, SimpleNamespace(tokenizer=object(), opening=opening))
    assert all(torch.equal(chat, ids) for chat in found[2::3])
    assert all(each[0, : len(opening)].tolist() == opening for each in found)
    assert all(torch.equal(each.sort().values, ids) for each in found)
    assert len({int(each[0, len(opening)]) for each in found}) > 10


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.5}, {"is_causal": True}, {"attn_mask": torch.arange(9)[None] > 3}]
)
def test_attention_while_generating_is_torchs(tokens, options, monkeypatch):
    monkeypatch.setattr(generation, "cpu_has_bfloat16", lambda: True)
    torch.manual_seed(0)
    shapes = (2, 6, tokens, 16), (2, 2, 9, 16), (2, 2, 9, 8)
    tensors = [torch.randn(shape).bfloat16() for shape in shapes]
    attend = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True, **options)
    with generation._DecodeAttention():
        found = attend(*tensors)
    expected = attend(*(each.float() for each in tensors)).bfloat16()
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0.02)


def test_tokens_are_drawn_as_often_as_they_are_likely():
    chances = torch.tensor([0.0, 0.7, 0.0, 0.2, 0.1, 0.0])
    drawn = draw(
        chances.log().expand(5000, -1), torch.rand(5000, 1, generator=torch.manual_seed(0))
    )
    torch.testing.assert_close(drawn[:, 0].bincount(minlength=6) / 5000, chances, atol=0.02, rtol=0)


def test_text_is_generated_by_the_largest_form_that_fits(monkeypatch):
    source, tried = Source(Checkpoint.open(SOURCE)), []

    def forms_tried(memory, failures=0):
        def generate(model, ranks, rows):
            tried.append(("rounded" if mxfp4_layers(model) else "float", rows))
            if len(tried) <= failures:
                raise torch.OutOfMemoryError
            return [logits(model)]

        tried.clear()
        monkeypatch.setattr(whole_models, "_memory", lambda *args: 0 if args[-1] else memory / 0.9)
        monkeypatch.setattr(whole_models, "_generating_dtype", lambda *_: torch.bfloat16)
        whole_models.generated_by_best_model(source, torch.device("cpu"), ALONE, generate, "--text")
        return tried

    in_float, rounded = (whole_models.bytes_to_generate(source, each) for each in (False, True))
    assert forms_tried(1e12) == [("float", 128)]
    assert forms_tried(in_float + 1) == [("float", 8)]
    with pytest.warns(FallbackWarning, match="its RTN form"):
        assert forms_tried(in_float - 1) == [("rounded", 8)]
        assert forms_tried(1e12, failures=1) == [("float", 128), ("rounded", 128)]
    with pytest.raises(MXFP4Error, match=r"does not fit memory.*give some with --text"):
        forms_tried(rounded - 1)
    assert not tried


@pytest.mark.parametrize(
    "stage", ["data.generation.draw", "backward._differentiate", "methods.gptq.fit"]
)
def test_an_interruption_leaves_nothing(stage, source_with_tokenizer, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    threads = threading.active_count()
    monkeypatch.setattr(f"mxfp4_linear.calibration.{stage}", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(source_with_tokenizer, tmp_path / "out", calibrator=Calibration(tokens=256))
    assert not list(tmp_path.iterdir())
    assert threading.active_count() == threads


def test_nothing_is_advised_that_would_refuse_the_model(cli, tmp_path):
    build_model("BertModel", NO_HEAD_DIM).save_pretrained(tmp_path / "in")
    outcome = cli("convert", tmp_path / "in", tmp_path / "out")
    assert outcome.status == 0 and "mxfp4-linear" not in outcome.out
