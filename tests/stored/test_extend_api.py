"""What extensions may rely on. A line leaves `extend.txt` only as one leaves `api.txt`."""

import inspect
from pathlib import Path

from ckpd_fast import extend
from tests.stored.test_api import arguments


def public():
    for name in extend.__all__:
        member = getattr(extend, name)
        if not inspect.isclass(member):
            yield from arguments(name, member)
            continue
        # Only the class's own members: those of nn.Module and tuple are not ours to promise.
        for key, value in (dict.fromkeys(inspect.get_annotations(member)) | dict(vars(member))).items():
            if not key.startswith("_"):
                yield from arguments(f"{name}.{key}", value) if inspect.isfunction(value) else [f"{name}.{key}"]


def test_the_extension_points_are_the_pinned_ones():
    assert set(public()) == set(Path(__file__).with_name("extend.txt").read_text().splitlines())
