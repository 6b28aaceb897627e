"""The selective scan, over sequences and over grids."""

from ckpd_fast.ops.scan.grid import selective_scan_2d
from ckpd_fast.ops.scan.sequence import selective_scan
from ckpd_fast.ops.scan.update import selective_state_update

__all__ = ["selective_scan", "selective_scan_2d", "selective_state_update"]
