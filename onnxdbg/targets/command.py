"""A program as the converter: a vendor's tool, or a script that pushes the model to a board."""

from __future__ import annotations

import functools
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.targets import options as option_checks
from onnxdbg.targets.log import run_program
from onnxdbg.targets.prepare import (
    fix_shapes,
    fix_shapes_with_note,
    fixing,
    in_order_of,
    script_around,
    tensor_inputs,
)
from onnxdbg.worker.code import is_local_path, to_fill_in
from onnxdbg.worker.execution import Converted, Job, lost_device, output_dtypes
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    import onnx

_EXAMPLE = '["./run.sh", "{model}", "{inputs}", "{outputs}"]'
_UNAVAILABLE = 69  # EX_UNAVAILABLE, by which a script says that its device is gone
_NOT_STARTED = (126, 127)  # from a shell
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
# What ssh, scp and adb say. Their exit statuses, 255 and 1, are also those of any tool that refuses a model.
_LOST = re.compile(
    r"^(?:ssh|scp|client_loop|\w+_exchange_identification): .*(?:connect|resolve|Broken pipe).*"
    r"|^(?:Shared connection|Connection) to \S+ closed by remote host.*|^Connection (?:closed|reset) by \S+ port.*"
    r"|^Timeout, server \S+ not responding.*|^lost connection.*|^.*Permission denied \((?:publickey|password).*"
    r"|^(?:adb: )?(?:error: )?(?:failed to get feature set: )?"
    r"(?:no devices/emulators found|device (?:'.*' not found|offline|unauthorized)).*|^(?:adb: )?error: closed.*",
    re.MULTILINE | re.IGNORECASE,
)
_LAST_LINES, _MOST_CHARACTERS = 5, 2000
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=")  # as for env
_CREDENTIAL = re.compile(
    r"--?[\w-]*(?:token|secret|passw(?:or)?d|passphrase|pwd?|key|auth|credentials?)(?:=|$)", re.IGNORECASE
)
_PASSWORD_OPTIONS = {"sshpass": "-p", "curl": "-u"}  # too short to tell from another program's
_LOGIN = re.compile(r"://[^/\s]*@|\bBearer\s")
_LEAST_SECRET_CHARACTERS = 8


class Command(Target):
    """Runs a program for each conversion, with no shell.

    In `arguments`, `{model}` becomes an .onnx file, `{inputs}` an .npz to read and `{outputs}` an .npz to write,
    both by tensor name. With `dynamic=False`, the model's shapes are fixed from the inputs. The other keywords
    are a Target's statements; a command that lacks `{model}` or `{inputs}` runs only the whole model.
    """

    name = "command"
    converts_once = False  # the program converts and runs in one go

    def __init__(
        self,
        arguments: Sequence[str],
        *,
        dynamic: bool | None = True,
        precision: str = "float32",
        narrows: Mapping[str, str] | None = None,
        whole_model_only: bool = False,
        one_at_a_time: bool = True,
        python: option_checks.Interpreter = None,
    ) -> None:
        super().__init__(python)
        self.arguments = option_checks.arguments("arguments", arguments, _EXAMPLE)
        named = set(re.findall(r"\{(\w+)\}", " ".join(self.arguments)))
        if "outputs" not in named:
            raise OnnxdbgError(
                f"The command {self.arguments} is not told where to write its results. "
                f"Put {{outputs}} among its arguments, as in {_EXAMPLE}."
            )
        self.folder = str(Path.cwd())
        self.dynamic = option_checks.dynamic(dynamic)
        self.precision, self.narrows = precision, narrows or {}
        self.whole_model_only = (
            option_checks.flag("whole_model_only", whole_model_only) or not {"model", "inputs"} <= named
        )
        self.one_at_a_time = option_checks.flag("one_at_a_time", one_at_a_time)

    def load(self) -> dict[str, Any]:
        program = self.arguments[0]
        if not shutil.which(program if Path(program).name == program else str(Path(self.folder, program))):
            raise OnnxdbgError(
                f"The program {program!r} was not found on PATH or in {self.folder}, or is not executable. "
                f"Give its path, such as ./{Path(program).name}, or put its interpreter first. "
                f"Each argument is one item of the list, as in {_EXAMPLE}."
            )
        return {}

    def convert(self, job: Job) -> Converted:
        feeds = tensor_inputs(job, "A command")
        if not self.dynamic:
            fix_shapes_with_note(job, "the command")
        return in_order_of(
            feeds,
            functools.partial(
                self._call, convert(job.model, self.arguments, self.folder, job.scratch, job.enter)
            ),
        )

    def _call(self, run: Converted, feeds: dict[str, Any]) -> Any:
        try:
            return run(feeds)
        except subprocess.CalledProcessError as error:
            raise self._failure(error.returncode, error.output) from None
        except (FileNotFoundError, PermissionError) as error:  # as when a script's own interpreter is missing
            raise OnnxdbgError(
                f"Cannot start {self.arguments[0]!r}: {error.strerror}. Try it in a terminal."
            ) from None

    def code(self, model: onnx.ModelProto | None = None) -> str:
        arguments, left_out = [], {}
        for at, argument in enumerate(self.arguments):
            shown = _public_start(argument, self.arguments[:at])
            if shown != argument:
                left_out[f"argument_{at}"] = f"str, the value of {shown or 'this argument'}"
            arguments.append(repr(argument) if shown == argument else f"{shown!r} + argument_{at}")
        helpers: list[Any] = [output_dtypes, read_outputs, run_program, run_command]
        options = f"[{', '.join(arguments)}], {self.folder!r}, None"
        first = fixing(fix_shapes, self, model)
        return script_around(
            convert, model, to_fill_in(left_out), options, first=first, helpers=helpers, narrows=self.narrows
        )

    def _failure(self, status: int, printed: str) -> Exception:
        last = (
            " ".join(printed.strip().splitlines()[-_LAST_LINES:])[-_MOST_CHARACTERS:] or "it printed nothing"
        )
        if (lost := _LOST.search(printed)) or status == _UNAVAILABLE:
            return lost_device(self.name, lost[0].strip() if lost else last)
        if status in _NOT_STARTED:
            return OnnxdbgError(f"The command {self.arguments[0]!r} lacks a program that it needs: {last}")
        if sys.platform != "win32" and status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return MemoryError()
        for crash in _CRASHES:
            if status in (-crash, 128 + crash):  # the second is how a shell passes it on
                return ChildProcessError(f"the command died with {crash.name}: {last}")
        return RuntimeError(f"the command ended with status {status}: {last}")


