"""The comparisons that the manual shows. A suite puts a peer or a figure into one with `target=KEY`."""

TARGETS = {
    "patch vit": "Training step of a ViT with PEFT's LoRA",
    "patch language": "Training step of SmolLM2-135M with PEFT's LoRA",
    "patch dropout": "Training step of distilgpt2 with PEFT's LoRA and dropout",
    "attention": "Attention, forward and backward",
    "int8 forward openvino": "ViT-B/16 forward pass in int8",
    "int8 forward": "ViT-B/16 forward pass in int8",
    "int8 forward onnx": "ViT-B/16 forward pass in int8",
    "int8 step": "ViT-B/16 training step in int8",
    "model step": "ViT-B/16 training step in bf16",
    "int8 op": "One int8 layer, 1,040 tokens",
    "int8 op library": "One int8 layer, 1,040 tokens",
    "replay+decomposition": "Calibration and decomposition, factors for one layer in eight",
    "equal work": "Calibration and decomposition, factors for every layer",
    "replay+decomposition bf16": "The same for one in eight, both calibrating in bf16",
    "replay+decomposition int8": "The same for one in eight, ours calibrating in int8",
    "decomposition loop": "Decomposition alone, factors for one layer in eight",
    "decomposition equal work": "Decomposition alone, factors for every layer",
    "text decomposition": "SmolLM2-135M: decomposition alone, factors for every layer",
    "text": "SmolLM2-135M: calibration and decomposition",
    "decomposition ms": "Time of the decomposition",
    "replay": "Calibration alone",
    "statistics MB": "Size of the statistics",
    "covariance": "Covariance op",
    "adapter": "Adapter layer, forward and backward",
    "adapter few": "Adapter layer, 16 tokens",
    "adapter compiled": "The same, with the peer compiled",
    "adapter forward": "Adapter layer, forward",
    "scan short": "Scan, length 196, 256 states",
    "scan long": "Scan, length 2048, 16 states",
    "mamba train": "Mamba model, forward and backward",
    "mamba prompt": "Mamba model, a prompt",
    "mamba decode": "Mamba model, decoding",
    "step": "Training step of the paper's preset",
    "step compiled": "Training step of the paper's preset",
}

# What a peer is, where its name in the stored results does not say so.
PEERS = {
    "forward": "a bare forward pass",
    "loop of fp32 svd": "a loop of fp32 SVDs",
    "loop of gesvda": "a loop of cuSOLVER's approximate SVDs",
    "stock": "the stock PyTorch code",
    "stock, in pieces of 4 rows": "three-matmul adapters and a scan loop, 4 rows at a time",
    "use_mambapy": "transformers with mambapy",
    **{
        f"PyTorch loop under torch.compile, {steps} steps fused": "a PyTorch loop under torch.compile"
        for steps in (4, 14, 16)
    },
}
