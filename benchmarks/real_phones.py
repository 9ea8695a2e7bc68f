"""Cross-validate the latency table's cost terms on block latencies measured on a real phone.

    python benchmarks/real_phones.py NOTE10_DIRECTORY

The directory holds Once-for-All's five Note10 tables, from 160_lookup_table.yaml to 224_lookup_table.yaml.
"""

from pathlib import Path

import numpy as np
from scoring import create_argument_parser

from mobilefit.export.lowering import Lowering
from mobilefit.profilers.tables.cost_model import HeldOutError, KernelCosts
from mobilefit.profilers.tables.importing import fit_blocks, read_blocks
from mobilefit.profilers.tables.kernels import expand_kernel_counts


def cross_validate_resolutions(directory: Path) -> HeldOutError:
    """Return the leave-one-resolution-out error on the tables in `directory`."""
    names = [f"{resolution}_lookup_table.yaml" for resolution in range(160, 225, 16)]
    tables = {name: read_blocks(directory / name, Lowering("tflite", "float32")) for name in names}
    times_ms = []
    for name, blocks in tables.items():
        train_blocks = [block for other in names if other != name for block in tables[other]]
        costs = KernelCosts(fit_blocks(train_blocks).rates)
        times_ms += [
            (costs.predict_kernel_ms(expand_kernel_counts(block.kernels)).sum(), block.latency_ms) for block in blocks
        ]
    return HeldOutError.from_predictions(*np.transpose(times_ms))


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("note10_directory", type=Path)
    error = cross_validate_resolutions(parser.parse_args().note10_directory)
    print(f"On {error.count} Samsung Note10 blocks (MIT HAN Lab), leave-one-resolution-out: {error}.")


if __name__ == "__main__":
    main()
