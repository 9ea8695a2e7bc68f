"""Run MediaPipe's image classifier, in its own environment: peer_mediapipe.py MODEL PIXELS.npy IMAGE..."""

import json
import sys

import mediapipe
import numpy as np
from mediapipe.tasks.python.vision import ImageClassifier
from PIL import Image


def classify_images(model: str, pixels_path: str, *image_paths: str) -> dict:
    """Return the top label and score for each crop in `pixels_path` and each uncropped image in `image_paths`."""
    try:
        classifier = ImageClassifier.create_from_model_path(model)
    except (ValueError, RuntimeError, NotImplementedError) as error:
        return {"rejected": str(error).splitlines()[0]}

    def get_top_prediction(rgb: np.ndarray) -> tuple[str, float]:
        result = classifier.classify(mediapipe.Image(mediapipe.ImageFormat.SRGB, rgb))
        category = result.classifications[0].categories[0]
        return category.category_name, category.score

    with classifier:
        uncropped = [get_top_prediction(np.array(Image.open(path).convert("RGB"))) for path in image_paths]
        return {"cropped": list(map(get_top_prediction, np.load(pixels_path))), "uncropped": uncropped}


if __name__ == "__main__":
    print(json.dumps({"version": f"mediapipe {mediapipe.__version__}", **classify_images(*sys.argv[1:])}))
