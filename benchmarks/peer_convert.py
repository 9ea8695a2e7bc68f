"""Convert a timm checkpoint by one of the peers' routes. Runs in their environment, which has no mobilefit.

    python peer_convert.py ROUTE TIMM_NAME WEIGHTS IMAGES OUTPUT_FILE

Each route imports only its own tools, since the whole process is timed.
"""

import random
import sys
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image

CALIBRATION_IMAGE_COUNT = 128


def load_calibration_inputs(model: Any, image_directory: Path) -> list[Any]:
    """Return NCHW batches of one image from `image_directory`, with timm's preprocessing for `model`."""
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(path for path in image_directory.glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    selected = random.Random(0).sample(paths, CALIBRATION_IMAGE_COUNT)
    return [transform(Image.open(path).convert("RGB"))[None].numpy() for path in selected]


def convert_with_litert_torch(model: Any, image_directory: Path, output_path: Path) -> None:
    import litert_torch

    channels_last = litert_torch.to_channel_last_io(model, args=[0]).eval()
    litert_torch.convert(channels_last, (torch.zeros(1, 224, 224, 3),)).export(str(output_path))


def quantize_with_ai_edge(model: Any, image_directory: Path, output_path: Path) -> None:
    from ai_edge_quantizer import quantizer, recipe

    float_file = output_path.with_stem("float")
    convert_with_litert_torch(model, image_directory, float_file)
    tool = quantizer.Quantizer(str(float_file), recipe.static_wi8_ai8())
    samples = [
        {"args_0": image.transpose(0, 2, 3, 1).copy()} for image in load_calibration_inputs(model, image_directory)
    ]
    output_path.write_bytes(tool.quantize(tool.calibrate({"serving_default": samples})).quantized_model)


def export_float_onnx(model: Any, output_path: Path) -> Path:
    file = output_path.with_stem("float")
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), file, input_names=["image"], external_data=False)
    return file


def quantize_with_nncf(model: Any, image_directory: Path, output_path: Path) -> None:
    import nncf
    import onnx

    samples = nncf.Dataset([{"image": image} for image in load_calibration_inputs(model, image_directory)])
    onnx.save(
        nncf.quantize(onnx.load(export_float_onnx(model, output_path)), samples, subset_size=CALIBRATION_IMAGE_COUNT),
        output_path,
    )


def quantize_with_onnxruntime(model: Any, image_directory: Path, output_path: Path) -> None:
    """Use ONNX Runtime's fastest settings. Percentile calibration would be more accurate than MinMax, and no faster."""
    from onnxruntime import quantization

    samples = ({"image": image} for image in load_calibration_inputs(model, image_directory))

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Any] | None:
            return next(samples, None)

    prepared = output_path.with_stem("prepared")
    quantization.quant_pre_process(export_float_onnx(model, output_path), prepared)
    quantization.quantize_static(
        prepared,
        output_path,
        Reader(),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        calibrate_method=quantization.CalibrationMethod.MinMax,
    )


ROUTES = {
    "litert-torch": convert_with_litert_torch,
    "ai-edge-quantizer": quantize_with_ai_edge,
    "nncf": quantize_with_nncf,
    "onnxruntime": quantize_with_onnxruntime,
}

if __name__ == "__main__":
    route, name, weights, image_directory, output_path = sys.argv[1:]
    ROUTES[route](timm.create_model(name, checkpoint_path=weights).eval(), Path(image_directory), Path(output_path))
