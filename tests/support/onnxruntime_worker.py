"""Runs in onnxruntime's own environment: answers each JSON request line with one JSON line."""

import json
import sys
import time

import numpy as np
import onnxruntime


def run_request(path, columns, repeats=1, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    inputs = {
        item.name: np.array(columns[item.name], object if "string" in item.type else np.float64)
        for item in session.get_inputs()
    }
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        results = session.run(None, inputs)
        seconds.append(time.perf_counter() - start)
    names = [item.name for item in session.get_outputs()]
    outputs = {name: result.tolist() for name, result in zip(names, results, strict=True)}
    return {"outputs": outputs, "seconds": seconds}


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            response = run_request(**json.loads(line))
        except Exception as error:  # noqa: BLE001 - the caller raises it
            response = {"error": str(error)}
        print(json.dumps(response), flush=True)
