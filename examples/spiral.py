"""Plot the information that a ReLU loses from a spiral embedded in n dimensions: `python examples/spiral.py FILE.svg`.

A random matrix projects the plane to n dimensions, ReLU is applied, and least squares maps the result back.
"""

import sys
from pathlib import Path

import numpy as np

DIMENSIONS = (2, 3, 5, 15, 30)
SEED_COUNT = 200
PANEL_SIZE = 130

_ANGLES = np.linspace(0, 6 * np.pi, 120)
SPIRAL = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1) * (_ANGLES / _ANGLES[-1])[:, None]


def reconstruct_spiral(dimensions: int, seed: int) -> np.ndarray:
    embedded = np.maximum(SPIRAL @ np.random.default_rng(seed).normal(size=(2, dimensions)), 0)
    return embedded @ np.linalg.lstsq(embedded, SPIRAL)[0]


def compute_relative_error(points: np.ndarray) -> float:
    """Return the squared error of `points`, as a fraction of the spiral's squared norm."""
    return float(np.square(points - SPIRAL).sum() / np.square(SPIRAL).sum())


def compute_mean_error(dimensions: int) -> float:
    return float(np.mean([compute_relative_error(reconstruct_spiral(dimensions, seed)) for seed in range(SEED_COUNT)]))


def render_svg() -> str:
    """Return the SVG. Each panel shows the reconstruction with the median error."""
    panels = [("input", "", SPIRAL)]
    for dimensions in DIMENSIONS:
        reconstructions = sorted(
            (reconstruct_spiral(dimensions, seed) for seed in range(SEED_COUNT)), key=compute_relative_error
        )
        median = reconstructions[SEED_COUNT // 2]
        panels.append((f"n = {dimensions}", f"{compute_relative_error(median):.1%} lost", median))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {PANEL_SIZE * len(panels)} {PANEL_SIZE + 44}" '
        'font-family="sans-serif" font-size="13" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, (title, caption, points) in enumerate(panels):
        center_x = PANEL_SIZE * index + PANEL_SIZE // 2
        path = " ".join(f"{center_x + 55 * x:.1f},{PANEL_SIZE / 2 + 20 - 55 * y:.1f}" for x, y in points)
        lines += [
            f'<polyline points="{path}" fill="none" stroke="#1f6feb" stroke-width="1.5" stroke-linejoin="round"/>',
            f'<text x="{center_x}" y="18">{title}</text>'
            f'<text x="{center_x}" y="{PANEL_SIZE + 34}" fill="#555">{caption}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(render_svg())
    for dimensions in DIMENSIONS:
        print(f"n = {dimensions}: relative error {compute_mean_error(dimensions):.2%}, mean of {SEED_COUNT} matrices")
