import pytest
import torch

_LANGUAGE = {"vocab_size": 2300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_LANGUAGE |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = _LANGUAGE | {"num_key_value_heads": 2, "head_dim": 16}
_IMAGES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
FAMILIES = {
    "llama": ("CausalLM", _GROUPED | {"tie_word_embeddings": True}),
    "gemma3_text": ("CausalLM", _GROUPED | {"sliding_window": 8}),
    "qwen3": ("CausalLM", _GROUPED),
    "gpt2": ("CausalLM", {key: value for key, value in _LANGUAGE.items() if key != "intermediate_size"}),
    "gpt_neox": ("CausalLM", _LANGUAGE),
    "bert": ("MaskedLM", _LANGUAGE),
    "t5": (
        "Seq2SeqLM",
        {
            "vocab_size": 2300,
            "d_model": 32,
            "d_kv": 16,
            "d_ff": 64,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
    ),
    "vit": ("ImageClassification", _IMAGES | {"intermediate_size": 64}),
    "dinov2": ("ImageClassification", _IMAGES | {"use_swiglu_ffn": True}),
}


@pytest.fixture
def build():
    """`build(family, **lora_options)` gives a tiny PEFT model in eval mode whose adapters have trained, and a batch."""
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))

    def make(family, **options):
        task, sizes = FAMILIES[family]
        model = getattr(transformers, f"AutoModelFor{task}").from_config(
            transformers.AutoConfig.for_model(family, **sizes)
        )
        options = {
            "r": 4,
            "lora_alpha": 8,
            "target_modules": "all-linear",
            "fan_in_fan_out": family == "gpt2",
        } | options
        model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.02)
        if task == "ImageClassification":
            return model, {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.tensor([0, 1, 1, 0])}
        ids, mask = torch.randint(3, 2300, (3, 20)), torch.arange(20) < torch.tensor([[20], [13], [20]])
        return model, {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}

    return make


def error(found, exact):
    return float(((found.double() - exact.double()).norm() / exact.double().norm()).detach())


def step(model, batch):
    """The loss, and all gradients as one vector."""
    model.zero_grad()
    (loss := model(**batch).loss).backward()
    return loss.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
