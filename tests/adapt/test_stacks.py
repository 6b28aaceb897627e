"""Each training stack against each operation, with PEFT as the control. The distributed ones run in two processes."""

from datetime import timedelta
from functools import cache

import pytest
import torch
import torch.distributed as dist

from tests.adapt import stacks
from tests.adapt.oracle import checkpoint, outputs

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:merge. rounding", "ignore:::lightning"
)

OPERATIONS = ("train", "resume", "save", "load in ours", "load in PEFT", "merge", "eject")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# As a share of what training did to the outputs.
TOLERANCES = {"fp32": 1e-4, "bf16": 0.05}
# PEFT cannot be put into a sharded model, and its merge and unload there are not ours to test.
RUNS = [
    (stack, library, dtype)
    for stack in stacks.ALONE | stacks.TOGETHER
    for library in stacks.LIBRARIES
    for dtype in DTYPES
    if (stack, library) != ("FSDP2 from the start", "PEFT") and (library, dtype) != ("guarded", "fp32")
]
CELLS = [(*run, op) for run in RUNS for op in OPERATIONS if run[:2] != ("FSDP2", "PEFT") or op not in OPERATIONS[-2:]]


def run_in(folder, stack, library, dtype):
    return stacks.operations(stack, library, DTYPES[dtype], folder / "base", folder / f"{stack}-{library}-{dtype}")


def one_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", timedelta(seconds=300), 2, rank)
    torch.save({run: run_in(folder, *run) for run in RUNS if run[0] in stacks.TOGETHER}, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    checkpoint((folder := tmp_path_factory.mktemp("stacks")) / "base", "vit", "AutoModel", image_size=8, patch_size=4)
    return folder


@cache
def together(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        torch.multiprocessing.spawn(one_rank, (folder,), 2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@cache
def on_each_rank(folder, *run):
    return [results[run] for results in together(folder)] if run[0] in stacks.TOGETHER else [run_in(folder, *run)]


@pytest.mark.parametrize(("stack", "library", "dtype", "operation"), CELLS)
def test_cell(folder, stack, library, dtype, operation):
    untrained = outputs(stacks.original(folder / "base", DTYPES[dtype]), stacks.IMAGES)
    one_process = on_each_rank(folder, "loop", library, dtype)[0][0]["train"]
    effect = (one_process - untrained).float().norm()
    assert effect > 0.2 * untrained.float().norm()
    for found, refused in on_each_rank(folder, stack, library, dtype):
        assert refused == ({"merge", "eject"} if library != "PEFT" and "FSDP2" in stack else set())
        if operation == "eject" and not refused:
            assert found[operation].equal(untrained)
        else:
            expected = one_process if operation == "train" else found["train"]
            assert (found[operation] - expected).float().norm() <= TOLERANCES[dtype] * effect