def _public_start(argument: str, before: Sequence[str]) -> str:
    """As much of an argument as a reproducer may show: not a variable's value, nor what looks like a credential."""
    if re.search(r"\{(?:model|inputs|outputs)\}$", argument) and " " not in argument:
        return argument
    if named := _VARIABLE.match(argument) or _CREDENTIAL.match(argument):
        return named[0]
    previous = before[-1] if before else ""
    for option in filter(None, (_PASSWORD_OPTIONS.get(Path(each).stem) for each in before)):
        if option == previous or argument.startswith(option):
            return "" if option == previous else option
    values = [each for each in os.environ.values() if len(each) >= _LEAST_SECRET_CHARACTERS]
    is_inherited = not is_local_path(argument) and any(
        each in argument for each in values if not Path(each).is_absolute()
    )
    follows_option = _CREDENTIAL.fullmatch(previous) and not is_local_path(argument)
    return "" if is_inherited or follows_option or _LOGIN.search(argument) else argument


def convert(
    model: Any, arguments: list[str], cwd: str, scratch: Any, enter: Callable[[str], None]
) -> Converted:
    return lambda feeds: run_command(model, feeds, arguments, cwd, scratch)


def run_command(model: Any, feeds: dict[str, Any], arguments: list[str], cwd: str, scratch: Any) -> list[Any]:
    import re
    import subprocess
    import tempfile
    import zipfile
    from pathlib import Path

    import numpy as np
    import onnx

    with tempfile.TemporaryDirectory(prefix="onnxdbg-", dir=scratch) as folder:
        files = {"model": "model.onnx", "inputs": "inputs.npz", "outputs": "outputs.npz"}
        files = {key: str(Path(folder, name)) for key, name in files.items()}
        is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > 1900 << 20
        onnx.save(model, files["model"], save_as_external_data=is_large, location="model.onnx.data")
        with zipfile.ZipFile(
            files["inputs"], "w"
        ) as archive:  # numpy.savez cannot take an input named "file"
            for name, value in feeds.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, value.astype(str) if value.dtype == object else value)
        command = [
            re.sub(r"\{(model|inputs|outputs)\}", lambda key: files[key[1]], each) for each in arguments
        ]
        status, printed = run_program(command, {"cwd": cwd}, None)
        print(printed, end="")
        if status:
            raise subprocess.CalledProcessError(status, command[0], printed)
        if not Path(files["outputs"]).exists():
            raise subprocess.CalledProcessError(0, command[0], f"{printed}\nIt did not write {{outputs}}.")
        return read_outputs(files["outputs"], model)


def read_outputs(path: str, model: Any) -> list[Any]:
    import zipfile

    import numpy as np

    if not zipfile.is_zipfile(path):
        raise ValueError(
            "the command's {outputs} is no .npz file, or is cut short; write it with numpy.savez"
        )
    names = [output.name for output in model.graph.output]
    with np.load(path, allow_pickle=False) as archive:
        if missing := [name for name in names if name not in archive.files]:
            names = [f"arr_{at}" for at in range(len(names))]
            if archive.files != names:
                raise ValueError(
                    f"the command's {{outputs}} lacks {missing[0]!r}; it has {archive.files[:8]}"
                )
        outputs = [archive[name] for name in names]
    # An .npz holds bfloat16 and its like as bare bytes.
    return [
        y.view(dtype) if y.dtype.kind == "V" else y
        for y, dtype in zip(outputs, output_dtypes(model), strict=True)
    ]
