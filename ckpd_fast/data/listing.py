"""Which files in a folder are images, and whether its folders can be classes."""

import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from ckpd_fast import limits

# These need a Pillow plug-in. They are listed so that such photos are read or refused by name, never passed over.
_PLUG_INS = {".heic", ".heif", ".hif", ".avif", ".jxl"}
# Pillow knows these too, but they are icons, documents, films or data, which lie beside pictures without being any.
_NOT_PICTURES = {"ICO", "ICNS", "CUR", "EPS", "WMF", "MPEG", "HDF5", "GRIB", "BUFR", "IPTC"}
# What operating systems and network drives keep beside a user's folders, in lower case. A class may be called "#".
_SYSTEM_FOLDERS = {"__macosx", "network trash folder", "temporary items", "lost+found", "__pycache__", "_vti_cnf"}
_SYSTEM_FOLDERS |= {"$recycle.bin", "recycler", "system volume information", "found.000", "dfsrprivate", "~snapshot"}
_SYSTEM_FOLDERS |= {"#recycle", "#snapshot", "@eadir", "@tmp", "@sharebin", "@synoresource", "@synologydrive"}
_SYSTEM_FOLDERS |= {"@recycle", "@recently-snapshot", "@__thumb", "@transcode"}
# Notes, labels and what programs leave beside pictures. Any other file may be a picture that cannot be read.
_SIDE_FILES = {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".xmp", ".aae", ".db", ".ini", ".ico"}
_SIDE_FILES |= {".py", ".ipynb", ".html", ".log"}
_PART = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")


def normal(text: str) -> str:
    """macOS stores an accent apart from its letter; other systems do not. Both are one name."""
    return unicodedata.normalize("NFC", text)


def entries(folder: Path) -> Iterator[Path]:
    names = (path.name for path in folder.iterdir())
    visible = (name for name in names if not name.startswith(".") and name.lower() not in _SYSTEM_FOLDERS)
    return (folder / name for name in sorted(visible, key=normal))


def image_suffixes() -> set[str]:
    formats = Image.registered_extensions()
    return (
        _PLUG_INS
        | {".mpo"}
        | {suffix for suffix, name in formats.items() if name in Image.OPEN and name not in _NOT_PICTURES}
    )


def is_folder(path: Path, suffixes: set[str]) -> bool:
    """Refuses a broken link that may have stood for an image or for a folder of them."""
    if path.is_dir():
        return True
    if (path.suffix.lower() in suffixes or not path.suffix[1:].isalpha()) and not path.exists():
        raise ValueError(f"{path} is a link to {path.readlink()}, which does not exist")
    return False


def leads_back(link: Path) -> bool:
    """Whether this is a link to a folder that holds it. It is then named in a warning."""
    target = link.resolve() if link.is_symlink() else None
    if back := target is not None and any(
        parent.resolve().is_relative_to(target) for parent in link.absolute().parents
    ):
        warnings.warn(f"{link} is a link to a folder that holds it, and is skipped", stacklevel=1)
    return back


def image_files(folder: Path, owners: dict[Path, Path] | None = None) -> Iterator[Path]:
    """All images at any depth, sorted, without hidden files and the ones that operating systems leave.

    A folder that links make reachable twice is read once. `owners` says from which class each one was read.
    Without it, a broken link is left for the reader to name.
    """
    suffixes, seen = image_suffixes(), {} if owners is None else owners

    others: list[Path] = []

    def walk(current: Path, depth: int) -> Iterator[Path]:
        if depth > limits.FOLDER_DEPTH:
            raise ValueError(f"{folder} holds folders that are nested deeper than the limit of {limits.FOLDER_DEPTH}")
        if (real := current.resolve()) in seen:
            if seen[real] != folder:
                raise ValueError(f"through a link, the images of {current} are in both {seen[real]} and {folder}")
            return
        seen[real] = folder
        for path in entries(current):
            if owners is None and path.suffix.lower() in suffixes and not path.is_dir():
                yield path
            elif is_folder(path, suffixes):
                yield from () if leads_back(path) else walk(path, depth + 1)
            elif path.suffix.lower() in suffixes:
                yield path
            elif path.suffix.lower() not in _SIDE_FILES:
                others.append(path)

    yield from walk(folder, 1)
    if others:
        more = f", as are {len(others) - 1:,} more files in {folder}" if others[1:] else ""
        warnings.warn(f"{others[0]} does not have an image suffix, and is skipped{more}", stacklevel=1)


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def _only_nests(folder: Path) -> bool:
    """Whether it has folders, and no images of its own."""
    suffixes = image_suffixes()
    return not any(path.suffix.lower() in suffixes for path in entries(folder)) and bool(_subfolders(folder))


def check_not_parts(root: Path, depth: int = 1) -> None:
    """Refuse a folder whose folders are the parts of a data set, such as `train/` and `val/`, and not its classes.

    A class may be called "train" too, so it takes a second part beside it, or nothing at all.
    """
    folders = _subfolders(root)
    families: dict[str, dict[str, Path]] = {}
    for folder in folders:
        if match := _PART.search(name := folder.name.lower()):
            families.setdefault(name.replace(match[0], "", 1), {})[match[1]] = folder
    for rest, parts in families.items():
        alone, nested = len(parts) == len(folders), [path for path in parts.values() if _only_nests(path)]
        if (len(parts) > 1 and (alone or nested)) or (alone and nested and not rest):
            listed = " and ".join(f"{path.name}/" for path in parts.values())
            wanted = parts.get("train") or next(iter(parts.values()))
            advice = f"pass one of them, such as {wanted}" if nested else "sort the images into a folder for each class"
            raise ValueError(f"{root} holds the parts of a data set, {listed}, and not class folders; {advice}")
    if len(folders) == 1 and depth < limits.FOLDER_DEPTH and not folders[0].is_symlink() and _only_nests(folders[0]):
        check_not_parts(folders[0], depth + 1)
