"""A warm worker never runs code that a new one would not."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import support
from support import parse

MODEL = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")


@pytest.fixture
def answer(run, tmp_path, monkeypatch):
    """What the converter `module:convert` returns."""
    monkeypatch.chdir(tmp_path)
    return lambda module: run(f"{module}:convert", MODEL, {"x": np.ones(1, "f")}).arrays["y"].item()


def write(path, result, imports="import os"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"{imports}\ndef convert(model, feeds):\n    return [[{result}]]\n", encoding="utf-8")
    return path


def test_an_unchanged_converter_keeps_its_worker(answer, tmp_path):
    write(tmp_path / "steady.py", "os.getpid()")
    answer("steady")  # this worker may be older than the file
    assert answer("steady") == answer("steady")


def test_a_file_with_an_older_date(answer, tmp_path):
    os.utime(older := write(tmp_path / "older.txt", 2), (1e9, 1e9))
    write(tmp_path / "replaced.py", 1)
    assert [answer("replaced"), answer("replaced")] == [1, 1]
    shutil.copy2(older, tmp_path / "replaced.py")
    assert answer("replaced") == 2


def test_the_same_name_in_another_folder(answer, tmp_path, monkeypatch):
    folders = [write(tmp_path / str(number) / "namesake.py", number).parent for number in (1, 2)]
    for number in (1, 1, 2, 1):
        monkeypatch.chdir(folders[number - 1])
        assert answer("namesake") == number


@pytest.mark.skipif(sys.platform == "win32", reason="a loaded library cannot be replaced")
def test_a_rebuilt_shared_library(answer, tmp_path):
    compiler = shutil.which("cc") or support.missing("needs a C compiler")
    write(tmp_path / "native.py", "kernel.value()", "import ctypes\nkernel = ctypes.CDLL('./kernel.so')")
    for value in (1, 2):
        source = f"int value(void) {{ return {value}; }}".encode()
        subprocess.run(
            [compiler, "-shared", "-fPIC", "-xc", "-", "-o", "kernel.so"], input=source, check=True
        )
        assert [answer("native"), answer("native")] == [value, value]
