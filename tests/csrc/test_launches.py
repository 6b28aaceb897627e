"""The blocks that a scan would launch on an A100. These are counts, not results from a GPU."""

from unittest.mock import Mock

import pytest

from ckpd_fast.ops.bridges import abi
from ckpd_fast.ops.cuda.launches import Launches

PROCESSORS = 108


def warps(batch, channels, length, states, backward):
    driver = Mock(processors=PROCESSORS, most_shared=163 << 10, resident=lambda kernel: kernel.resident * PROCESSORS)
    call = abi.Scan(abi.Place(), batch, length, 1, channels, states, backward=backward, workspace=64)
    for function in ("ckpd_scan_plan", "ckpd_scan_run"):
        Launches(driver).call(function, call)
    return [blocks * kernel.threads // 32 for (kernel, blocks, _), _ in driver.launch.call_args_list]


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("channels", "states"), [(1536, 16), (512, 16), (1536, 128)])
def test_one_sequence_gives_every_scheduler_two_warps(channels, states, backward):
    from_zero, _, main = warps(1, channels, 2048, states, backward)
    assert min(from_zero, main) >= 2 * 4 * PROCESSORS


def test_a_full_batch_is_not_cut():
    assert len(warps(8, 2048, 2048, 16, True)) == len(warps(64, 4096, 196, 256, False)) == 1


@pytest.mark.parametrize("channels", [32 * (4 * PROCESSORS - 16), 32 * 4 * PROCESSORS])
def test_a_gpu_with_a_warp_for_nearly_every_scheduler_is_not_cut(channels):
    assert len(warps(1, channels, 2048, 16, True)) == 1
