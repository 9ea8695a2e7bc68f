"""Train a baseline for baselines.py: timm's model, scaled or pruned, fine-tuned for a fixed CPU time, saved as ONNX.

    PEERS/bin/python benchmarks/peer_train.py WEIGHTS DATA OUTPUT.onnx --resolution 160 --seconds 400
        [--pruning uniform|global --macs 0.5]

"uniform" is a width multiplier that inherits the largest filters. "global" is Torch-Pruning's group magnitude pruning.
"""

import argparse
import math
import time
from pathlib import Path

import timm
import torch
import torch_pruning
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

BATCH_SIZE = 16


def prune_model(model: torch.nn.Module, example: torch.Tensor, globally: bool, mac_fraction: float) -> None:
    pruner = torch_pruning.pruner.BasePruner(
        model,
        example,
        torch_pruning.importance.GroupMagnitudeImportance(p=2),
        global_pruning=globally,
        isomorphic=globally,
        pruning_ratio=0.8,
        iterative_steps=80,
        round_to=8,
        ignored_layers=[model.classifier],
    )
    target_macs = mac_fraction * torch_pruning.utils.count_ops_and_params(model, example)[0]
    while torch_pruning.utils.count_ops_and_params(model, example)[0] > target_macs:
        pruner.step()


def fine_tune(
    model: torch.nn.Module, dataset: ImageFolder, resolution: int, learning_rate: float, seconds: float
) -> float:
    """Train for `seconds` of CPU time: AdamW, a one-cycle schedule, random crops and flips. Return the epoch count."""
    start_time, step_count = time.process_time(), 0
    images = [decode_image(path, "RGB") for path, _ in dataset.samples]
    crop = v2.Compose([v2.RandomResizedCrop(resolution, (0.35, 1), interpolation=3), v2.RandomHorizontalFlip()])
    normalize = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    model.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0.05, fused=True)
    while True:
        for batch in (
            torch.randperm(len(images))[: len(images) // BATCH_SIZE * BATCH_SIZE].view(-1, BATCH_SIZE).tolist()
        ):
            if (progress := (time.process_time() - start_time) / seconds) >= 1:
                return step_count * BATCH_SIZE / len(images)
            optimizer.param_groups[0]["lr"] = learning_rate * min(
                progress / 0.1, (1 + math.cos(math.pi * progress)) / 2
            )
            inputs = normalize(torch.stack([crop(images[index]) for index in batch]) / 255)
            logits = model(inputs.contiguous(memory_format=torch.channels_last))
            ground_truth = torch.tensor([dataset.targets[index] for index in batch])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, ground_truth, label_smoothing=0.1).backward()
            optimizer.step()
            step_count += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("weights", "data", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--resolution", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--pruning", choices=("uniform", "global"))
    parser.add_argument("--macs", type=float, default=1.0)
    options = parser.parse_args()
    torch.manual_seed(0)
    dataset, example = ImageFolder(options.data / "train"), torch.zeros(1, 3, options.resolution, options.resolution)
    overlay = {"file": str(options.weights)}
    model = timm.create_model("mobilenetv2_100.ra_in1k", True, None, overlay, num_classes=len(dataset.classes)).eval()
    torch.nn.init.zeros_(model.classifier.weight)
    if options.pruning:
        torch.nn.init.normal_(model.classifier.weight, std=0.01)
        prune_model(model, example, options.pruning == "global", options.macs)
    epochs = fine_tune(model, dataset, options.resolution, 1e-3 if options.pruning else 5e-4, options.seconds)
    print(f"{epochs:.1f} epochs")
    torch.onnx.export(model.to(memory_format=torch.contiguous_format).eval(), (example,), options.output, dynamo=False)
    options.output.with_suffix(".txt").write_text("\n".join(dataset.classes))


if __name__ == "__main__":
    main()
