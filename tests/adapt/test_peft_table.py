"""An adapter folder goes to PEFT and comes from PEFT with the same outputs, for each task type and ordinary option."""

import copy
import json
import os
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import ckpd_fast as ckpd
from tests.adapt.oracle import assert_unchanged, checkpoint, mlp, outputs, snapshot, train, trained

CLOSE = {"rtol": 0, "atol": 2e-4}
QV = ["q_proj", "v_proj"]
IDS = torch.arange(60).view(5, 12) * 7 % 29 + 1
TEXT = {"input_ids": IDS}
IMAGES = {"pixel_values": torch.arange(2 * 3 * 8 * 8.0).sin().view(2, 3, 8, 8)}
VIT = {"image_size": 8, "patch_size": 4}

# The kind of model, the class of its checkpoint, the class that it is loaded as, its settings, and an input.
MODELS = {
    "llama": ("llama", "ForCausalLM", "ForCausalLM", {"tie_word_embeddings": False}, TEXT),
    "tied": ("llama", "ForCausalLM", "ForCausalLM", {"tie_word_embeddings": True}, TEXT),
    "gpt2": ("gpt2", "ForCausalLM", "ForCausalLM", {}, TEXT),
    "gemma": ("gemma3_text", "ForCausalLM", "ForCausalLM", {"head_dim": 8, "num_key_value_heads": 2}, TEXT),
    "t5": ("t5", "ForSeq2SeqLM", "ForSeq2SeqLM", {}, TEXT | {"decoder_input_ids": IDS[:, :5]}),
    "llama classes": ("llama", "ForCausalLM", "ForSequenceClassification", {}, TEXT),
    "bert classes": ("bert", "ForMaskedLM", "ForSequenceClassification", {}, TEXT),
    "roberta classes": ("roberta", "ForMaskedLM", "ForSequenceClassification", {}, TEXT),
    "trained classes": ("bert", "ForSequenceClassification", "ForSequenceClassification", {}, TEXT),
    "bert tags": ("bert", "ForMaskedLM", "ForTokenClassification", {}, TEXT),
    "bert answers": ("bert", "ForMaskedLM", "ForQuestionAnswering", {}, TEXT),
    "bert features": ("bert", "", "", {}, TEXT),
    "bert masked": ("bert", "ForMaskedLM", "ForMaskedLM", {}, TEXT),
    "vit": ("vit", "", "ForImageClassification", VIT, IMAGES),
}
TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "ForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "": "FEATURE_EXTRACTION",
}


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """Loads a model from its checkpoint. What that lacks is drawn anew each time."""
    folders = {}

    def load(name, tokens=None):
        kind, saved_as, loaded_as, options, _ = MODELS[name]
        if name not in folders:
            folders[name] = checkpoint(tmp_path_factory.mktemp("base"), kind, f"AutoModel{saved_as}", **options)
        model = getattr(transformers, f"AutoModel{loaded_as}").from_pretrained(folders[name])
        if tokens:
            model.resize_token_embeddings(tokens, mean_resizing=False)
            if (head := model.get_output_embeddings()) is not None:
                head.out_features = tokens  # PEFT reads it, and transformers 5.0 leaves a tied head's at the old size
        return model

    return load


def inputs(name, tokens=None):
    x = MODELS[name][4]
    return x | {"input_ids": torch.cat([IDS, torch.full((5, 1), tokens - 1)], 1)} if tokens else x


def peft_trained(model, **options):
    theirs = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options)).eval()
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return theirs


def load_quietly(model, folder, **options):
    with warnings.catch_warnings(action="error", category=UserWarning):
        ckpd.load_adapter(model, folder, **options)
    return model


TO_PEFT = [
    *((name, None, {}) for name in MODELS),
    *((name, 34, {}) for name in ("llama", "tied", "gpt2", "gemma", "t5", "bert masked", "llama classes")),
    ("llama", 29, {}),
    ("llama", None, {"tokens": [3, 8]}),
    ("tied", None, {"tokens": [3, 8]}),
    ("llama", None, {"train": ["lm_head", "*norm"]}),
    ("tied", 34, {"train": ["lm_head"]}),
    ("gpt2", None, {"train": ["*.bias"]}),
    ("llama", 34, {"layers": ["*_proj", "lm_head"]}),
    ("roberta classes", None, {"layers": ["*.query", "classifier.dense"]}),
    ("roberta classes", None, {"layers": ["classifier.dense"]}),
    ("bert classes", None, {"train": []}),
]


