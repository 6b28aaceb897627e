"""Parameters and FLOPs of the model at inference, beside those of the backbone as it was published."""

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ckpd_fast.models import rebuild_backbone
from ckpd_fast.models.classifier import Classifier
from ckpd_fast.models.selective import ORDERS, SelectiveBlock
from ckpd_fast.seeds import seeded


def inference_cost(classifier: Classifier) -> dict[str, dict[str, int]]:
    """For one image. FLOPs count the multiplies and adds of matmuls and convolutions; the scan is counted apart."""
    backbone, head = classifier.backbone, classifier.head
    image = torch.zeros(1, 3, backbone.image_size, backbone.image_size)
    with seeded():
        original = rebuild_backbone(backbone.spec)
    blocks = [module for module in head.modules() if isinstance(module, SelectiveBlock)]
    updates = sum(ORDERS * backbone.grid**2 * block.A_log[0].numel() for block in blocks)
    return {
        "original_backbone": _cost(original, image),
        "merged_backbone": _cost(backbone, image.to(backbone.device)),
        "head": _cost(head, torch.ones(1, *head.summary_shape, device=backbone.device)) | {"state_updates": updates},
    }


def _cost(module: nn.Module, x: Tensor) -> dict[str, int]:
    # The counter cannot see into fused attention. An input that needs a gradient keeps PyTorch off that path.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(x.clone().requires_grad_())
    return {
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "flops": counter.get_total_flops(),
    }
