"""The package installs from wheels on each platform that the README names."""

import subprocess
from pathlib import Path

import pytest
import support
import uv

PROJECT = Path(__file__).parent.parent / "pyproject.toml"
PLATFORMS = """x86_64-manylinux_2_28 aarch64-manylinux_2_28 x86_64-apple-darwin aarch64-apple-darwin
    x86_64-pc-windows-msvc"""


def resolve(platform, *more):
    options = ["--python-platform", platform, "--python-version", "3.11", "--only-binary", ":all:"]
    command = [uv.find_uv_bin(), "pip", "compile", PROJECT, *options, *more]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    if "Failed to fetch" in done.stderr:
        support.missing(f"needs a package index: {done.stderr}")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("platform", PLATFORMS.split())
def test_every_dependency_has_a_wheel(platform):
    assert "onnxruntime==" in resolve(platform)


def test_colab_keeps_its_ipywidgets(tmp_path):
    (tmp_path / "colab.txt").write_text("ipywidgets==7.7.1")
    assert "ipywidgets==7.7.1" in resolve("x86_64-manylinux_2_28", "--constraint", tmp_path / "colab.txt")
