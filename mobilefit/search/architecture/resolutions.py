"""The input resolutions in the search space."""

from mobilefit.errors import MobilefitError
from mobilefit.networks.network import Network
from mobilefit.networks.validation import RESOLUTION_RANGE
from mobilefit.search.options import SearchOptions
from mobilefit.tasks import get_task

_MAX_RESOLUTION_COUNT = 10


def list_resolutions(network: Network, options: SearchOptions) -> list[int]:
    """Return the native resolution of `network`, then lower multiples of a step down to its task's minimum."""
    native = network.preprocess.size
    if options.keeps_resolution or options.stages == "prune":
        return [native]
    min_resolution = max(RESOLUTION_RANGE[0], native // get_task(network).max_downscale)
    step = next(step for step in (8, 16, 32, 64, 128) if (native - min_resolution) // step < _MAX_RESOLUTION_COUNT)
    step *= 1 + (options.fast and native > 96)
    lower_sizes = range((native - 1) // step * step, min_resolution - 1, -step)
    return [native, *(size for size in lower_sizes if _supports_resolution(network, size))]


def _supports_resolution(network: Network, size: int) -> bool:
    try:
        network.set_resolution(size)
    except MobilefitError:
        return False
    return True