@pytest.mark.filterwarnings("ignore:train. found no new head")
@pytest.mark.parametrize(("name", "tokens", "options"), TO_PEFT, ids=str)
def test_to_peft(tmp_path, fresh, name, tokens, options):
    model, x, options = fresh(name, tokens), inputs(name, tokens), dict(options)
    if tokens and tokens < 30:
        x = {"input_ids": IDS % tokens}
    before = outputs(model, x)
    stats = ckpd.calibrate(model, [x], options.pop("layers", None))
    ckpd.inject(model, ckpd.decompose(model, stats, 4, None), freeze=True, **{"train": "new"} | options)
    train(model, x)
    expected = outputs(model, x)
    assert (expected - before).abs().max() > 1e-2
    with warnings.catch_warnings(action="error", category=UserWarning):
        ckpd.save_adapter(model, tmp_path)

    torch.testing.assert_close(
        outputs(peft.PeftModel.from_pretrained(fresh(name, tokens), tmp_path), x), expected, **CLOSE
    )
    if not tokens:
        task = MODELS[name][2] or "ForFeatureExtraction"
        auto = getattr(peft, f"AutoPeftModel{task}", peft.AutoPeftModel)
        torch.testing.assert_close(outputs(auto.from_pretrained(tmp_path), x), expected, **CLOSE)
    for ours in (fresh(name), fresh(name, tokens)):
        torch.testing.assert_close(outputs(load_quietly(ours, tmp_path, freeze=True), x), expected, **CLOSE)
        ckpd.merge(ours)
        torch.testing.assert_close(outputs(ours, x), expected, **CLOSE)


# PEFT cannot take "all-linear" with these heads.
TAGGING = "bert tags", "bert answers"
FROM_PEFT = [
    *(
        (name, None, {"target_modules": "all-linear"})
        for name in MODELS
        if name not in ("vit", "bert classes", *TAGGING)
    ),
    *((name, None, {}) for name in TAGGING),
    ("vit", None, {"target_modules": "all-linear", "modules_to_save": ["classifier"]}),
    ("vit", None, {"target_modules": ["projection"], "modules_to_save": ["classifier"], "use_dora": True}),
    # PEFT saves the new pooler only if it is told to.
    ("bert classes", None, {"modules_to_save": ["pooler"], "bias": "all"}),
    ("llama", None, {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 9}}),
    ("llama", None, {"target_modules": r".*\.(up|down)_proj", "lora_dropout": 0.3}),
    ("llama", None, {"target_modules": "all-linear", "exclude_modules": ["o_proj"]}),
    ("llama", None, {"target_modules": QV, "layers_to_transform": [0], "layers_pattern": "layers"}),
    *(("llama", None, {"init_lora_weights": start}) for start in (False, "gaussian", "orthogonal", "mica", "nora")),
    *((name, None, {"bias": bias}) for name in ("gpt2", "bert features") for bias in ("lora_only", "all")),
    *((name, None, {"lora_bias": True}) for name in ("llama", "bert features")),
    *((name, None, {"use_dora": True}) for name in ("llama", "gpt2")),
    *(
        (name, tokens, options)
        for name in ("llama", "tied")
        for tokens, options in [
            (None, {"target_modules": [*QV, "lm_head"]}),
            (None, {"target_modules": [*QV, "embed_tokens"]}),
            (None, {"target_modules": ["embed_tokens", "lm_head"]}),
            (34, {"target_modules": ["embed_tokens", "lm_head"]}),
            (34, {"target_modules": [*QV, "lm_head"], "modules_to_save": ["embed_tokens"]}),
            (34, {}),
            (34, {"modules_to_save": ["embed_tokens", "lm_head"]}),
            (None, {"modules_to_save": ["lm_head", "norm"]}),
            (None, {"modules_to_save": ["embed_tokens"]}),
            (None, {"trainable_token_indices": [8, 3]}),
            (34, {"trainable_token_indices": [33, 30]}),
            (None, {"trainable_token_indices": {"embed_tokens": [8], "lm_head": [3, 4]}}),
        ]
    ),
    ("tied", None, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ("tied", None, {"target_modules": [*QV, "embed_tokens"], "ensure_weight_tying": True}),
    ("gemma", None, {"target_modules": [*QV, "embed_tokens"]}),
    ("gpt2", None, {"target_modules": ["wte", "wpe", "c_attn"]}),
]


@pytest.mark.parametrize(("name", "tokens", "options"), FROM_PEFT, ids=str)
def test_from_peft_and_back(tmp_path, fresh, name, tokens, options):
    x = inputs(name, tokens)
    theirs = peft_trained(fresh(name, tokens), task_type=TASKS.get(MODELS[name][2]), **options)
    theirs.save_pretrained(tmp_path / "theirs")
    expected = outputs(theirs, x)

    ours = fresh(name)
    before, ties, plain = snapshot(ours), len(list(ours.parameters())), outputs(ours, inputs(name))
    torch.testing.assert_close(outputs(load_quietly(ours, tmp_path / "theirs", freeze=True), x), expected, **CLOSE)
    merged = copy.deepcopy(ours)
    ckpd.merge(merged)
    torch.testing.assert_close(outputs(merged, x), expected, **CLOSE)

    train(ours, x, steps=1)
    ckpd.save_adapter(ours, tmp_path / "ours")
    again = (
        peft.PeftModel.from_pretrained(fresh(name, tokens), tmp_path / "ours"),
        load_quietly(fresh(name), tmp_path / "ours"),
    )
    for other in again:
        torch.testing.assert_close(outputs(other, x), outputs(ours, x), **CLOSE)
    if not tokens:
        with ckpd.disabled(ours):
            assert outputs(ours, x).equal(plain)
        ckpd.eject(ours)
        assert_unchanged(ours, before)
        assert len(list(ours.parameters())) == ties and all(p.requires_grad for p in ours.parameters())


