"""How a file `bench/test_NAME.py` times something beside its peers.

It uses the fixtures `device`, `quick`, `compare` and `figure`. The last two are the methods of `Bench`, in
`ckpd_fast/measure/suite/race.py`, and the fixture `bench` is that object.

    from bench.harness import Peer

    @pytest.mark.parametrize("width", [768, 3072])
    def test_covariance(compare, device, quick, width):
        x = torch.randn(2000 if quick else 12000, width, device=device)
        compare(
            f"width {width}, fp32",                     # the row's name on the page; say the shape that ran
            ours=lambda: our_covariance(x),
            error=lambda cov: relative_error(cov, exact),   # of what `ours` returned; no timing unless it passes
            tolerance=1e-5,
            peers={
                "addmm": Peer(lambda: x.T @ x, target="covariance"),    # a key of `suite/targets.py`
                "slow loop": Peer(loop, warm_up=short_loop),            # a call of minutes may warm up on less
                "mamba-ssm": "not installed",                           # a string says why a peer is absent
            },
            flops=2 * len(x) * width**2,                # or bytes_moved=...; gives the share of the ceiling
        )

    def test_size(figure):
        figure("Statistics of ViT-B", 231.5, "MB", target="statistics MB")     # any number that is not a race

Name a target only where the workload is the target's own.

    pytest bench [--quick] [--device cpu|cuda] [--store DIR]
"""

from ckpd_fast.measure.suite.race import Peer, Record
from ckpd_fast.measure.timing import milliseconds

__all__ = ["Peer", "lines"]


def lines(kind: str, record: Record) -> list[str]:
    """A record, for the end of pytest's output."""
    if kind == "figures":
        return [f"{record['name']}: {record['value']:.4g} {record['unit']}"]
    ours = record["ours"]
    found = [f"{record['case']}: {milliseconds(ours)} ms"]
    for name, peer in (record["also"] | record["peers"]).items():
        found.append(f"    {name}: {milliseconds(peer)} ms, {peer['seconds'] / ours['seconds']:.2f}× ours")
        if "loop_seconds" in peer and "loop_seconds" in ours:
            found[-1] += f"; back to back, {peer['loop_seconds'] / ours['loop_seconds']:.2f}×"
    return found + [f"    {name}: not measured ({reason})" for name, reason in record["absent"].items()]
