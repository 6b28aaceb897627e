from types import SimpleNamespace

import pytest

from ckpd_fast.cli import main


@pytest.fixture
def ckpd(capsys, monkeypatch, tmp_path):
    """Runs the command line in a scratch folder. Unless it `fails`, it must succeed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert bool(stopped.value.code) == fails, (stopped.value.code, err)
        return SimpleNamespace(out=out, err=err, message=stopped.value.code)

    return run
