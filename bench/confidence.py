"""How well the probabilities, the unknown threshold and the named confusions hold on held-out images.

    python -m bench.confidence CIFAR-100 cifar100/train cifar100/val --classes 10 --sizes 3 5 10 20 50

Every folder that holds images is a class. Each draw picks classes and their training images at random, and held-out
images of the other classes are the unknown ones. The figures are added to `bench/results/whole/confidence.json`.
"""

import argparse
import json
import random
import statistics
import warnings
from collections import defaultdict
from pathlib import Path

import torch

from bench.pages import stored
from bench.store import commit
from ckpd_fast.config.loading import parse_value
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.folders import image_files
from ckpd_fast.inference import answers, confidence
from ckpd_fast.learner import new_state
from ckpd_fast.training.request import Request
from ckpd_fast.training.session import run_session

RESULT = stored.RESULTS / "whole/confidence.json"
LATER_SHOTS = 5


def classes_of(root):
    found = defaultdict(list)
    for path in image_files(root):
        found[path.parent.name].append(Sample(path, path.parent.name, str(path)))
    return found


def measure(train, held_out, size, draw, options):
    """One model: a base session of `size` images a class, and then the sessions `options.later`."""
    chance = random.Random(draw)
    first = chance.sample([name for name in train if len(train[name]) >= size and name in held_out], options.classes)
    rest = [name for name in held_out if name not in first]
    chance.shuffle(rest)
    sessions = [(first, size), *(([rest.pop() for _ in range(count)], LATER_SHOTS) for count in options.later)]
    settings = {key: parse_value(value) for key, _, value in (pair.partition("=") for pair in options.set)}
    state = new_state(options.preset, settings | {"seed": draw})
    for names, count in sessions:
        samples = [sample for name in names for sample in chance.sample(train[name], count)]
        state = run_session(state, Request(samples))

    def scores(samples):
        features = answers.features(state, samples).to(state.device)
        with torch.no_grad():
            return state.classifier.head(features.view(-1, *state.classifier.head.summary_shape)).cpu()

    def some(samples, count):
        return chance.sample(samples, min(count, len(samples)))

    known = [sample for name in state.classes for sample in some(held_out[name], options.held_out)]
    strangers = some([sample for name in rest for sample in held_out[name]], options.unknown)
    return figures(state, known, scores(known), scores(strangers) if strangers else None)


def figures(state, known, scores, strangers):
    """In percent, but for the counts of pairs."""
    fitted, classes = confidence.of(state).cpu(), state.classes
    truth, (probabilities, labelled) = torch.tensor([classes.index(sample.label) for sample in known]), fitted(scores)
    shares = {"accuracy": scores.argmax(1) == truth, "probability": probabilities.amax(1), "labelled": labelled}
    if strangers is not None:
        known_lead, stranger_lead = (s.amax(1) - fitted.thresholds[s.argmax(1)] for s in (scores, strangers))
        shares |= {"unknown labelled": stranger_lead >= 0, "unknown at 95%": stranger_lead >= known_lead.quantile(0.05)}
    given = torch.zeros(len(classes), len(classes)).index_put_((truth, scores.argmax(1)), torch.ones(()), True)
    mostly = (given > given.sum(1, keepdim=True) / 2).fill_diagonal_(False).nonzero().tolist()
    confused = {frozenset((classes[a], classes[b])) for a, b in mostly}
    named = {frozenset((pair["class"], pair["with"])) for record in state.history for pair in record["confusable"]}
    return {key: round(100 * float(value.float().mean()), 2) for key, value in shares.items()} | {
        "held out": len(known),
        "steps": [record["steps"] for record in state.history],
        "pairs named": len(named),
        "pairs confused": len(confused),
        "pairs confused and named": len(confused & named),
    }


def _mean(draws, value, sign=""):
    values = [value(draw) for draw in draws]
    spread = f" ± {statistics.stdev(values):.0f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):{sign}.0f}{spread}"


def table():
    """For the manual."""
    header = ["Images", "Recipe", "Classes × images", "Runs", "Accuracy", "Overconfidence, in points"]
    rows = [
        [
            case["data"],
            ", ".join([case["preset"], *case["set"]]),
            " + ".join([f"{case['classes']} × {case['size']}", *(f"{n} × {LATER_SHOTS}" for n in case["later"])]),
            len(draws := case["draws"]),
            _mean(draws, lambda draw: draw["accuracy"]),
            _mean(draws, lambda draw: draw["probability"] - draw["accuracy"], "+"),
            _mean(draws, lambda draw: draw["labelled"]),
            _mean(draws, lambda draw: draw["unknown labelled"]) if "unknown labelled" in draws[0] else "",
        ]
        for case in stored.read("whole/confidence")
    ]
    return stored.table([*header, "Known, labelled", "Unknown, labelled"], rows, words=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="what the table calls these images")
    parser.add_argument("train", type=Path)
    parser.add_argument("held", type=Path, metavar="held_out")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--classes", type=int, default=10, help="of the base session")
    parser.add_argument("--sizes", type=int, nargs="+", default=[3, 5, 10, 20, 50], help="its images a class")
    parser.add_argument("--later", type=int, nargs="+", default=[], help="the classes of each later session")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--held-out", type=int, default=20, help="scored images a class, at most")
    parser.add_argument("--unknown", type=int, default=200, help="scored images of other classes, at most")
    parser.add_argument("--out", type=Path, default=RESULT)
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    train, held_out = classes_of(options.train), classes_of(options.held)
    for size in options.sizes:
        case = {key: vars(options)[key] for key in ("data", "preset", "set", "classes", "later")} | {"size": size}
        draws = [measure(train, held_out, size, draw, options) for draw in range(options.draws)]
        print(json.dumps(case | {"draws": draws}), flush=True)
        earlier = json.loads(options.out.read_bytes()) if options.out.exists() else []
        cases = [other for other in earlier if other | case != other] + [case | {"commit": commit(), "draws": draws}]
        cases.sort(key=lambda other: [other[key] for key in case])
        options.out.write_text(json.dumps(cases, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
