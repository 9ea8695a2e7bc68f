"""Compile the Kotlin snippets' preprocessing, run it on a desktop JVM, and compare it with the Python snippets'.

    python benchmarks/kotlin_snippets.py --kotlin BIN_DIRECTORY --images DIRECTORY EXPORT_DIRECTORY ...

The inference code is omitted, since it needs the runtimes' Android libraries.
"""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scoring import Check, create_argument_parser, print_checks

IMAGE_COUNT = 20
BITMAP = """package android.graphics

class Bitmap(private val image: java.awt.image.BufferedImage) {
    val width = image.width
    val height = image.height

    fun getPixels(pixels: IntArray, offset: Int, stride: Int, x: Int, y: Int, width: Int, height: Int) {
        image.getRGB(x, y, width, height, pixels, offset, stride)
    }
}
"""
MAIN = """import android.graphics.Bitmap
import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder

fun main(images: Array<String>) {
    for (image in images) for ((index, preprocess) in listOf(%s).withIndex()) {
        val input = preprocess(Bitmap(javax.imageio.ImageIO.read(File(image))))
        File("$image.$index").writeBytes(ByteArray(input.remaining()).also { input.get(it) })
    }
}
"""


def run_kotlin(kotlin_directory: Path, snippets: list[Path], images: list[Path], work_directory: Path) -> None:
    """Write the input tensor of each of `snippets` for each of `images` to IMAGE.SNIPPET_INDEX."""
    code = MAIN % ", ".join(f"Model{index}::preprocess" for index in range(len(snippets)))
    for index, snippet in enumerate(snippets):
        code += f"class Model{index} {{\ncompanion object{snippet.read_text().split('companion object')[1]}"
    (work_directory / "Main.kt").write_text(code)
    (work_directory / "Bitmap.kt").write_text(BITMAP)
    subprocess.run(
        [kotlin_directory / "kotlinc", *work_directory.glob("*.kt"), "-d", work_directory / "classes"], check=True
    )
    subprocess.run([kotlin_directory / "kotlin", "-cp", work_directory / "classes", "MainKt", *images], check=True)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--kotlin", type=Path, required=True, help="the directory of kotlinc")
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("exports", type=Path, nargs="+")
    arguments = parser.parse_args()
    snippets = [snippet for directory in arguments.exports for snippet in sorted(directory.glob("*/*Model.kt"))]
    sources = [snippets[0].with_name("sample.png"), *sorted(arguments.images.glob("*/*"))[:IMAGE_COUNT]]
    checks = []
    with tempfile.TemporaryDirectory() as work_directory:
        # PNG is lossless, so both decoders produce the same pixels.
        images = [Path(work_directory, f"{index}.png") for index in range(len(sources))]
        for source, image in zip(sources, images, strict=True):
            Image.open(source).convert("RGB").save(image, icc_profile=None)
        run_kotlin(arguments.kotlin, snippets, images, Path(work_directory))
        for index, snippet in enumerate(snippets):
            python_snippet = runpy.run_path(
                str(snippet.with_name(f"run_{snippet.stem.removesuffix('Model').lower()}.py"))
            )
            expected = np.concatenate([python_snippet["preprocess"](image).ravel() for image in images])
            actual = np.concatenate([np.fromfile(f"{image}.{index}", expected.dtype) for image in images])
            pixel_level = 1 / (255 * python_snippet["STD"].min()) if expected.dtype == np.float32 else 1
            errors = np.round(np.abs(actual.astype(float) - expected) / pixel_level)
            note = f"{expected.dtype}; {np.mean(errors == 0):.3%} of the values are equal"
            name = "/".join(snippet.parts[-3:])
            checks.append(Check(name, "max difference, in pixel levels", errors.max(), "at most", 1, note))
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
