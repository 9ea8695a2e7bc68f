import subprocess
import sys
from pathlib import Path

from mobilefit.export.runtimes import write_float_model

# A new process, because LiteRT logs its delegate only once.
SCRIPT = """
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from mobilefit.export.runtimes import open_runtime

def open_and_log(_):
    os.write(2, b"before\\n")
    open_runtime(Path("model.tflite").read_bytes())

with ThreadPoolExecutor(4) as executor:
    list(executor.map(open_and_log, range(40)))
os.write(2, b"end\\n")
"""


def test_threads_that_open_runtimes_lose_no_stderr_output(tiny_network):
    Path("model.tflite").write_bytes(write_float_model(tiny_network.graph))
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert process.stderr.splitlines() == ["before"] * 40 + ["end"]
