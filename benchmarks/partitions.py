"""Count a TFLite file's XNNPACK partitions, undelegated ops and float ops, from LiteRT's node list."""

from dataclasses import dataclass

import numpy as np

from mobilefit.export.runtimes import TfliteRuntime


@dataclass(frozen=True)
class Partitioning:
    partitions: int
    undelegated_ops: int
    float_ops: int


def get_partitioning(content: bytes) -> Partitioning:
    interpreter = TfliteRuntime(content).interpreter
    # The list has the file's original ops, plus a DELEGATE node for each partition.
    nodes = interpreter._get_ops_details()
    partitions = [node for node in nodes if node["op_name"] == "DELEGATE"]
    ops = [node for node in nodes if node["op_name"] != "DELEGATE"]
    producers = {tensor: op for op in ops for tensor in op["outputs"]}
    delegated = set()
    for partition in partitions:
        pending = list(partition["outputs"])
        while pending:
            op = producers.get(tensor := pending.pop())
            if op and tensor not in partition["inputs"] and op["index"] not in delegated:
                delegated.add(op["index"])
                pending += list(op["inputs"])
    float_tensors = {
        details["index"] for details in interpreter.get_tensor_details() if np.issubdtype(details["dtype"], np.floating)
    }
    float_ops = sum(not float_tensors.isdisjoint([*op["inputs"], *op["outputs"]]) for op in ops)
    return Partitioning(len(partitions), len(ops) - len(delegated), float_ops)
