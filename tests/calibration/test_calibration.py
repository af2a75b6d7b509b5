import copy
import random
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from mxfp4_linear import MXFP4Config, MXFP4Error, dequantize, load_model, quantize, quantize_model
from mxfp4_linear.calibration import pipeline, streamed
from mxfp4_linear.calibration.live import fit_model
from mxfp4_linear.calibration.methods import gptq
from mxfp4_linear.calibration.methods.regression import Regression
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.convert import convert
from mxfp4_linear.model.loader.skeleton import Skeleton
from mxfp4_linear.operation import SCHEMES, W4A4, Operation
from tests.checkpoints.helpers import SOURCE, logits, mxfp4_layers, read_config, read_tensors
from tests.checkpoints.models import MODELS, NO_HEAD_DIM, build_model, tiny_model


def prose(characters, seed=0):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz ,.\n", k=characters))


def with_outliers(model):
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith("weight") and any(map(str.isdigit, name)):
            parameter.data[::11] += 3
    return model


@pytest.mark.filterwarnings("ignore:experts run one by one")
@pytest.mark.parametrize("kind", MODELS)
def test_calibration_keeps_the_models_function(kind, ids_file, tmp_path, monkeypatch):
    """With rounding taken away, whatever smoothing did must cancel exactly."""
    original = with_outliers(tiny_model(kind))
    original.save_pretrained(tmp_path / "in")
    unrounded = {}

    def keep(problems, *_):
        unrounded.update(enumerate((weight for weight, _ in problems), start=len(unrounded)))
        return [gptq.Fit(*quantize(weight), torch.ones(len(weight), 2)) for weight, _ in problems]

    monkeypatch.setattr(Regression, "solve", lambda self, *_: (self.weight, self.hessian))
    monkeypatch.setattr(gptq, "fit_together", keep)
    monkeypatch.setattr(pipeline.Check, "has_passed", True)
    report = convert(
        tmp_path / "in",
        tmp_path / "out",
        scheme="w4a8",
        calibrator=Calibration(ids_file, smooth=True),
    )
    assert sorted(report.calibrated) == sorted(report.errors)

    model = load_model(tmp_path / "out")
    assert len(mxfp4_layers(model)) == MODELS[kind][2]
    rows = {}
    for weight in unrounded.values():
        rows |= dict(zip(map(tuple, dequantize(*quantize(weight)).tolist()), weight, strict=True))
    for name, layer in mxfp4_layers(model).items():
        exact = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
        exact.weight.data = torch.stack([rows[tuple(row)] for row in layer.dequantize().tolist()])
        exact.bias = None if layer.bias is None else torch.nn.Parameter(layer.bias)
        model.set_submodule(name, exact)
    torch.testing.assert_close(logits(model), logits(original), atol=2e-3, rtol=1e-3)
    before, after = read_tensors(tmp_path / "in"), read_tensors(tmp_path / "out")
    assert any(t.ndim == 1 and not torch.equal(t, after[name]) for name, t in before.items())


@pytest.mark.parametrize(("kind", "passes"), [("mistral", 1), ("qwen2_moe", 2)])
def test_only_one_block_is_in_memory_at_a_time(kind, passes, cli, ids_file, tmp_path, monkeypatch):
    """Not even a layer that stays in float is read before its block's turn."""
    filled_copy, weights, in_memory = Skeleton.filled_copy, [], []

    def watch(self, prefix, *args):
        block = filled_copy(self, prefix, *args)
        weights.append((prefix[-1], weakref.ref(block.self_attn.q_proj.weight)))
        in_memory.append("".join(number for number, weight in weights if weight() is not None))
        assert not any("proj" in name and "weight" in name for name in self.model.state_dict())
        return block

    tiny_model(kind).save_pretrained(tmp_path / "in")
    monkeypatch.setattr(Skeleton, "filled_copy", watch)
    options = "--calibration", ids_file, "--bits", 5, "--ignore", "self_attn"
    assert cli("convert", tmp_path / "in", tmp_path / "out", *options).status == 0
    # Forward and back, again for the loss of any experts, and then to be fitted.
    assert in_memory == list("0110" * passes + "01")


def test_a_model_that_cannot_run_the_text_gets_a_message(ids_file, tmp_path):
    # RoBERTa counts positions from past its padding id, so it takes fewer tokens than it says.
    build_model("RobertaForCausalLM", NO_HEAD_DIM).save_pretrained(tmp_path / "in")
    with pytest.raises(MXFP4Error, match=r"cannot run on 128 tokens .*without calibration"):
        convert(tmp_path / "in", tmp_path / "out", calibrator=Calibration(ids_file))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
