"""Train adapters here, and use them in PEFT on the original weights. The model is a small GPT-2."""

import copy
import tempfile

import torch
from peft import PeftModel
from transformers import GPT2Config, GPT2LMHeadModel

import ckpd_fast as ckpd

original = GPT2LMHeadModel(GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=2)).eval()
model, (old, new) = copy.deepcopy(original), torch.randint(100, (2, 8, 16))

ckpd.inject(model, ckpd.decompose(model, ckpd.calibrate(model, [old]), rank=8, top_k=4), freeze=True)
optimizer = torch.optim.Adam(ckpd.adapter_parameters(model), 1e-2)
for _ in range(10):
    optimizer.zero_grad()
    model(new, labels=new).loss.backward()
    optimizer.step()

learned = (model(new).logits - original(new).logits).abs().max().item()
with tempfile.TemporaryDirectory() as folder:
    ckpd.save_adapter(model, folder)
    # With is_trainable, PEFT can go on training it as any LoRA.
    lora = PeftModel.from_pretrained(original, folder, is_trainable=True).eval()

change = (lora(new).logits - model(new).logits).abs().max().item()
print(f"training moved the logits by {learned:.1e}; PEFT's differ from ours by {change:.1e}")
