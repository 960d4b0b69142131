import signal

import pytest

from onnxdbg.cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `onnxdbg ...` in this process, whose workers are warm, and in a new folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run