def test_a_lora_on_embeddings_can_be_offloaded(tmp_path, fresh):
    from accelerate import cpu_offload

    (theirs := peft_trained(fresh("llama"), target_modules=["embed_tokens"])).save_pretrained(tmp_path)
    ours = cpu_offload(load_quietly(fresh("llama"), tmp_path), torch.device("cpu"))
    torch.testing.assert_close(outputs(ours, TEXT), outputs(theirs, TEXT), **CLOSE)


def edit(folder, **settings):
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text()) | settings
    path.write_text(json.dumps({key: value for key, value in config.items() if value != "absent"}))


@pytest.mark.parametrize(
    "version",
    ["absent", "0.19.1", "0.21.0.dev0", "0.21.1", "0.21.1.dev0", "0.21.2.dev0@ab12", "0.22.0rc1", "0.22", "1.0.0"],
)
def test_attention_follows_pefts_rule_for_versions(tmp_path, version):
    model, x = nn.TransformerEncoderLayer(12, 2, 16, 0.0), torch.randn(5, 7, 12)
    peft_trained(copy.deepcopy(model), target_modules=["self_attn"], bias="all").save_pretrained(tmp_path)
    edit(tmp_path, peft_version=version)
    expected = outputs(peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path), x)
    torch.testing.assert_close(outputs(load_quietly(model, tmp_path), x), expected, **CLOSE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"init_lora_weights": s}, f"starts from {s}") for s in ("astra", "OLoRA", "pissa_niter_4", "loftq", "new")),
        *(({key: {"on": 1}}, key) for key in ("kasa_config", "arrow_config", "use_bdlora", "not_yet_invented")),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 5}, "parts of two adapters"),
        ({"lora_alpha": "absent"}, "damaged"),
    ],
    ids=str,
)
def test_what_is_not_known_to_be_safe_is_refused(tmp_path, settings, message):
    model = mlp()
    peft_trained(copy.deepcopy(model), target_modules=["0"]).save_pretrained(tmp_path)
    edit(tmp_path, **settings)
    with pytest.raises(ValueError, match=message):
        ckpd.load_adapter(model, tmp_path)


def test_a_refusal_late_in_loading_changes_nothing(tmp_path, fresh):
    model, x = fresh("tied", 34), inputs("tied", 34)
    trained(model, x, freeze=True, train=["*norm"])
    ckpd.save_adapter(model, tmp_path)
    other = fresh("llama")
    other.model.layers[0].mlp.down_proj.weight.data.normal_()
    before, kinds = snapshot(other), list(map(type, other.modules()))
    with pytest.raises(ValueError, match="trained on another weight"):
        ckpd.load_adapter(other, tmp_path)
    assert_unchanged(other, before)
    assert (other.config.vocab_size, list(map(type, other.modules()))) == (30, kinds)


def test_a_pickled_folder_with_the_names_of_an_earlier_transformers_loads(tmp_path, fresh):
    theirs = peft_trained(fresh("vit"), target_modules=r".*\.(q_proj|query)", modules_to_save=["classifier"])
    theirs.save_pretrained(tmp_path)
    tensors = load_file(weights := tmp_path / "adapter_model.safetensors")
    renamed = {
        k.replace("layers.0.attention.q_proj", "encoder.layer.0.attention.attention.query"): v
        for k, v in tensors.items()
    }
    assert any("attention.attention.query" in key for key in renamed)
    torch.save(renamed, tmp_path / "adapter_model.bin")
    weights.unlink()
    torch.testing.assert_close(outputs(load_quietly(fresh("vit"), tmp_path), IMAGES), outputs(theirs, IMAGES), **CLOSE)


@pytest.mark.parametrize("survived", [0, 1])
@pytest.mark.parametrize("rank", [2, 4])
def test_a_killed_save_leaves_one_adapter_or_a_refusal(tmp_path, monkeypatch, rank, survived):
    original, x = mlp(), torch.randn(20, 12)
    old, new = copy.deepcopy(original), copy.deepcopy(original)
    trained(old, x, freeze=True)
    ckpd.save_adapter(old, tmp_path)
    ckpd.inject(new, ckpd.decompose(new, ckpd.calibrate(new, [x]), rank, None), freeze=True)
    train(new, x)
    replace, steps = os.replace, iter(range(9))

    def dying(*paths):
        if next(steps) >= survived:
            raise KeyboardInterrupt
        replace(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", dying)
        ckpd.save_adapter(new, tmp_path)
    if rank == 4:
        torch.testing.assert_close(load_quietly(original, tmp_path)(x), (new if survived else old)(x))
    else:
        with pytest.raises(FileNotFoundError, match="interrupted"):
            ckpd.load_adapter(original, tmp_path)
