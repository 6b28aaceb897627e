"""`patch` on a CPU: a PEFT model's training step beside the same model unpatched, and attention beside PyTorch's."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F

import ckpd_fast as ckpd
from bench import workloads
from bench.harness import Peer
from ckpd_fast.runtime import autocast, has_fast_bf16

peft, transformers = map(pytest.importorskip, ("peft", "transformers"))

# The model, its comparison, LoRA's dropout, and the size of the batch.
CASES = {
    "dinov2": ("facebook/dinov2-small", "patch vit", 0.0, 8),
    "vit": ("google/vit-base-patch16-224", "patch vit", 0.0, 4),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", "patch language", 0.0, 2),
    "gpt2": ("distilbert/distilgpt2", "patch dropout", 0.05, 2),
}


@pytest.fixture(autouse=True)
def _on_a_cpu(device):
    if device.type != "cpu":
        pytest.skip("on a GPU, the adapter and scan suites time what patch installs")


def with_lora(name, dropout, count):
    """The model in train mode, a batch for `patch`, and another one to time."""
    if "vit" in name or "dino" in name:
        options = {"num_labels": 10, "ignore_mismatched_sizes": True}
        model = transformers.AutoModelForImageClassification.from_pretrained(name, **options)
        batches = [
            {"pixel_values": x, "labels": torch.arange(count)} for x in workloads.photographs(2 * count).chunk(2)
        ]
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(name)(
            " ".join(topics["types"].split())[: 4000 * count]
        ).input_ids
        parts = torch.tensor(ids[: 512 * count]).view(2, count, 256)
        batches = [{"input_ids": x, "labels": x, "use_cache": False} for x in parts]
    options = {"target_modules": "all-linear", "lora_dropout": dropout, "fan_in_fan_out": "gpt2" in name}
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, **options)).train(), *batches


def compiled(model):
    """Each block, and the loss. The blocks share one compilation, where a whole model takes many minutes."""
    model = copy.deepcopy(model)
    for block in max((m for m in model.modules() if isinstance(m, torch.nn.ModuleList)), key=len):
        block.compile()
    if model.can_generate():
        model.get_base_model().loss_function = torch.compile(model.loss_function)
    return model


def stepper(model, batch, precision="fp32"):
    trained = [p for p in model.parameters() if p.requires_grad]
    # At a rate of 0 every call does the same work from the same weights.
    optimizer = torch.optim.AdamW(trained, lr=0, fused=True)

    def step():
        optimizer.zero_grad()
        with autocast(precision, torch.device("cpu")):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return trained

    return step


def gradient(model, batch):
    """Without dropout, since each side draws its own masks."""
    found = torch.cat([p.grad.flatten() for p in stepper(model.eval(), batch)()]).double()
    model.train()
    return found


@pytest.mark.parametrize("case", CASES)
def test_step(compare, device, quick, case):
    if quick:
        pytest.skip("it needs real weights; the int8 suite has a quick form")
    name, key, dropout, count = CASES[case]
    stock, seen, batch = with_lora(name, dropout, count)
    ckpd.patch(ours := copy.deepcopy(stock), [seen])
    distance = 1 - F.cosine_similarity(gradient(ours, batch), gradient(stock, batch), 0)
    precisions = ["fp32", "bf16"] if has_fast_bf16(device) else ["fp32"]
    peers = {f"unpatched, in {precision}": Peer(stepper(stock, batch, precision), key) for precision in precisions}
    peers[f"unpatched, in {precisions[-1]}, compiled"] = Peer(stepper(compiled(stock), batch, precisions[-1]), key)
    size = f"{count} images at 224 px" if "pixel_values" in batch else f"{count} × 256 tokens"
    compare(
        f"Training step of {name}, {size}, rank 16 in every layer, dropout {dropout}",
        ours=stepper(ours, batch),
        error=lambda _: distance,
        tolerance=5e-2,
        peers=peers,
    )


@pytest.mark.parametrize(
    ("batch", "heads", "shared", "tokens", "causal"), [(8, 6, 6, 257, False), (2, 9, 3, 256, True)]
)
def test_attention(compare, batch, heads, shared, tokens, causal):
    inputs = [torch.randn(batch, tokens, count, 64).transpose(1, 2) for count in (heads, shared, shared, heads)]

    def both_passes(attend, dtype=torch.float32):
        *leaves, dout = (x.to(dtype).detach().requires_grad_() for x in inputs)
        return lambda: torch.autograd.grad(attend(*leaves, is_causal=causal, enable_gqa=True), leaves, dout.detach())

    exact = both_passes(F.scaled_dot_product_attention, torch.float64)()
    compare(
        f"Attention: {batch} × {tokens} tokens, {heads} heads of 64 on {shared}{', causal' * causal}",
        ours=both_passes(ckpd.ops.attention),
        error=lambda found: max((x - y).norm() / y.norm() for x, y in zip(found, exact, strict=True)),
        tolerance=1e-5,
        peers={"PyTorch in fp32": Peer(both_passes(F.scaled_dot_product_attention), "attention")},
    )
