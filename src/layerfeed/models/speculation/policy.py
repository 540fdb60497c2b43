"""The parts of speculative decoding that a test or a benchmark may replace."""

from dataclasses import dataclass

from layerfeed.models.speculation.costs import CostModel
from layerfeed.models.speculation.drafters import Calibration


@dataclass(frozen=True, kw_only=True)
class DraftPolicy:
    """What decides how many guesses are checked, and how.

    Without a `cost_model`, one is made that suits the source. Without `trees`, guesses are checked
    one chain at a time, as they are for a model that cannot take a tree. `spare_bytes` stands in
    for the memory that the weights leave free.
    """

    cost_model: CostModel | None = None
    calibration: type[Calibration] = Calibration
    trees: bool = True
    spare_bytes: int | None = None
