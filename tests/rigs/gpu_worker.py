"""Runs each NAME.tflite argument on LiteRT's GPU accelerator, with the inputs in NAME.inputs.npz.

It writes NAME.outputs.npz. It is a separate process, because the Vulkan driver needs its own libstdc++.
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options


def run_model(path):
    # Without the CPU among the accelerators, compilation fails unless the GPU supports every operator.
    options = Options(hardware_accelerators=HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=True))
    with CompiledModel.from_file(str(path), options=options) as model:
        assert model.is_non_cpu_fully_accelerated()
        signature = model.get_signature_by_index(0)
        key, arrays = signature["key"], np.load(path.with_suffix(".inputs.npz"))
        inputs = {name: model.create_input_buffer_by_name(key, name) for name in signature["inputs"]}
        outputs = {name: model.create_output_buffer_by_name(key, name) for name in signature["outputs"]}
        for name, buffer in inputs.items():
            buffer.write(arrays[name])
        model.run_by_name(key, inputs, outputs)
        results = {
            name: outputs[name].read(int(np.prod(tensor["shape"])), np.dtype(tensor["dtype"])).reshape(tensor["shape"])
            for name, tensor in model.get_output_tensor_details(key).items()
        }
        np.savez(path.with_suffix(".outputs.npz"), **results)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        run_model(Path(argument))
