"""The short script that an owner would write: a frozen DINOv2 at 224 px, and scikit-learn's LDA.

`bench/photos.py` runs it beside ours. It reads a job file of image paths and labels, and uses nothing of ckpd_fast.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from transformers import AutoImageProcessor, AutoModel

# On a CPU a small batch's activations stay in the caches.
BATCH = 4


@torch.inference_mode()
def embed(model, processor, pairs):
    rows = []
    for first in range(0, len(pairs), BATCH):
        images = [Image.open(path).convert("RGB") for path, _ in pairs[first : first + BATCH]]
        tokens = model(**processor(images, return_tensors="pt")).last_hidden_state
        rows.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    return torch.cat(rows).numpy(), np.array([label for _, label in pairs])


def main(job, out):
    name = job["settings"]["model"]
    model, processor = AutoModel.from_pretrained(name).eval(), AutoImageProcessor.from_pretrained(name)
    features, labels = embed(model, processor, [pair for session in job["sessions"] for pair in session])
    classes = len(set(labels))
    lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto", priors=np.full(classes, 1 / classes))
    lda.fit(features, labels)
    taught = {"teaching_seconds": time.process_time()}
    held_out, truth = embed(model, processor, job["held_out"])
    right = lda.predict(held_out) == truth
    base = np.isin(truth, [label for _, label in job["sessions"][0]])
    shares = {"accuracy": right, "base_accuracy": right[base], "novel_accuracy": right[~base]}
    out.write_text(json.dumps({name: 100 * float(rows.mean()) for name, rows in shares.items()} | taught))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2]))
