"""onnxruntime's builds are separate packages that own the same files, so one overwrites another."""

from __future__ import annotations

import csv
import importlib.util
import shlex
import subprocess
import sys
from pathlib import Path

PLAIN = "onnxruntime"
BUILD_WITH = {
    "CUDAExecutionProvider": "onnxruntime-gpu[cuda,cudnn]",
    "TensorrtExecutionProvider": "onnxruntime-gpu[cuda,cudnn]",
    "OpenVINOExecutionProvider": "onnxruntime-openvino",
    "DmlExecutionProvider": "onnxruntime-directml",
}


def installed_builds() -> dict[str, str]:
    """Package -> release, for each package that has put its files where `import onnxruntime` finds them."""
    spec = importlib.util.find_spec(PLAIN)
    folders = spec.submodule_search_locations if spec else None
    return builds_in(Path(next(iter(folders))).parent) if folders else {}


def builds_in(packages: Path) -> dict[str, str]:
    builds = {}
    for record in sorted(packages.glob("onnxruntime*.dist-info/RECORD")):
        with record.open(encoding="utf-8", newline="") as file:
            if any(row[:1] == [f"{PLAIN}/__init__.py"] for row in csv.reader(file)):
                name, _, release = record.parent.stem.partition("-")
                builds[name.replace("_", "-")] = release
    return builds


def clash(python: str, builds: dict[str, str]) -> str | None:
    """What is wrong and how to mend it, if there is more than one build."""
    if len(builds) < 2:
        return None
    wanted = next(name for name in builds if name != PLAIN)
    pip = f"{subprocess.list2cmdline([python]) if sys.platform == 'win32' else shlex.quote(python)} -m pip"
    return (
        f"{' and '.join(builds)} are both installed in {python}. They own the same files, so the later one has "
        f"replaced the other. Remove both, then install one: `{pip} uninstall -y {' '.join(builds)}`, "
        f"then `{pip} install {wanted}=={builds[wanted]}`."
    )


def how_to_get(provider: str) -> str:
    if provider in BUILD_WITH:
        return (
            f'Give python= the interpreter that has it, or python=onnxdbg.env("{BUILD_WITH[provider]}"). '
            "Do not install that build beside onnxruntime: they own the same files."
        )
    return (
        "Give python= an interpreter whose build has it, give a plugin's file as library=, "
        "or for Qualcomm use the target 'qnn'."
    )
