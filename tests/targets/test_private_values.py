"""A reproducer has a converter's code and settings, and no value or path that could be private."""

import base64
import dataclasses
import functools
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.reference
import pytest
from support import parse

from onnxdbg.targets import ORT, Command, Evaluator, Target
from onnxdbg.targets.resolve import resolve

MODEL = parse("g (float[2] x) => (float[2] y) { [negate] y = Neg(x) }")
FEEDS = {"x": np.array([1, -2], "f")}
FILES = ["{model}", "{inputs}", "{outputs}"]
SECRETS = ["".join(["opens", "esame"]), 918273645, 0.918273645]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxdbg.worker.code.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setenv("ONNXDBG_CACHE", str(tmp_path / "cache"))


def holders(secret):
    """Converters that hold the secret, each in another way."""
    scope = {"TOKEN": secret}
    exec("def without_source(model, feeds):\n    return TOKEN and [-feeds['x']]", scope)
    nested = {"user": [1, (secret,)]}

    def closure(model, feeds):
        return secret and [-feeds["x"]]

    def default(model, feeds, token=secret):
        return token and [-feeds["x"]]

    def container(model, feeds):
        return nested and [-feeds["x"]]

    @dataclasses.dataclass
    class Client:
        token: object

        def __call__(self, model, feeds):
            return self.token and [-feeds["x"]]

    class Remote(Target):
        def __init__(self):
            self.token = secret

        def convert(self, job):
            return lambda feeds: self.token and [-feeds["x"]]

    client = Client(secret)
    return [
        *(scope["without_source"], closure, default, container, client, client.__call__, Remote()),
        lambda model, feeds: client(model, feeds),
        functools.partial(lambda model, feeds, token: [-feeds["x"]], token=secret),
    ]


def all_bytes(code):
    blocks = re.findall(r'(?:    b"[\w+/=]+"\n)+', code)
    return code.encode() + b"".join(base64.b64decode("".join(re.findall(r'"(.*)"', each))) for each in blocks)


def outputs(code):
    exec(code, scope := {"__name__": "script"})
    return [y.tolist() for y in scope["run"](MODEL, FEEDS)]


@pytest.mark.parametrize("secret", [*SECRETS, np.array([918273645])], ids=["text", "int", "float", "array"])
def test_a_secret_is_left_out_and_the_script_works_once_it_is_filled_in(secret, capsys):
    for converter in holders(secret):
        code = resolve(converter).code(MODEL)
        for private in (SECRETS[0], "918273645", str(Path(__file__).parent)):
            assert private.encode() not in all_bytes(code)
        with pytest.raises(SystemExit, match="2"):
            outputs(code)
        assert "NOT RUN: fill in" in capsys.readouterr().out
        filler = "lambda model, feeds: [-feeds['x']]"
        assert outputs(code.replace(" = ...  #", f" = {filler}  #")) == [[-1, 2]]


def test_a_default_that_the_source_spells_out_is_left_out_too():
    def convert(model, feeds, *, token="sk-51Hx9"):
        return token

    assert "51Hx9" not in resolve(convert).code(MODEL)


def test_settings_need_no_filling_in():
    mode, log, scale, calls = "strict", logging.getLogger("vendor"), np.float32(0.5), 0
    options = {
        "providers": ["CPUExecutionProvider"],
        "skip": ("Softmax", "negate"),
        "limit": 2**31,
        "eps": 1e-8,
    }

    @functools.cache
    def twice():
        return 2

    def convert(model, feeds, dtype=np.dtype("float32"), device="cpu"):  # noqa: B008
        nonlocal calls
        calls += 1
        log.debug("%s", options)
        results = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
        return [(twice() * scale * y).astype(dtype) for y in results if mode == "strict"]

    class Twice(Evaluator):
        code = Target.code

        def run(self, job):
            return [2 * y for y in super().run(job)]

    class Own(Target):
        precision = "float16"

        def run(self, job):
            return Twice()(job.model, job.feeds)

    assert outputs(resolve(convert).code(MODEL)) == [[-1, 2]]
    assert outputs(Own().code(MODEL)) == [[-2, 4]]


def test_a_value_that_is_named_as_shareable_is_written():
    weights = np.array([1.23456, 1])

    def convert(model, feeds):
        return [(weights * feeds["x"]).round()]

    convert.shareable = ["weights"]
    assert outputs(resolve(convert).code(MODEL)) == [[1, -2]]


def test_a_local_path_is_known_only_on_this_machine(tmp_path, monkeypatch):
    (folder := tmp_path / "project alpha").mkdir()
    (folder / "in_house.py").write_text("def convert(model, feeds): ...\n", encoding="utf-8")
    monkeypatch.chdir(folder)
    code = resolve("in_house:convert").code(MODEL)
    others = (
        Command([str(folder / "tool"), f"--in={folder}", *FILES]),
        ORT("Mine", library=folder / "mine.so"),
    )
    assert "alpha" not in code + "".join(target.code(MODEL) for target in others)

    def run_script(**variables):
        command = [sys.executable, "-c", code]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )

    assert run_script().returncode == 0
    elsewhere = run_script(ONNXDBG_CACHE=str(tmp_path / "other"))
    assert (elsewhere.returncode, "put your own path" in elsewhere.stdout) == (2, True)


def test_a_commands_variables_and_credentials_are_left_out(monkeypatch):
    secret = SECRETS[0]
    monkeypatch.setenv("LICENCE", f"{secret}-2")
    private = [
        f"BOARD={secret}",
        f"--api-key={secret}",
        "--token",
        secret,
        f"-l{secret}-2",
        f"ftp://me:{secret}@a",
    ]
    code = Command(["env", *private, "--level=3", *FILES]).code(MODEL)
    for login in (["sshpass", "-p", secret], ["sshpass", f"-p{secret}"], ["curl", "-u", f"me:{secret}"]):
        assert secret not in Command(["env", *login, *FILES]).code(MODEL)
    assert secret not in code and "'--level=3'" in code and "'BOARD=' + argument_1" in code
