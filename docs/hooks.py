"""Lets one set of links work both in the repository and on the site that mkdocs builds.

The README and the changelog become pages. So does each file or folder of the repository that a page links to.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[#)])")


def _on_site(target: str) -> str:
    """The site's name for a path in the repository."""
    if target.startswith("docs/"):
        return target.removeprefix("docs/")
    return TOP_PAGES.get(target, f"source/{target}.md")


def _listing(target: str) -> str:
    path = ROOT / target
    if path.is_dir():
        text = "\n".join(sorted(file.relative_to(path).as_posix() for file in path.rglob("*.*")))
    else:
        text = path.read_text(encoding="utf-8")
    return f"# {target}\n\n````{path.suffix[1:]}\n{text}\n````\n"


def on_files(files, config):
    for name, page in TOP_PAGES.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text(encoding="utf-8")))
    linked = set()
    for file in files.documentation_pages():
        folder = "" if file.src_uri in TOP_PAGES.values() else "docs"

        def moved(match, folder=folder):
            linked.add(target := posixpath.normpath(posixpath.join(folder, match[0])))
            return _on_site(target)

        file.content_string = LINK.sub(moved, file.content_string)
    for target in linked:
        # A link to a missing file gets no page, and so fails the build.
        if _on_site(target).startswith("source/") and (ROOT / target).exists():
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _on_site(target), content=_listing(target), inclusion=hidden))
    return files
