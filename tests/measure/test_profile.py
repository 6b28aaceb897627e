import copy
import json
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import ckpd_fast
from ckpd_fast.measure import advice, ceiling, profiling, stopwatch
from ckpd_fast.measure.counting import Work
from ckpd_fast.measure.profiling import profile
from ckpd_fast.ops import spans
from tests.cli.conftest import ckpd  # noqa: F401

CPU = torch.device("cpu")
OWN = """
import torch
def build():
    layers = {"<b>$a$": torch.nn.Linear(8, 24), "out": torch.nn.Linear(24, 8)}
    return torch.nn.Sequential(__import__("collections").OrderedDict(layers)), [torch.randn(4, 5, 8)]
def wrong(): return 3
"""


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(profiling, "_MOST_RUNS", 1)
    monkeypatch.setattr(ceiling, "flops_per_second", lambda *_: 1e11)
    monkeypatch.setattr(ceiling, "bytes_per_second", lambda *_, **__: 1e10)


@pytest.fixture
def clock(monkeypatch):
    """Moves only when a test says so, apart from a nanosecond at each reading."""

    class Clock:
        now = 0.0

        def perf_counter(self):
            self.now += 1e-9
            return self.now

    monkeypatch.setattr(stopwatch, "time", found := Clock())
    return found


def mlp():
    return nn.Sequential(nn.Linear(16, 48), nn.BatchNorm1d(48), nn.GELU(), nn.Dropout(), nn.Linear(48, 16))


def by_name(report):
    return {layer["name"]: layer for layer in report.layers}


def test_time_goes_to_the_module_that_spends_it_in_both_passes(clock):
    class Slow(nn.Module):
        def forward(self, x):
            clock.now += 2
            y = x * 2
            if y.requires_grad:
                y.grad_fn.register_hook(lambda *_: setattr(clock, "now", clock.now + 5))
            return y

    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(Slow(), nn.Linear(8, 8)))
    report = profile(model, [torch.randn(30, 8)] * 3, rank=2, top_k=None)
    slow = {stage: round(part["seconds"], 3) for stage, part in by_name(report)["1.0"]["stages"].items()}
    assert slow == {"forward": 6, "calibrate": 6, "train step": 7}
    assert sum(layer["seconds"] for layer in report.layers) == pytest.approx(19, abs=1e-3)
    assert (report.record["bottleneck"]["layers"], report.record["bottleneck"]["stage"]) == ("1.0", "train step")
    assert "The bottleneck is 1.0 in train step" in repr(report)


def test_layers_that_run_side_by_side_share_the_time(clock):
    def beside():
        with spans.working_on(["b", "c"]):
            clock.now += 4

    with (watch := stopwatch.Stopwatch(CPU)).running():
        with spans.working_on(["a"]):
            clock.now += 1
            (thread := threading.Thread(target=beside)).start()
            thread.join()
        clock.now += 0.5
    assert watch.seconds() == pytest.approx({"a": 3, "b": 1, "c": 1, "(model)": 0.5}, abs=1e-6)


def test_work_routes_and_shares(device):
    report = profile(mlp().to(device), [(torch.randn(40, 16), None)] * 2, rank=4, top_k=None)
    first = by_name(report)["0"]["stages"]
    assert first["forward"]["flops"] == 2 * 2 * 40 * 16 * 48 and first["forward"]["memory_bytes"] == 2 * 40 * 48 * 4
    assert first["forward"]["route"] == "PyTorch" and "accumulate_covariance" in first["calibrate"]["route"]
    assert "adapter_linear" in first["train step"]["route"] and first["decompose"]["flops"]
    least = first["forward"]["share_of_limit"] * first["forward"]["seconds"]
    assert least == pytest.approx(first["forward"]["bytes_moved"] / 1e10)
    assert all(0 <= layer["share_of_limit"] <= 1 and layer["seconds"] >= 0 for layer in report.layers)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails):
    model, batches = mlp(), [torch.randn(40, 16)]
    model[0].weight.grad = grad = torch.ones(48, 16)
    model[4].bias.requires_grad_(False)
    before, state = copy.deepcopy(model), torch.get_rng_state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            profile(model, batches, loss=lambda _: 1 / 0)
    else:
        with torch.no_grad():
            assert profile(model, iter(batches)).record["rank"] == 16
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [(type(m), m.training) for m in model.modules()] == [(type(m), m.training) for m in before.modules()]
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in before.parameters()]
    assert model[0].weight.grad is grad and model[0].bias.grad is None and torch.equal(state, torch.get_rng_state())
    assert not (nn.modules.module._global_forward_hooks or spans.LISTENERS)


