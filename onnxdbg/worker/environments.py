"""Cached virtual environments, for running a target in another release of its converter."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError

# onnx imports ml_dtypes, whose 0.7.0 adds a second or more to the start of every worker.
WORKER_NEEDS = {"numpy": "", "onnx": "", "ml-dtypes": "!=0.7.0"}
OLDEST_PYTHON = (3, 10)
READY = "onnxdbg.json"  # written last, so that an interrupted environment is made again
# uv does not read pip's variables, and a private index is often set only through them.
PIP_VARIABLES = {
    "PIP_INDEX_URL": "UV_DEFAULT_INDEX",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "PIP_CERT": "SSL_CERT_FILE",
}
NOT_FOR_UV = ("UV_OVERRIDE", "UV_CONSTRAINT", "UV_EXCLUDE", "UV_PROJECT", "PYTHONPATH", "PYTHONHOME")


def env(*requirements: str, python_version: str | None = None, without: Sequence[str] = ()) -> str:
    """Make, or reuse, a virtual environment with these packages, and return its interpreter for `python=`.

    numpy, onnx and ml-dtypes are added unless they are named. The packages in `without` are left out, although
    others require them. Environments are kept in the user's cache folder, or in the folder that ONNXDBG_CACHE
    names; delete one to have it made afresh.
    """
    return Environment(requirements, python_version, without).make()


@dataclass(frozen=True)
class Environment:
    """The arguments of `env`."""

    requirements: tuple[str, ...]
    python_version: str | None = None
    without: Sequence[str] = ()

    def make(self) -> str:
        import filelock

        folder = self._folder
        try:
            if not self.find():
                folder.parent.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(folder.with_suffix(".lock")):
                    if not self.find():
                        _create(folder, self._python, self._recipe)
        except OSError as error:
            raise OnnxdbgError(
                f"Cannot make an environment in {folder.parent}: {error.strerror}. "
                "Set ONNXDBG_CACHE to a writable folder with free space."
            ) from None
        return str(self._python)

    def find(self) -> str | None:
        """Its interpreter, if it has been made."""
        is_there = all(map(os.path.exists, (self._folder / READY, self._python)))
        is_right = is_there and not _wrong_release(self._folder, self._recipe["requirements"])
        return str(self._python) if is_right else None

    def unless_installed(self, packages: Sequence[str]) -> str | None:
        """Its interpreter, if it has been made and the running one lacks some of these packages."""
        return None if all(map(find_spec, packages)) else self.find()

    @property
    def _recipe(self) -> dict[str, Any]:
        if isinstance(self.without, str) or not all(re.fullmatch(r"[\w.-]+", str(n)) for n in self.without):
            raise OnnxdbgError(
                f'without is a list of packages\' names, such as ["torch"], not {self.without!r}.'
            )
        return {
            "requirements": _complete(self.requirements),
            "python": _check_version(self.python_version),
            "on": [sys.platform, platform.machine()],
            **({"without": sorted(self.without)} if self.without else {}),
        }

    @property
    def _folder(self) -> Path:
        return cache_folder() / "envs" / hashlib.sha256(json.dumps(self._recipe).encode()).hexdigest()[:16]

    @property
    def _python(self) -> Path:
        return self._folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def cache_folder() -> Path:
    """Where all that outlives a process is kept: ONNXDBG_CACHE, or else the user's cache folder."""
    import platformdirs

    folder = os.environ.get("ONNXDBG_CACHE") or platformdirs.user_cache_dir("onnxdbg", appauthor=False)
    return Path(folder).expanduser().absolute()


def is_this_interpreter(python: str) -> bool:
    """The folder tells virtual environments apart, and the file tells python3.10 from python3.11 in one folder."""
    path, own = Path(shutil.which(python) or python).absolute(), Path(sys.executable)
    return path.parent == own.parent and path.resolve() == own.resolve()


def variables_for(python: str) -> dict[str, str]:
    """The environment variables with which another interpreter prefers its own packages to PYTHONPATH's.

    PYTHONPATH stays, in last place, since a converter that was built from source is often found only there.
    """
    variables = dict(os.environ)
    if not is_this_interpreter(python):
        variables.pop("PYTHONHOME", None)
        if variables.get("PYTHONPATH"):
            variables["PYTHONPATH"] = os.pathsep.join([*_own_path(python), variables["PYTHONPATH"]])
    return variables


