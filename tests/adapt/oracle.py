"""The paper's equations as written, in float64, and small models to try them on."""

import copy

import torch
from torch import nn

import ckpd_fast as ckpd


def inputs_of(model, names, batch):
    """Each named `nn.Linear`'s input."""
    seen = {}
    hooks = [
        model.get_submodule(name).register_forward_pre_hook(lambda _, x, name=name: seen.update({name: x[0]}))
        for name in names
    ]
    with torch.no_grad():
        model(batch)
    for hook in hooks:
        hook.remove()
    return seen


def covariance(x, images):
    rows = x.detach().double().flatten(0, -2)
    return rows.T @ rows / images


def paper(weight, cov, rank, damping=0.01):
    """B, A and ASR, through the inverse."""
    damped = cov + damping * cov.diagonal().mean() * torch.eye(len(cov)).to(cov)
    u, s, vh = torch.linalg.svd(weight.detach().double() @ damped, full_matrices=False)
    root = s[-rank:].sqrt()
    return u[:, -rank:] * root, root[:, None] * torch.linalg.solve(damped, vh[-rank:].T).T, float(s[-rank] / s[-1])


def distance(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


def mlp():
    """A tall, a wide and a square layer."""
    return nn.Sequential(nn.Linear(12, 40), nn.GELU(), nn.Linear(40, 10), nn.GELU(), nn.Linear(10, 10, bias=False))


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_unchanged(model, before):
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


def language_model(kind):
    """A tiny one with random weights and an output layer of its own, and a batch for it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    tokens = {"vocab_size": 30, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(kind, **sizes, **tokens, tie_word_embeddings=False, initializer_range=0.2)
    return AutoModelForCausalLM.from_config(config).eval(), torch.randint(30, (6, 9))


def trained(model, x, scale=0.1, method="ckpd", **options):
    """Inject, and move every factor as training would."""
    plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), 4, None, method=method)
    ckpd.inject(model, plan, **options)
    for parameter in ckpd.adapter_parameters(model):
        parameter.data += scale * torch.randn_like(parameter)
    return plan


@torch.no_grad()
def outputs(model, x):
    """Without gradients, as one tensor, for any of the tests' models."""
    y = model(**x) if isinstance(x, dict) else model(x)
    if hasattr(y, "start_logits"):
        y = torch.stack([y.start_logits, y.end_logits])
    return y if isinstance(y, torch.Tensor) else y[0]


def train(model, x, steps=3, lr=0.02):
    """A few steps of AdamW, whose weight decay moves even what has no gradient."""
    optimizer = torch.optim.AdamW(ckpd.adapter_parameters(model), lr, weight_decay=0.5)
    for _ in range(steps):
        y = model(**x) if isinstance(x, dict) else model(x)
        (y if isinstance(y, torch.Tensor) else y[0]).float().sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def checkpoint(folder, kind, auto="AutoModelForCausalLM", **options):
    """Save a tiny random model of transformers, whose biases are not zero, and return its folder."""
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    tokens = {"vocab_size": 30, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "max_position_embeddings": 16}
    config = transformers.AutoConfig.for_model(kind, **sizes | tokens | {"initializer_range": 0.2} | options)
    model = getattr(transformers, auto).from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return folder
