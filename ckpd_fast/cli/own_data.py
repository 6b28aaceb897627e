"""The commands that make, change, describe and export a model."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ckpd_fast.cli import console, options


def train(
    folder: options.Folder,
    out: Annotated[Path, Option(metavar="MODEL", help="The model folder to write.")],
    preset: Annotated[
        str, Option(metavar="NAME", help="The recipe: small, base (for a GPU), baseline (no training) or a TOML file.")
    ] = "small",
    seed: options.Seed = None,
    set: options.Set = None,
    device: options.Device = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    tensorboard: options.TensorBoard = None,
    level: options.Level = None,
) -> None:
    """Make a model from the first classes: the base session.

    Example:
        ckpd train photos/first --out model
    """
    from ckpd_fast import runtime, teach
    from ckpd_fast.cli import account
    from ckpd_fast.data.folders import class_folders
    from ckpd_fast.training.request import Request

    settings = options.settings(set, device, {"seed": seed})
    options.check_output("--out", out, folder=True)
    options.check_output("--tensorboard", tensorboard, folder=True)
    with runtime.process_group(settings.get("runtime.device", "auto")):
        with console.watching(tensorboard) as callback:
            request = Request(class_folders(folder, level), callback, resume=resume, source=folder)
            taught = teach.create_model(out, request, preset, settings, overwrite)
        console.say("\n".join(account.of_teaching(taught, out)))


def learn(
    model: options.Model,
    folder: options.Folder,
    set: options.Set = None,
    device: options.Device = None,
    resume: options.Resume = False,
    tensorboard: options.TensorBoard = None,
    extend: Annotated[bool, Option("--extend", help="Let the folder hold more images of known classes too.")] = False,
    out: Annotated[Path | None, Option(metavar="MODEL", help="Write there, and leave the original as it is.")] = None,
    recipe: Annotated[
        str | None, Option(metavar="NAME", help="From now on, learn as this preset or TOML file does.")
    ] = None,
    check: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Held-out images of old classes. Refuse the session if one of them suffers."),
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(metavar="POINTS", help="With --check, the percentage points that a class may lose. The default is 10."),
    ] = None,
    rehearse: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Earlier images of old classes to train on too. They are not stored."),
    ] = None,
    level: options.Level = None,
    trust_labels: options.TrustLabels = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Give up a stopped session, and its checkpoint.")] = False,
) -> None:
    """Add classes from a few images each: one more session.

    Example:
        ckpd learn model photos/new
        ckpd learn model photos/new --check photos/held-out --rehearse photos/first
    """
    from ckpd_fast import runtime, teach
    from ckpd_fast.cli import account
    from ckpd_fast.data.folders import class_folders
    from ckpd_fast.storage.manifest import stored_classes
    from ckpd_fast.training.request import Request

    settings = options.settings(set, device)
    options.check_output("--out", out, folder=True)
    options.check_output("--tensorboard", tensorboard, folder=True)
    with runtime.process_group(settings.get("runtime.device", "auto")):
        known = runtime.on_leader(lambda: stored_classes(model))
        with console.watching(tensorboard) as callback:
            request = Request(
                class_folders(folder, level, known),
                callback,
                resume=resume,
                extend=extend,
                check=class_folders(check, level, known) if check else None,
                max_drop=max_drop,
                rehearse=class_folders(rehearse, level, known) if rehearse else (),
                trust_labels=trust_labels,
                source=folder,
            )
            taught = teach.add_session(model, request, settings, recipe, out, overwrite)
        console.say("\n".join(account.of_teaching(taught, out or model)))


def fit_confidence(
    model: options.Model,
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="Class folders of images that the model was not trained on.")
    ],
    accept: Annotated[
        float, Option(metavar="SHARE", help="The share of known images that should get a label under --unknown.")
    ] = 0.95,
    set: options.Set = None,
    device: options.Device = None,
    trust_labels: options.TrustLabels = False,
) -> None:
    """Fit the probabilities and the unknown threshold to held-out images. No score or label changes.

    Example:
        ckpd fit-confidence model photos/held-out --accept 0.9
    """
    from ckpd_fast import teach
    from ckpd_fast.cli import account
    from ckpd_fast.data.folders import class_folders
    from ckpd_fast.inference.held_out import HeldOutFit
    from ckpd_fast.storage.manifest import stored_classes

    settings = {"runtime.device": "auto"} | options.settings(set, device)
    with console.watching() as callback:
        fit = HeldOutFit(class_folders(folder, known=stored_classes(model)), accept, trust_labels, callback)
        teach.edit_model(model, fit.applied_to, settings)
    console.say("\n".join(account.of_fit(fit)))


def forget(
    model: options.Model, names: Annotated[list[str], Argument(metavar="CLASS...", help="The classes to remove.")]
) -> None:
    """Remove classes, with their stored images and statistics. This cannot be undone.

    Example:
        ckpd forget model fork jug
    """
    from ckpd_fast import teach
    from ckpd_fast.cli import account
    from ckpd_fast.training import edits

    state = teach.edit_model(model, lambda state: edits.forget(state, names))
    console.say("\n".join(account.of_forgetting(state, names, model)))


def rename(
    model: options.Model,
    old: Annotated[str, Argument(metavar="OLD", help="The class's present name.")],
    new: Annotated[str, Argument(metavar="NEW", help="Its new name.")],
) -> None:
    """Give a class another name.

    Example:
        ckpd rename model mug beaker
    """
    from ckpd_fast import teach
    from ckpd_fast.training import edits

    teach.edit_model(model, lambda state: edits.rename(state, old, new))
    console.say(f"{old} is now {new}")


def undo(model: options.Model) -> None:
    """Bring back the model as it was before its last change. What `forget` removed stays removed.

    Example:
        ckpd undo model
    """
    from ckpd_fast import teach
    from ckpd_fast.cli import summary

    undone, restored = teach.undo(model)
    console.say(f"Undid {summary.last_change(undone)}. {summary.size(restored['classes'], model)}.")


def info(model: options.Model, as_json: options.AsJson = False) -> None:
    """Print a model's classes with their image counts, its sessions, its backbone and its size.

    Example:
        ckpd info model --json
    """
    from ckpd_fast.cli import summary
    from ckpd_fast.storage.manifest import read_info, read_manifest

    facts = read_info(model)
    if as_json:
        print(json.dumps(facts, indent=1))
        return
    print(f"{facts['backbone']} at {facts['image_size']} px, {facts['head']} head, recipe {facts['recipe']}")
    print(f"{len(facts['classes']):,} classes, {facts['bytes'] / 1e6:.1f} MB")
    manifest = read_manifest(model)
    print(summary.stored_images(model))
    if manifest["previous"]:
        print(f"`ckpd undo` would undo {summary.last_change(manifest)}.")
    stored = manifest["sessions"]
    for number, (record, whole) in enumerate(zip(facts["sessions"], stored, strict=False)):
        extended = "".join(f", more of {name}" for name in record["extended_classes"])
        print(f"\nSession {number}: {record['images']} images, {record['steps']} steps{extended}")
        if record["new_classes"] and (fit := whole.get("confidence")):
            print(f"Its probabilities and unknown threshold were fitted to {fit['images']} {fit['source']} images.")
        elif record["new_classes"]:
            print("Its probabilities and unknown threshold are rough estimates; `ckpd fit-confidence` fits them.")
        print("".join(f"{facts['images'][name]:>8}  {name}\n" for name in record["new_classes"]), end="")


def export(
    model: options.Model,
    out: Annotated[Path, Argument(metavar="OUT", help="A new or empty folder.")],
    onnx: Annotated[bool, Option("--onnx", help="Also write the classifier and its confidence as ONNX.")] = False,
) -> None:
    """Write the backbone in its own library's format, and the classifier for use without this package.

    Example:
        ckpd export model exported --onnx
    """
    from ckpd_fast.learner import Learner
    from ckpd_fast.storage.export import check_destination

    options.check_output("OUT", out.parent, folder=True)
    check_destination(out, onnx)
    Learner.load(model, {"runtime.device": "cpu"}).export(out, onnx=onnx)
    console.say(f"wrote {out}")
