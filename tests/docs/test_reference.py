"""The manual builds, and every public call and command in it has an example."""

import inspect
import re
import shlex
import subprocess
import sys

import pytest

import ckpd_fast
from bench.pages import ROOT, commands
from ckpd_fast import extend, ops

PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (ckpd_fast, ops, extend)
    for name in module.__all__
    if not inspect.ismodule(value := getattr(module, name))
}
METHODS = {
    f"ckpd_fast.Learner.{name}": method
    for name, method in inspect.getmembers(ckpd_fast.Learner, inspect.isroutine)
    if not name.startswith("_")
}


@pytest.mark.parametrize("name", PUBLIC | METHODS)
def test_each_public_call_has_an_example(name):
    assert re.search(r"^Examples?:\n+ +\S", inspect.getdoc((PUBLIC | METHODS)[name]) or "", re.M)


@pytest.mark.parametrize("name", commands.commands())
def test_each_command_has_an_example_with_flags_that_exist(name):
    command = commands.commands()[name]
    flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    lines = [shlex.split(line, comments=True) for line in commands.parts(command)[1].replace("\\\n", "").splitlines()]
    calls = [words for words in lines if words[:2] == ["ckpd", name]]
    assert calls and {word.partition("=")[0] for words in calls for word in words if word.startswith("--")} <= flags


def test_the_site_builds_with_no_broken_link_and_holds_every_public_name(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "reference.html").read_text(encoding="utf-8")
    assert [name for name in PUBLIC | METHODS if f'id="{name}"' not in page] == []
