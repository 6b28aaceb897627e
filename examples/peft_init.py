"""A plan as the starting point of PEFT's LoRA layers."""

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import ckpd_fast as ckpd

model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.GELU(), nn.Linear(64, 64))
x = torch.randn(100, 64)
before = model(x).detach()

rank = 8
plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=rank, top_k=2)

# With lora_alpha equal to the rank, PEFT adds BA unscaled.
lora = get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules=plan.selected))
with torch.no_grad():
    for name, (b, a) in plan.factors.items():
        layer = model.get_submodule(name)
        layer.lora_B["default"].weight.copy_(b)
        layer.lora_A["default"].weight.copy_(a)
        # The base weight becomes W', so save the merged model in the end: the adapter alone does not fit W.
        layer.base_layer.weight -= b @ a

change = (lora(x) - before).abs().max().item()
print(f"LoRA in layers {plan.selected}; the outputs moved by {change:.1e}")
