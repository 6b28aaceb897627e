"""A patched model under what users do with PEFT, `Trainer`, checkpointing, `torch.compile`, DDP and `generate`."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers

import ckpd_fast as ckpd
from ckpd_fast.ops.backends import recording
from ckpd_fast.patching import lora
from tests.patching.conftest import error, step

peft = pytest.importorskip("peft")


def two_adapters(model):
    model.add_adapter("other", peft.LoraConfig(r=3, lora_alpha=9, target_modules=["v_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])


CHANGES = {
    "two adapters": two_adapters,
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "unloaded": lambda model: model.merge_and_unload(),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_pefts_own_calls_take_effect(build, change):
    model, batch = build("llama", lora_alpha=40)
    twin = copy.deepcopy(model)
    ckpd.patch(model, [batch])
    model(**batch)
    for each in (model, twin):
        torch.manual_seed(0)
        CHANGES[change](each)
    assert 1e-4 < error(model.eval()(**batch).logits, twin.eval()(**batch).logits) < 5e-2


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"use_rslora": True}, {"target_modules": ["lm_head", "q_proj"]}]
)
@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word)")
def test_other_kinds_of_lora(build, options):
    model, batch = build("qwen3", **options)
    exact = step(model, batch)
    report = ckpd.patch(model, [batch])
    assert any("DoRA" in why for why in report.left.values()) == ("use_dora" in options)
    assert 1e-4 < error(step(model, batch)[1], exact[1]) < 0.08


def test_lora_dropout_is_fused(build, monkeypatch):
    model, batch = build("llama", lora_dropout=0.5, lora_alpha=40)

    def every_other(like, shape, p):
        return (torch.arange(shape[-1]) % 2 == 0).expand(shape)

    monkeypatch.setattr(lora, "dropout_mask", every_other)
    with monkeypatch.context() as stock:
        stock.setattr(torch.nn.Dropout, "forward", lambda _, x: 2 * x * every_other(x, x.shape, 0.5))
        exact = step(model.train(), batch)
    ckpd.patch(model, [batch])
    assert error(step(model, batch)[1], exact[1]) < 0.08


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_repeats_the_dropout(build, reentrant):
    model, batch = build("gpt2", lora_dropout=0.1)
    ckpd.patch(model.train(), [batch])
    model.enable_input_require_grads()
    torch.manual_seed(0)
    expected = step(model, batch | {"use_cache": False})
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(0)
    torch.testing.assert_close(step(model, batch | {"use_cache": False}), expected)


@pytest.mark.parametrize("family", ["llama", "vit"])
def test_torch_compile_takes_the_whole_model_with_our_kernels(build, family):
    model, batch = build(family)
    ckpd.patch(model, [batch])
    model.train()
    torch.compiler.reset()
    with recording() as choices:
        found = step(torch.compile(model, fullgraph=True, backend="aot_eager"), batch)
    assert choices["int8_linear"].backend == "native" and error(found[1], step(model, batch)[1]) < 0.05


def test_an_export_is_the_stock_model_at_any_batch_size(build):
    model, batch = build("vit")
    images = batch["pixel_values"]
    exact = model(pixel_values=images).logits
    ckpd.patch(model, [batch])
    sizes = {"pixel_values": {0: torch.export.Dim("batch")}}
    program = torch.export.export(model.get_base_model(), (), {"pixel_values": images}, dynamic_shapes=sizes)
    assert "ckpd_fast" not in program.graph_module.code
    torch.testing.assert_close(program.module()(pixel_values=images[:3]).logits, exact[:3])


def test_generate(build):
    model, batch = build("llama")
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    exact = model.generate(batch["input_ids"][:1], **options)
    ckpd.patch(model, [batch])
    found = model.generate(batch["input_ids"][:1], **options)
    assert torch.equal(found.sequences, exact.sequences) and 1e-4 < error(found.logits[-1], exact.logits[-1]) < 3e-2


def test_trainer_gives_the_same_curve_and_saves_a_stock_adapter(build, tmp_path):
    model, batch = build("llama")
    base, rows = copy.deepcopy(model).unload(), [{key: value[i] for key, value in batch.items()} for i in range(3)]
    options = {"max_steps": 8, "learning_rate": 1e-2, "logging_steps": 1, "gradient_accumulation_steps": 2}
    options |= {"per_device_train_batch_size": 2, "use_cpu": True, "report_to": "none", "disable_tqdm": True}

    def curve(model):
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows)
        trainer.train()
        return torch.tensor(
            [*(log["loss"] for log in trainer.state.log_history[:-1]), trainer.evaluate(rows)["eval_loss"]]
        )

    exact = curve(copy.deepcopy(model))
    ckpd.patch(model, [batch])
    torch.testing.assert_close(curve(model), exact, rtol=3e-3, atol=0)
    assert exact[-1] < exact[0] - 0.1
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-8")
    ckpd.unpatch(model)
    assert torch.equal(loaded(**batch).logits, model.eval()(**batch).logits)


def test_a_model_whose_mode_resets_its_forwards_stays_patched(build):
    model, batch = build("llama")
    norm = model.base_model.model.model.norm
    norm.kernel_layer_name = "RMSNorm"
    ckpd.patch(model, [batch])
    del norm.forward  # as transformers does in `train()` if the `kernels` package is installed
    with recording() as choices:
        norm(torch.randn(3, 64))
    assert choices["rms_norm"].backend == "native"


def _rank(rank, model, batch, store, expected):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    # Each rank may leave other layers exact.
    ckpd.patch(model, [batch], tolerance=0.1 * rank)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        found = step(wrapped, {key: value[2 * rank : 2 * rank + 1] for key, value in batch.items()})
    assert 1e-4 < error(found[1], expected) < 0.08
    dist.destroy_process_group()


def test_ddp(build, tmp_path):
    model, batch = build("llama")
    expected = step(model, {key: value[::2] for key, value in batch.items()})[1]
    model.zero_grad()
    torch.multiprocessing.spawn(_rank, (model, batch, tmp_path / "store", expected), 2)


@pytest.mark.weights
def test_the_loss_curve_on_real_weights():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", fan_in_fan_out=True)).eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)(copy.__doc__, return_tensors="pt").input_ids
    batches = [dict.fromkeys(["input_ids", "labels"], part) for part in ids[0, : 8 * 48].view(8, 1, 48)]

    def curve(model):
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
        return torch.stack([(step(model, batch)[0], optimizer.step())[0] for batch in batches + batches[:2]])

    exact = curve(copy.deepcopy(model))
    assert not ckpd.patch(model, batches[:2]).left
    gaps = (curve(model) / exact - 1).abs()
    assert gaps.mean() < 5e-3 and gaps.max() < 2e-2
    assert exact[-2] < exact[0] - 0.2
