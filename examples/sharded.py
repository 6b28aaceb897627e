"""Calibrate, train and save a model that FSDP2 has sharded. The model is a small Llama with random weights.

torchrun --nproc-per-node 2 examples/sharded.py FOLDER
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import ckpd_fast as ckpd

folder = Path(sys.argv[1])
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes))
for module in (*model.model.layers, model):
    fully_shard(module)

# Each rank takes its own share of the old and of the new sequences.
old, new = torch.randint(100, (2, 16, 32))[:, dist.get_rank() :: dist.get_world_size()].to(model.device)
plan = ckpd.decompose(model, ckpd.calibrate(model, old.split(4)), rank=8, top_k=None, method="guarded")
ckpd.inject(model, plan, freeze=True)

optimizer, losses = torch.optim.AdamW(ckpd.adapter_parameters(model), 1e-2), []
for _ in range(10):
    (loss := model(new, labels=new).loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

weights, moments = get_state_dict(model, optimizer)
dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "checkpoint")
ckpd.save_adapter(model, folder / "adapter")
if dist.get_rank() == 0:
    print(f"loss: {losses[0]:.2f} before, {losses[-1]:.2f} after")
dist.barrier()  # gloo can abort a process that ends while its last exchange is being freed
dist.destroy_process_group()
