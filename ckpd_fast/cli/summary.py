"""What a model folder holds, in sentences. It needs no torch, so `ckpd info` stays quick."""

from collections.abc import Sequence
from pathlib import Path

from ckpd_fast.inference.wording import counted, listed
from ckpd_fast.storage.manifest import Version, read_info, read_manifest


def size(classes: Sequence[str], model: Path) -> str:
    return f"{model} knows {counted(len(classes), 'class', 'classes')}"


def stored_images(model: Path) -> str:
    """Where the training images are, for whoever passes the folder on."""
    manifest, count = read_manifest(model), read_info(model)["stored_images"]
    images = f"{count:,} of the training images"
    if count and not manifest["images"]:
        return f"The weights file holds {images}. The next change to the model moves them to a file of their own."
    if count:
        return (
            f"{model / 'images-*.safetensors'} holds {images}, for later sessions. Leave it out when you pass the "
            "model on: it predicts without them."
        )
    earlier = manifest["previous"] and manifest["previous"]["images"]
    if earlier and (model / earlier).exists():
        return f"Only the version before the last change has training images, in {model / earlier}."
    return "The folder holds no training images, so the model predicts but cannot learn."


def last_change(version: Version) -> str:
    """What sets a version apart from the one before it, other than forgetting."""
    now, before = version["sessions"], version["previous"]["sessions"]
    if now[0]["id"] != before[0]["id"]:
        return "the replacement of the earlier model"
    if sessions := now[len(before) :]:
        names = [name for record in sessions for name in record["new_classes"] + record["extended_classes"]]
        return "the last session" + (f", on {listed(names)}" if names else "")
    edits = [edit.partition(" ")[0] for edit in now[-1].get("edits", ()) if edit not in before[-1].get("edits", ())]
    commands = [f"`{command}`" for command in dict.fromkeys(edits) if command != "forget"]
    return f"the last {' and '.join(commands)}" if commands else "the last change"