@pytest.mark.parametrize("library", ["ours", "peft"])
def test_a_model_with_adapters_is_timed_with_them(library):
    model, batches = mlp(), [torch.randn(40, 16)]
    if library == "peft":
        peft = pytest.importorskip("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["4"]), model)
    else:
        ckpd_fast.inject(model, ckpd_fast.decompose(model, ckpd_fast.calibrate(model, batches), 2, select=["4"]))
    report = profile(model, batches)
    assert [stage["name"] for stage in report.stages] == ["forward", "train step"]
    assert set(by_name(report)) == {"(model)", "0", "1", "2", "3", "4"}


def test_a_fused_projection_and_a_forward_of_ones_own():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    report = profile(model, [{"x": torch.randn(3, 9, 16)}], 4, forward=lambda net, batch: net(batch["x"]))
    assert set(report.plan.scores) <= set(by_name(report)) and len(report.record["chosen"]) == 4


def test_a_gain_is_predicted_from_the_layers_own_time(monkeypatch):
    monkeypatch.setattr(advice, "_precisions", lambda _: [(torch.int8, "quantize", "")])
    monkeypatch.setattr(advice, "linear_rate", lambda *_: 2000)
    work = {"linear": Work([(2000, torch.float32, 0)], linears=[(10, 10, 10)])}
    stages = {"forward": advice.Measured({"linear": 3, "norm": 1}, work)}
    found = [(each["setting"], each["gain"], each["bound"]) for each in advice.advise(stages, [], CPU)]
    assert found == [("quantize", 2, False), ("torch.compile(model)", 4 / 3, True)]


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        (torch.ones(4, 16), TypeError, "put it in a list"),
        ([], ValueError, "expected 1 to"),
        (iter(lambda: torch.ones(4, 16), None), ValueError, "islice"),
        (["text"], TypeError, "batches: expected tensors"),
    ],
)
def test_bad_batches_are_named(batches, error, message):
    with pytest.raises(error, match=message):
        profile(mlp(), batches)


def test_the_command_takes_ones_own_model_and_its_names_stay_text(ckpd):  # noqa: F811
    Path("own.py").write_text(OWN)
    assert "<b>$a$" in ckpd("profile", "own.py:build", "--rank=2", "--out=p", "--device=cpu").out
    assert "<b>$a$" in {event["name"] for event in json.loads(Path("p/trace.json").read_bytes())["traceEvents"]}
    assert "Sequential" in ckpd("report", "p", "p/profile.json").out
    for page in (Path("p/profile.html").read_text(), Path("report/report.html").read_text()):
        assert "&lt;b&gt;$a$" in page and "<b>" not in page and "Roofline" in page and "Timeline" in page
    ckpd("profile", "own.py:build", "--rank=2", "--out=p", "--device=cpu")
    assert "--overwrite" in ckpd("profile", "own.py:build", "--trace=own.py", fails=True).message
    for name, message in [("own.py", "own.py:build"), ("own.py:wrong", "must return"), ("own.py:x", "no function")]:
        assert message in ckpd("profile", name, fails=True).message


def test_the_command_takes_a_language_model_and_text_in_any_usual_encoding(ckpd):  # noqa: F811
    import tokenizers
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes)).save_pretrained("lm")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate("?abcdéfgh")}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("lm")
    arguments, chosen = ("profile", "hf:lm", "--rank=2", "--data=text.txt", "--device=cpu"), set()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path("text.txt").write_text("a b c é f g h d b a\r\n" * 4, encoding=encoding)
        printed = ckpd(*arguments, "--tokens=10").out
        assert "7 layers, 4 images or sequences" in printed and "model.layers.0." in printed
        chosen.add(printed.partition("Chosen:")[2])
    assert len(chosen) == 1 and "has 40 tokens" in ckpd(*arguments, "--tokens=50", fails=True).message
