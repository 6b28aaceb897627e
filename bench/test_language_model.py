"""Calibration and decomposition of language models, with adapters of rank 16 in every layer.

SmolLM2-135M has its real weights and reads the project's own manual. Both sides run its body alone, without logits.
"""

from functools import partial
from pathlib import Path

import pytest
import torch

import ckpd_fast as ckpd
from bench.harness import Peer
from bench.peers import Corda
from ckpd_fast.adapt import Site
from ckpd_fast.measure.meter import measure

transformers = pytest.importorskip("transformers")

RANK, NAME = 16, "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(autouse=True)
def _whole_form(quick):
    if quick:
        pytest.skip("left out of the quick form")


@pytest.fixture(scope="module")
def work(device):
    text = "\n".join(page.read_text(encoding="utf-8") for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text[:40_000], return_tensors="pt").input_ids
    model = transformers.AutoModel.from_pretrained(NAME, dtype=torch.float32, use_cache=False).to(device)
    ids = ids[0, :4096].view(16, 256).to(device)
    return model.requires_grad_(False), ids, ckpd.calibrate(model, ids.split(4))


def weighted(model, stats, name):
    return Site(name, model.get_submodule(name).weight, stats, 0.01, torch.Generator()).weighted()


def error_of(model, stats):
    """Of BA against a float64 SVD of the same statistics, in every kind of layer and all depths."""
    exact = {}
    for name in stats.layers[::10]:
        u = torch.linalg.svd(weighted(model, stats, name).double(), full_matrices=False).U[:, -RANK:]
        exact[name] = u @ (u.T @ model.get_submodule(name).weight.double())
    return lambda plan: max((torch.mm(*plan.factors[name]) - ba).norm() / ba.norm() for name, ba in exact.items())


def test_against_svds(compare, work):
    model, _, stats = work
    matrices = [weighted(model, stats, name).float() for name in stats.layers]
    matrices = [(matrix if len(matrix) >= matrix.shape[1] else matrix.T).contiguous() for matrix in matrices]

    def loop(count=None):
        for matrix in matrices[:count]:
            torch.linalg.svd(matrix, full_matrices=False)

    compare(
        f"Decomposition of SmolLM2-135M: {len(matrices)} layers",
        ours=partial(ckpd.decompose, model, stats, RANK, None),
        error=error_of(model, stats),
        tolerance=1e-5,
        peers={"loop of fp32 svd": Peer(loop, "text decomposition", partial(loop, 7))},
    )


def test_against_peft(compare, work):
    pytest.importorskip("peft")
    model, ids, stats = work
    whole, block = (Corda(model, layers, RANK) for layers in (stats.layers, stats.layers[:7]))
    compare(
        f"Calibration and decomposition of SmolLM2-135M: {len(stats.layers)} layers, {ids.numel():,} tokens",
        ours=lambda: ckpd.decompose(model, ckpd.calibrate(model, ids.split(4)), RANK, None),
        error=error_of(model, stats),
        tolerance=1e-5,
        peers={
            "PEFT preprocess_corda": Peer(partial(whole.preprocess, ids), "text", partial(block.preprocess, ids[:1]))
        },
    )


def test_a_billion_parameters_within_a_budget(figure, device):
    """Llama 3.2 1B's shapes. Memory does not depend on the weights, nor on the number of batches."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, num_attention_heads=32, tie_word_embeddings=True, **sizes)
    with device:
        model = transformers.LlamaForCausalLM(config)
    batches = [dict.fromkeys(("input_ids", "labels"), torch.randint(128256, (1, 256)))]
    with measure(device) as reading:
        plan = ckpd.decompose(model, batches, RANK, None, memory_budget=10**9)
    assert len(plan.selected) == 7 * 16
    figure("Llama of 1.2B random parameters, budget 1 GB: peak beyond the model", reading.peak_bytes / 1e6, "MB")
