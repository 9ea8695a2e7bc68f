"""Small generated scenes with boxes, and samples whose label needs an image, a clip and a vector together."""

import json

import numpy as np
import soundfile
from PIL import Image, ImageDraw

from mobilefit.data.preprocess import Preprocess
from mobilefit.networks.architecture import Architecture
from mobilefit.networks.blocks import ConvBlock
from mobilefit.networks.blocks import InvertedResidual as IR
from mobilefit.networks.initialization import initialize_weights
from mobilefit.networks.network import Network
from mobilefit.networks.zoo.ssdlite import SsdLite

SHAPES = ("ball", "brick")
SIZE = (80, 60)
SAMPLE_RATE = 4000
_BACKBONE = Architecture(
    ConvBlock(16, "relu6", kernel=3, stride=2),
    (
        (IR(16, 32, 3, 2, "relu6"),),
        (IR(24, 48, 3, 2, "relu6"), IR(24, 48, 3, 1, "relu6")),
        (IR(32, 64, 3, 2, "relu6"),),
    ),
)


def generate_scene(rng):
    """An image with one or two shapes, and their (label, left, top, right, bottom)."""
    image, boxes = Image.fromarray(rng.integers(90, 130, (SIZE[1], SIZE[0], 3), np.uint8)), []
    for half in rng.permutation(2)[: rng.integers(1, 3)].tolist():
        label, (width, height) = SHAPES[rng.integers(2)], rng.integers(18, 34, 2).tolist()
        left, top = 40 * half + int(rng.integers(40 - width)), int(rng.integers(SIZE[1] - height))
        draw = ImageDraw.Draw(image).ellipse if label == "ball" else ImageDraw.Draw(image).rectangle
        draw((left, top, left + width - 1, top + height - 1), (230, 60, 40) if label == "ball" else (30, 90, 230))
        boxes.append((label, left, top, left + width, top + height))
    return image, boxes


def format_voc_xml(boxes, size=SIZE, difficult=0):
    objects = "".join(
        f"<object><name>{label}</name><difficult>{difficult}</difficult><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for label, left, top, right, bottom in boxes
    )
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{objects}</annotation>"


def write_voc(root, **counts):
    """Write a Pascal VOC dataset. `counts` has the image count of each split."""
    rng = np.random.default_rng(0)
    for directory in "Annotations", "JPEGImages", "ImageSets/Main":
        (root / directory).mkdir(parents=True)
    for split, count in counts.items():
        names = [f"{split}{index:03}" for index in range(count)]
        (root / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(names))
        for name in names:
            image, boxes = generate_scene(rng)
            image.save(root / "JPEGImages" / f"{name}.png")
            (root / "Annotations" / f"{name}.xml").write_text(format_voc_xml(boxes))
    return root


def write_coco(root, annotations_pattern, images_pattern, **counts):
    """The same scenes as `write_voc` makes. The two paths are patterns of the split's name."""
    rng = np.random.default_rng(0)
    for split, count in counts.items():
        content = {
            "images": [],
            "annotations": [],
            "categories": [{"id": 7, "name": "ball"}, {"id": 0, "name": "brick"}],
        }
        (directory := root / images_pattern.format(split)).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            (image, boxes), name = generate_scene(rng), f"{split}{index:03}.png"
            image.save(directory / name)
            content["images"].append({"id": index, "file_name": name, "width": SIZE[0], "height": SIZE[1]})
            content["annotations"] += [
                {"image_id": index, "category_id": 7 * (label == "ball"), "bbox": [x, y, right - x, bottom - y]}
                for label, x, y, right, bottom in boxes
            ]
        (path := root / annotations_pattern.format(split)).parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))
    return root


def build_untrained_detector():
    """SSDLite's layers on a backbone that trains in seconds."""
    preprocess = Preprocess(64, 1.0, "bilinear", (0.5, 0.5, 0.5), (0.25, 0.25, 0.25))
    backbone = Network("backbone", initialize_weights(_BACKBONE.build(64, 2)), preprocess, (), trained=False)
    return SsdLite("", ("stage3.block1.expand.relu6", "stage3.block1.project.norm")).build_network(
        backbone, "tiny_ssd", 0.06
    )


def write_fusion_dataset(root, count, seed=0):
    """The label is whether an odd index of these hold: the image is red, the tone is high, the tilt is positive."""
    rng, rows = np.random.default_rng(seed), ["photo,sound,tilt_x,tilt_y,label"]
    root.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        red, high, tilted = rng.integers(2, size=3).tolist()
        pixels = rng.normal((170, 90, 90) if red else (90, 90, 170), 20, (12, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"{index}.png")
        tone = np.sin(2 * np.pi * (1200 if high else 400) * np.arange(800) / SAMPLE_RATE + rng.uniform(0, 6))
        soundfile.write(root / f"{index}.wav", 0.4 * tone + rng.normal(0, 0.05, 800), SAMPLE_RATE)
        tilt = rng.normal((1000 + 2 * tilted, 0), (0.2, 1))
        rows.append(f"{index}.png,{index}.wav,{tilt[0]:.3f},{tilt[1]:.3f},{('even', 'odd')[red ^ high ^ tilted]}")
    (root / "pairs.csv").write_text("\n".join(rows) + "\n")
    (root / "fusion.yaml").write_text(FUSION_CONFIG)
    return root / "fusion.yaml"


FUSION_CONFIG = """\
data: pairs.csv
modalities:
  photo: {kind: image}
  sound: {kind: audio, bands: 8}
  tilt: {kind: vector}
search:
  layers: 2
  activations: [relu, tanh]
  widths: [16, 32]
  samples: 3
  rounds: 1
  finalists: 2
  extractor_epochs: 12
  brief_epochs: 60
  full_epochs: 120
"""