def test_calibration_beats_plain_rounding(kind, scheme, device, ids_file, tmp_path):
    original = with_outliers(tiny_model(kind)).bfloat16()
    original.save_pretrained(tmp_path / "in")
    errors = []
    calibrators = [Calibration(ids_file, smooth=scheme == "w4a4") for _ in range(2)]
    for index, calibrator in enumerate((None, *calibrators)):
        out = tmp_path / str(index)
        convert(
            tmp_path / "in", out, scheme=scheme, rotate=True, calibrator=calibrator, device=device
        )
        errors.append((logits(load_model(out, dtype=torch.float32)) - logits(original)).norm())
    assert errors[1] < 0.9 * errors[0]
    torch.testing.assert_close(read_tensors(out), read_tensors(tmp_path / "1"), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_gpu_without_room_leaves_the_hidden_states_on_the_host(ids_file, tmp_path, monkeypatch):
    with_outliers(tiny_model("mixtral")).bfloat16().save_pretrained(tmp_path / "in")
    homes, losses, build = [], [], streamed.LazySource

    def watch(source, needed, home, *rest):
        homes.append(home.type)
        return build(source, needed, home, *rest)

    monkeypatch.setattr(streamed, "LazySource", watch)
    for room in (1 << 40, 0):
        monkeypatch.setattr(streamed, "gpu_memory", lambda _, room=room: room)
        calibrator = Calibration(ids_file)
        convert(tmp_path / "in", tmp_path / str(room), calibrator=calibrator, device="cuda")
        losses.append(calibrator.checks[0].calibrated)
    assert homes == ["cuda", "cpu"]
    assert losses[0] == pytest.approx(losses[1], rel=0.5)


def test_the_seed_decides_the_bytes_of_an_ordinary_checkpoint(cli, source_with_tokenizer, tmp_path):
    (tmp_path / "text.txt").write_text(prose(60_000))

    def calibrate(name, seed):
        options = ["--calibration", tmp_path / "text.txt", "--calibration-tokens", 512]
        outcome = cli("convert", source_with_tokenizer, tmp_path / name, *options, "--seed", seed)
        assert (outcome.status, "calibrated" in outcome.out) == (0, True)
        return (tmp_path / name / "model.safetensors").read_bytes()

    assert calibrate("a", 1) == calibrate("b", 1) != calibrate("c", 2)
    convert(source_with_tokenizer, tmp_path / "plain")
    unrecorded = {"mxfp4_linear": None}
    assert read_config(tmp_path / "a") | unrecorded == read_config(tmp_path / "plain") | unrecorded
    layouts = [
        {name: (t.dtype, t.shape) for name, t in read_tensors(tmp_path / folder).items()}
        for folder in ("a", "plain")
    ]
    assert layouts[0] == layouts[1]


def test_repetitive_text_gets_a_warning_and_no_tokenizer_an_error(
    cli, source_with_tokenizer, tmp_path
):
    (tmp_path / "a.txt").write_text("ha " * 200)
    options = [tmp_path / "out", "--calibration", tmp_path / "a.txt"]
    assert "has no tokenizer" in cli("convert", SOURCE, *options).status
    outcome = cli("convert", source_with_tokenizer, *options)
    assert "singular; it is damped" in outcome.err
    assert logits(load_model(tmp_path / "out")).isfinite().all()


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "mixtral", "llama4"])
def test_a_model_in_memory_is_fitted_like_its_checkpoint(kind, ids_file, tmp_path):
    model = with_outliers(tiny_model(kind))
    model.save_pretrained(tmp_path / "in")
    convert(
        tmp_path / "in",
        tmp_path / "out",
        calibrator=Calibration(ids_file, smooth=True),
        scheme="w4a4",
        device="cpu",
    )
    converted, before = load_model(tmp_path / "out"), copy.deepcopy(model.state_dict())
    layers = mxfp4_layers(converted)
    operations = dict.fromkeys(layers, Operation(W4A4))
    codes, changed, _ = fit_model(model.train(), operations, ids_file, smooth=True)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert changed
    for name, value in changed.items():
        torch.testing.assert_close(value, converted.get_parameter(name))
    for name, layer in layers.items():
        assert (dequantize(*codes[name]) == layer.dequantize()).float().mean() > 0.99


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_quantize_model_and_the_config_calibrate(device, source_with_tokenizer):
    def load(**options):
        return AutoModelForCausalLM.from_pretrained(
            source_with_tokenizer, dtype=torch.float32, device_map=device, **options
        )

    options = {"calibrate": True, "calibration_tokens": 1024}
    original, plain, swapped = load(), load(), load()
    quantize_model(plain, "w4a8")
    quantize_model(swapped, "w4a8", **options)
    loaded = load(quantization_config=MXFP4Config("w4a8", **options))
    assert torch.equal(logits(swapped), logits(loaded))
    assert (logits(swapped) - logits(original)).norm() < (logits(plain) - logits(original)).norm()


def test_text_in_memory_and_what_it_lacks():
    model, ids = tiny_model("qwen2"), torch.randint(3, 100, (4, 100))
    with pytest.raises(MXFP4Error, match="pass tokenizer="):
        quantize_model(model, calibration=["some text"])
    with pytest.raises(MXFP4Error, match="not a model of Transformers"):
        quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 32)), calibration=ids)
    padded, mask = torch.cat((ids, ids), 1), torch.arange(200).expand(4, -1) < 100
    quantize_model(
        twin := copy.deepcopy(model), calibration={"input_ids": padded, "attention_mask": mask}
    )
    quantize_model(model, calibration=ids)
    assert torch.equal(logits(model), logits(twin))