@functools.cache
def _own_path(python: str) -> list[str]:
    command = [python, "-E", "-c", "import sys; print(ascii(sys.path[1:]))"]
    try:
        printed = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=60
        )
        return list(ast.literal_eval(printed.decode("latin-1").splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, ValueError, SyntaxError, IndexError, TypeError):
        return []  # starting it for real will tell what is wrong


def _complete(requirements: tuple[str, ...]) -> list[str]:
    wanted = set()
    for requirement in requirements:
        text = os.fspath(requirement).strip() if isinstance(requirement, (str, os.PathLike)) else ""
        if not text or text.startswith("-") or not text.isprintable():
            raise OnnxdbgError(
                f"{requirement!r} is not a requirement. Give each as its own argument, such as "
                '"apache-tvm==0.26.0". Options go in environment variables for uv, such as UV_INDEX.'
            )
        is_path = isinstance(requirement, os.PathLike) or text.startswith(".")
        wanted.add(str(Path(text).resolve()) if is_path else text)
    named = {re.split(r"[^\w.-]", text)[0].lower().replace("_", "-") for text in wanted}
    return sorted(wanted | {name + releases for name, releases in WORKER_NEEDS.items() if name not in named})


def _check_version(version: str | None) -> str:
    if version is None:
        return "{}.{}".format(*sys.version_info)
    if not isinstance(version, str) or not re.fullmatch(r"\d+\.\d+(\.\d+)?", version):
        raise OnnxdbgError(f'python_version must be a string such as "3.10", not {version!r}.')
    if tuple(map(int, version.split("."))) < OLDEST_PYTHON:
        raise OnnxdbgError(f'A target needs Python 3.10 or later, not {version}. Try python_version="3.10".')
    return version


def _create(folder: Path, python: Path, recipe: dict[str, Any]) -> None:
    requirements, version = recipe["requirements"], recipe["python"]
    print(f"Installing {', '.join(requirements)} for Python {version}, once...", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    try:
        _uv(
            ["venv", "--no-project", "--python", _find_python(version), str(folder)],
            f"Python {version} was not found and could not be fetched. Install it (with pyenv, conda or "
            "`uv python install`) and put it on PATH.",
        )
        install = ["pip", "install", "--compile-bytecode", "--python", str(python)]
        if without := recipe.get("without"):
            overrides = folder / "overrides.txt"
            overrides.write_text("".join(f"{name}; sys_platform == 'none'\n" for name in without), "utf-8")
            install += ["--override", overrides.as_uri()]  # uv splits a path at its spaces
        _uv(
            [*install, "--", *requirements],
            f"Cannot install {', '.join(requirements)} for Python {version}. Check the names, the releases "
            "and the network, or try another python_version.",
        )
        if wrong := _wrong_release(folder, requirements):
            raise OnnxdbgError(
                f"uv installed {wrong}. Remove the override that causes this from your uv.toml, "
                "or set UV_NO_CONFIG=1."
            )
        (folder / READY).write_text(json.dumps(recipe), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _wrong_release(folder: Path, requirements: list[str]) -> str | None:
    """A package of the environment that is not the release that was asked for, as uv's overrides can bring about."""
    from importlib.metadata import distributions

    from packaging.requirements import InvalidRequirement, Requirement

    path = [
        str(each) for pattern in ("lib/*/site-packages", "Lib/site-packages") for each in folder.glob(pattern)
    ]
    for text in requirements:
        with contextlib.suppress(InvalidRequirement):  # a path
            wanted = Requirement(text)
            for found in () if wanted.marker else distributions(name=wanted.name, path=path):
                if not wanted.specifier.contains(found.version, prereleases=True):
                    return f"{wanted.name} {found.version} in place of {text}"
    return None


def _find_python(version: str) -> str:
    """An interpreter that uv would overlook, or else the version for uv to find or fetch."""
    if f"{platform.python_version()}.".startswith(f"{version}."):
        return sys.executable
    # pyenv's shim for a version that is not selected fails, so uv passes over it.
    versions = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv") / "versions"
    for folder in sorted(versions.glob(f"{version}*"), key=lambda f: (len(f.name), f.name), reverse=True):
        if re.fullmatch(rf"{re.escape(version)}(\.\d+)?", folder.name):
            for python in (folder / "bin" / "python", folder / "python.exe"):
                if python.exists():
                    return str(python)
    return version


def _uv(arguments: list[str], failure: str) -> None:
    import uv

    inherited = {ours: os.environ[pips] for pips, ours in PIP_VARIABLES.items() if os.environ.get(pips)}
    if "UV_INDEX_URL" in os.environ:
        inherited.pop("UV_DEFAULT_INDEX", None)
    variables = {
        name: value for name, value in (inherited | dict(os.environ)).items() if name not in NOT_FOR_UV
    }
    # An empty project, since the settings of the one in the current folder would change what is installed.
    with tempfile.TemporaryDirectory() as project:
        done = subprocess.run(
            [uv.find_uv_bin(), "--quiet", "--color", "never", "--project", project, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=variables,
        )
    if done.returncode:
        raise OnnxdbgError(f"{failure} uv said:\n{done.stderr.strip()[-1500:]}")
