"""An owner's job on a `Learner`: learn each session, save after each, then score. `bench/photos.py` runs it."""

import json
import sys
from pathlib import Path

import ckpd_fast as ckpd


def main(job, out):
    learner = ckpd.Learner(job["preset"], job["settings"])
    steps = []
    for session in job["sessions"]:
        steps.append(learner.learn([tuple(pair) for pair in session])["steps"])
        learner.save(out.parent / "model", overwrite=True)
    scored = learner.evaluate([tuple(pair) for pair in job["held_out"]])
    figures = {name: getattr(scored, name) for name in ("accuracy", "base_accuracy", "novel_accuracy")}
    out.write_text(json.dumps(figures | {"steps": steps}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2]))
