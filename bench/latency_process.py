"""The process that `bench.latency` times. It imports only what its backend needs, and prints its timings as JSON."""

import csv
import importlib
import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any


def load_predictor(backend: str, model_directory: str, thread_count: int) -> Any:
    if backend == "engine":  # torch's default thread count is the same as in the parent process.
        return importlib.import_module("muap_fast").load(model_directory)
    sys.path.insert(0, model_directory)
    script = importlib.import_module("predict")
    session_options = script.onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = thread_count
    return script.Predictor(sess_options=session_options)


def main(backend: str, model_directory: str, table_path: str, thread_count: str) -> None:
    predictor = load_predictor(backend, model_directory, int(thread_count))
    time_by_event = {"loaded": time.time()}
    latencies_by_case = defaultdict(list)
    probabilities = []
    for row in csv.DictReader(Path(table_path).read_text().splitlines()):
        text = row["text"]
        image = Path(table_path).with_name(row["image"]).read_bytes()
        for texts, images in (([text], [image]), ([None], [image]), ([text], [None])):
            start_time = time.perf_counter()
            (prediction,) = predictor.predict(texts, images)
            latencies_by_case[prediction["case"].replace("_", " ")].append(time.perf_counter() - start_time)
            time_by_event.setdefault("first answer", time.time())
            probabilities.append([prediction[f"p_{label}"] for label in predictor.labels])
    print(json.dumps({"times": time_by_event, "latencies": latencies_by_case, "probabilities": probabilities}))


if __name__ == "__main__":
    main(*sys.argv[1:])
