"""Write scikit-learn's 1,797 handwritten digits as class directories, the layout that `--data` reads.

    python examples/digits.py OUTPUT_DIRECTORY

They are the test set of UCI's "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak; CC BY 4.0).
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

MAX_INTENSITY = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    digits = load_digits()
    for index, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = output_directory / str(digit) / f"{index:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        # Pad by one pixel, which the network's center crop removes.
        Image.fromarray(np.rint(255 * (1 - np.pad(pixels, 1) / MAX_INTENSITY)).astype(np.uint8)).save(path)
    print(f"Wrote {len(digits.images)} images to {output_directory}")


if __name__ == "__main__":
    main()
