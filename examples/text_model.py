"""The four calls on a Hugging Face text model: distilgpt2 learns one sentence, in the directions that others spare."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckpd_fast as ckpd

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False).eval()

keep = ["The river runs through the old town to the sea.", "She opened the door and looked outside."]
new = tokenizer("The password of the garden gate is purple walrus.", return_tensors="pt")

# Keyword dicts are batches too, and rows that the attention mask marks as padding are left out.
stats = ckpd.calibrate(model, [tokenizer(keep, padding=True, return_tensors="pt")], layers=["*.h.[345].mlp.*"])
ckpd.inject(model, ckpd.decompose(model, stats, rank=16, top_k=3, method="guarded"))

loss_before = model(**new, labels=new["input_ids"]).loss.item()
optimizer = torch.optim.Adam(ckpd.adapter_parameters(model), 1e-2)
for _ in range(15):
    optimizer.zero_grad()
    model(**new, labels=new["input_ids"]).loss.backward()
    optimizer.step()
ckpd.merge(model)

loss_after = model(**new, labels=new["input_ids"]).loss.item()
print(f"loss on the new sentence: {loss_before:.2f} before, {loss_after:.2f} after")
