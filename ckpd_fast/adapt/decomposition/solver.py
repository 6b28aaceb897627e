"""Eigenproblems for many layers: in batches within a memory budget, and shared among the ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.adapt.decomposition.condensed import condensed
from ckpd_fast.adapt.decomposition.methods import split
from ckpd_fast.adapt.decomposition.site import Site
from ckpd_fast.adapt.decomposition.sites import Sites
from ckpd_fast.ops import spans
from ckpd_fast.ops.svd import map_batches

T = TypeVar("T")

Pair = tuple[Tensor, Tensor]
"""B and A."""


@dataclass(frozen=True)
class Solver:
    """Each matrix is formed when its batch's turn comes, and dropped afterwards."""

    sites: Sites
    backend: Any
    """One of `ops.svd.SVD`'s."""
    largest: bool
    """Whether factors come from the largest components, and not the smallest."""
    memory_budget: int
    distributed: bool

    def spectra(self, names: Sequence[str]) -> dict[str, Tensor]:
        """The singular values of each W Ĉ."""
        return self._each(names, self._spectra)

    def factors(self, matrix: Callable[[Site], Tensor], ranks: Mapping[str, int]) -> dict[str, Pair]:
        """B and A from the components of each `matrix(site)`."""
        return self._each(list(ranks), partial(self._factors, matrix, ranks))

    def spectra_and_factors(self, names: Sequence[str], rank: int) -> dict[str, tuple[Tensor, Pair]]:
        """Both of the above for W Ĉ, from one eigenproblem a layer."""
        return self._each(names, partial(self._spectra_and_factors, rank))

    def _spectra(self, batch: list[Site]) -> list[Tensor]:
        return self.backend.singular_values([condensed(site, scoring=True)[0] for site in batch])

    def _factors(self, matrix: Callable[[Site], Tensor], ranks: Mapping[str, int], batch: list[Site]) -> list[Pair]:
        matrices, uppers = zip(
            *(condensed(s) if matrix is Site.weighted else (matrix(s), None) for s in batch), strict=True
        )
        found = self.backend.left(matrices, [ranks[site.name] for site in batch], self.largest)
        return list(map(self._split, batch, found, uppers))

    def _spectra_and_factors(self, rank: int, batch: list[Site]) -> list[tuple[Tensor, Pair]]:
        matrices, uppers = zip(*map(condensed, batch), strict=True)
        spectra, found = zip(*self.backend.values_and_left(matrices, [rank] * len(batch), self.largest), strict=True)
        return list(zip(spectra, map(self._split, batch, found, uppers), strict=True))

    def _split(self, site: Site, components: Pair, upper: Tensor | None) -> Pair:
        b, a = split(site.weight, *components, upper)
        return (b.cpu(), a.cpu()) if self.distributed else (b, a)

    def _each(self, names: Sequence[str], solve: Callable[[list[Site]], list[T]]) -> dict[str, T]:
        return {name: x for group in self.sites.in_turn(names) for name, x in self._divided(group, solve).items()}

    def _divided(self, names: Sequence[str], solve: Callable[[list[Site]], list[T]]) -> dict[str, T]:
        if not (self.distributed and names):
            return dict(zip(names, self._in_batches(solve, list(names)), strict=True))
        # Dealing from the largest down evens out the load.
        dealt = sorted(names, key=lambda name: -self.sites.outlines[name].numel())
        with runtime.failing_together(True):
            share = dealt[runtime.rank() :: runtime.world_size()]
            mine = dict(zip(share, self._in_batches(solve, share), strict=True))
        results = {name: result for part in runtime.gather(mine) for name, result in part.items()}
        return {name: results[name] for name in names}

    def _in_batches(self, solve: Callable[[list[Site]], list[T]], names: list[str]) -> list[T]:
        def run(batch: list[int]) -> list[T]:
            with spans.working_on([names[index] for index in batch]):
                return solve([self.sites[names[index]] for index in batch])

        return map_batches(run, [self.sites.outlines[name] for name in names], self.memory_budget)
