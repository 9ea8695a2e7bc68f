"""The tuning constants of `fit`, `search` and `prune`. They are not user options, and no stored hash includes them."""

import math
from dataclasses import dataclass

from mobilefit.deploy.budget import FIT_BUDGET, BudgetConfig


@dataclass(frozen=True)
class CompressionConfig:
    """Each time fraction is of the time that remains when its stage starts."""

    budget: BudgetConfig = FIT_BUDGET
    search_slack: float = 1.07
    """The search stops at this multiple of the budget, and NetAdapt's finer steps prune the rest."""
    finalist_count: int = 3
    fast_finalist_count: int = 1
    max_loss_ratio: float = 1.05
    """The final fine-tuning is discarded if it multiplies the selection loss by more than this."""
    search_time_fraction: float = 0.12
    pruning_time_fraction: float = 0.3
    fine_tuning_time_fraction: float = 0.96


@dataclass(frozen=True)
class SelectionConfig:
    speedup_step: float = math.sqrt(2)
    max_speedup_levels: int = 8
    typical_residual_fraction: float = 0.3
    """The fraction of an accuracy drop that remains after all training. It only guides the first trial."""
    min_residual_fraction: float = 0.5
    """The lowest such fraction that is predicted for the final fine-tuning."""
    trial_training_fraction: float = 1 / 3
    max_trials: int = 3
    max_untrained_trials: int = 5
    min_speedup_gain: float = 1.2
    min_untrained_speedup_gain: float = 1.12
    sweep_time_fraction: float = 0.25
    trial_time_fraction: float = 0.3
    min_neighbor_search_s: float = 60
    max_fallbacks: int = 3
    """If the selected network fails validation, up to this many slower ones are tried before the original."""
    min_fallback_slowdown: float = 1.1


@dataclass(frozen=True)
class FitConfig:
    compression: CompressionConfig = CompressionConfig()
    selection: SelectionConfig = SelectionConfig()
    ranking_image_count: int = 200
    drop_limit_image_count: int = 500
    """Testing an accuracy drop against a limit needs a larger selection split than ranking networks does."""
    fast_below_minutes: float = 5
    parent_training_time_fraction: float = 0.17
    finalization_s: float = 15
    """Reserved per target for conversion, timing and validation, up to `max_finalization_time_fraction`."""
    max_finalization_time_fraction: float = 0.3
    full_quantization_s: float = 90


DEFAULT_CONFIG = FitConfig()
