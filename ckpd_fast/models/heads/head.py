"""What a session needs from a head."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn


class Targets(NamedTuple):
    """The rows' labels. Mixup gives a row two classes, so each field is (rows, 2).

    Example:
        ```python
        def row_losses(self, summaries, targets):
            log_p = (16 * self(summaries)).log_softmax(1)
            return -(log_p.gather(1, targets.labels) * targets.shares).sum(1), None
        ```
    """

    labels: Tensor
    shares: Tensor
    """How much of the row each class is; the two add up to 1."""
    rarity: Tensor
    """The mean class count of the whole batch over this class's count."""


class ClassStatistics(NamedTuple):
    """What `Head.fit` is told about all classes so far.

    Example:
        ```python
        def fit(self, statistics):
            self.means = torch.nn.functional.normalize(statistics.means, dim=1)
        ```
    """

    means: Tensor
    """The mean feature of each class, (classes, *summary_shape)."""
    counts: Tensor
    """How many images each mean was taken over."""
    scatter: Tensor | None = None
    """The newest classes' within-class covariance, if it was asked for. For maps, it is that of their mean tokens."""
    share: float = 1.0
    """How much `scatter` should count against that of all earlier sessions together."""
    rows: tuple[Tensor, Tensor] | None = None
    """For a head that `reads_rows`, once a session, after its training: its images' features and their classes."""
    trained: bool = True
    """False while the session's training is still to come."""


class Head(nn.Module, ABC):
    """Turns a backbone's tokens into features, and features into one score for each class.

    Example:
        ```python
        class NearestMean(extend.Head):
            uses_means = True

            def __init__(self, grid, width):
                super().__init__()
                self.summary_shape = (width,)
                self.register_buffer("means", torch.zeros(0, width))

            def grow(self, new):
                super().grow(new)
                self.means = F.pad(self.means, (0, 0, 0, new))

            def summarise(self, tokens):
                return tokens[:, 0].float()

            def fit(self, statistics):
                self.means = F.normalize(statistics.means, dim=1)

            def forward(self, summaries):
                return F.normalize(summaries, dim=1) @ self.means.T

            def trainable(self):
                return []

            def row_losses(self, summaries, targets):
                return F.cross_entropy(16 * self(summaries), targets.labels[:, 0], reduction="none"), None
        ```
    """

    summary_shape: tuple[int, ...]
    uses_means = False
    """Whether scores come from class means, so that `fit` must see them before training as well as after."""
    fits_first = False
    """Whether a head that does not use means wants them and the scatter before training too, to start its weights."""
    couples_rows = False
    """Whether `batch_loss` is in use."""
    reads_rows = False
    """Whether `fit` needs the feature of each image, not only their means and scatter."""
    stochastic = True
    """Whether its loss may draw from torch's default generator, which each step then has to seed."""
    ops: tuple[str, ...] = ()
    """The ops of ours that it trains through. A GPU's kernels for them are checked first."""
    recordable = False
    """Whether a CUDA graph may record its loss: it never waits for the GPU, and reads no changing Python value."""

    def __init__(self) -> None:
        super().__init__()
        self.classes = 0
        self.base_classes = 0
        self.sessions = 0

    @property
    def incremental(self) -> bool:
        return self.sessions > 1

    def grow(self, new: int) -> None:
        """Make room for a session's classes. There may be none."""
        self.classes += new
        self.base_classes = self.base_classes if self.sessions else new
        self.sessions += 1

    def keep(self, kept: Tensor) -> None:
        """Drop every class but these, which ascend. A head that can forget extends this."""
        if type(self).keep is Head.keep:
            raise ValueError(f"the head {type(self).__name__} cannot forget a class: it has no method keep")
        self.classes, self.base_classes = len(kept), int((kept < self.base_classes).sum())

    def refit(self, statistics: ClassStatistics) -> None:
        """After `keep`, compute anew what the dropped classes had a part in. `statistics` are those of the others."""
        if self.uses_means:
            self.fit(statistics)

    @abstractmethod
    def summarise(self, tokens: Tensor) -> Tensor:
        """The part of the tokens that this head reads, (batch, *summary_shape). It has no parameters."""

    @abstractmethod
    def forward(self, summaries: Tensor) -> Tensor:
        """Cosines (batch, classes), in fp32."""

    @abstractmethod
    def trainable(self) -> list[tuple[list[nn.Parameter], float]]:
        """The parameters that the current session trains, in groups, each with its share of the learning rate."""

    @abstractmethod
    def row_losses(self, summaries: Tensor, targets: Targets) -> tuple[Tensor, Tensor | None]:
        """One loss a row, and the sums over rows that `batch_loss` takes, if it is in use."""

    def batch_loss(self, moments: Tensor) -> Tensor:
        """The part of the loss that is not a mean over rows, from the whole batch's sums."""
        raise NotImplementedError

    def fit(self, statistics: ClassStatistics) -> None:
        """Take in the statistics of all classes so far."""

    def left_out(self, summaries: Tensor, labels: Tensor, statistics: ClassStatistics) -> Tensor:
        """The scores of training images, as nearly as the head can tell them for images that it had never seen."""
        return self(summaries)
