"""An owner's job on a `Learner`: learn each session, save after each, then score. `bench/photos.py` runs it."""

import json
import statistics
import sys
import time
from pathlib import Path

import ckpd_fast as ckpd


def scored(learner, held_out, base):
    """Accuracies, and the mean probability of the answers, in percent."""
    answers = learner.predict([path for path, _ in held_out], probability=True)
    right = [(answer.label == label, label in base) for answer, (_, label) in zip(answers, held_out, strict=True)]
    shares = {
        "accuracy": [hit for hit, _ in right],
        "base_accuracy": [hit for hit, is_base in right if is_base],
        "novel_accuracy": [hit for hit, is_base in right if not is_base],
        "probability": [answer.probability for answer in answers],
    }
    return {name: 100 * statistics.fmean(values) for name, values in shares.items() if values}


def main(job, out):
    learner = ckpd.Learner("small", job["settings"])
    for session in job["sessions"]:
        learner.learn([tuple(pair) for pair in session])
        learner.save(out.parent / "model", overwrite=True)
    taught = {"teaching_seconds": time.process_time()} | {
        key: learner.info()[key] for key in ("backbone", "image_size")
    }
    taught |= {key: [record[key] for record in learner.sessions] for key in ("steps", "kept")}
    out.write_text(json.dumps(scored(learner, job["held_out"], learner.sessions[0]["new_classes"]) | taught))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2]))
