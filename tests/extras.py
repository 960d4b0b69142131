"""An interpreter that has only what `pip install "onnxdbg[extras]"` and a Jupyter kernel bring.

It is a real virtual environment whose packages are links to those installed here, so it costs no download. The
workers that a kernel starts in it see no more than the kernel does.
"""

import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def python_with_only(extras, folder):
    """Raises PackageNotFoundError where a package of those extras is not installed here."""
    venv.create(folder, symlinks=sys.platform != "win32")
    there = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
    for distribution in _needed(f"onnxdbg[{','.join(extras)}]", "ipykernel"):
        for file in distribution.files:
            if file.parts[0] != "..":
                source, link = distribution.locate_file(file.parts[0]), Path(there["purelib"], file.parts[0])
            elif file.parent.name == Path(there["scripts"]).name:
                source, link = distribution.locate_file(file), Path(there["scripts"], file.name)
            else:
                continue
            if not link.is_symlink():
                link.symlink_to(source, target_is_directory=source.is_dir())
    Path(there["purelib"], "onnxdbg.pth").write_text(str(ROOT), encoding="utf-8")
    return str(Path(there["scripts"], "python.exe" if sys.platform == "win32" else "python"))


def _needed(*requirements):
    waiting, seen = list(map(Requirement, requirements)), set()
    for requirement in waiting:
        name = canonicalize_name(requirement.name)
        for extra in {(name, extra) for extra in ("", *requirement.extras)} - seen:
            seen.add(extra)
            listed = map(Requirement, _requires(*extra))
            waiting += [one for one in listed if not one.marker or one.marker.evaluate({"extra": extra[1]})]
    return [metadata.distribution(name) for name, extra in seen if not extra and name != "onnxdbg"]


def _requires(name, extra):
    if name != "onnxdbg":
        return metadata.requires(name) or []
    return PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
