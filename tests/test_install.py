"""The package as users get it: built from the sdist or from git, and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-cache-dir"]


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    subprocess.run([sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT], check=True)
    return next(folder.iterdir())


def install_and_run(source, hidden, folder, recipe, dataset):
    """The libraries that were built, the backends that a run took, and what it said. No nvcc is in reach."""
    site, packages = folder / "site", folder / "packages"
    options = [f"--config-settings=cmake.define.CMAKE_{language}_COMPILER=NOTFOUND" for language in hidden]
    subprocess.run([*PIP, "--target", site, *options, source], check=True)
    # The dependencies, without the editable install of the checkout.
    packages.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "ckpd_fast" not in path.name:
            (packages / path.name).symlink_to(path)
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{packages}"}
    command = [
        sys.executable,
        "-S",
        site / "bin/ckpd",
        "run",
        recipe,
        "--data",
        dataset,
        "--set=base.steps=2",
        "--out=r",
    ]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert (site / "ckpd_fast/kernels/covariance.py").is_file() and not (site / "kernels").exists()
    if torch.version.cuda:
        code = "from ckpd_fast.ops.cuda import catalogue as k, compiler as c; c.machine_code(k.CHAIN.source(), 80)"
        environment |= {"PATH": "", "XDG_CACHE_HOME": str(folder)}
        subprocess.run([sys.executable, "-S", "-c", code], cwd=folder, env=environment, check=True)
    backends = json.loads((folder / "r/results.json").read_bytes())["backends"]
    return [path.name for path in site.rglob("*.so")], backends["selective_scan_2d"], run.stderr


@pytest.mark.install
def test_from_the_sdist(sdist, tmp_path, recipes, dataset):
    assert install_and_run(sdist, [], tmp_path, recipes["etf"], dataset)[:2] == (["libckpd_cpu.so"], "native")


@pytest.mark.install
@pytest.mark.skipif(not ((ROOT / ".git").exists() and shutil.which("git")), reason="needs a git checkout")
def test_from_a_git_url_with_no_compiler(tmp_path, recipes, dataset):
    libraries, backend, said = install_and_run(f"git+{ROOT.as_uri()}", ["CXX"], tmp_path, recipes["etf"], dataset)
    assert (libraries, backend) == ([], "reference") and said.count("without its native kernels") == 1


def test_importing_is_light_needs_no_triton_and_shadows_nothing():
    code = """if True:
        import sys, torch
        sys.modules["triton"] = None
        import ckpd_fast
        heavy = {"open_clip", "timm", "transformers", "matplotlib", "pydantic", "torch._dynamo"} & set(sys.modules)
        assert not heavy, heavy
        layer = torch.nn.Linear(4, 4)
        ckpd_fast.decompose(layer, ckpd_fast.calibrate(layer, [torch.randn(9, 4)]), 2, 1)
        del sys.modules["triton"]
        import peft, transformers
    """
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_checkout_needs_no_symbolic_links():
    assert not [path for path in (ROOT / "ckpd_fast").rglob("*") if path.is_symlink()]


def test_an_editable_install_does_not_make_the_checkout_part_of_the_package(tmp_path):
    code = "import importlib.util as u; assert u.find_spec('ckpd_fast.kernels') and not u.find_spec('ckpd_fast.tests')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
