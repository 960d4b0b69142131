"""A program that follows a release keeps working. released.json lists what its user docs show."""

import dataclasses
import inspect
import json
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
from support import parse

import onnxdbg
from onnxdbg import cli

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text("utf-8"))


@pytest.mark.parametrize(("module", "names"), RELEASED["names"].items())
def test_names(module, names):
    found = pkgutil.resolve_name(module)
    assert set(names) <= set(found.__all__)
    assert all(hasattr(found, name) for name in found.__all__)


@pytest.mark.parametrize(("name", "members"), RELEASED["members"].items())
def test_members(name, members):
    record = pkgutil.resolve_name(name)
    assert set(members) <= {*dir(record), *(field.name for field in dataclasses.fields(record))}


@pytest.mark.parametrize(("name", "released"), RELEASED["arguments"].items())
def test_arguments_keep_their_names_places_and_defaults(name, released):
    now = {k: p for k, p in inspect.signature(pkgutil.resolve_name(name)).parameters.items() if k != "self"}
    for place, (argument, kind, *default) in enumerate(released):
        parameter = now[argument]
        assert parameter.kind.name == kind
        assert kind != "POSITIONAL_OR_KEYWORD" or list(now)[place] == argument
        assert not default or [repr(parameter.default)] == default
    added = [p for key, p in now.items() if key not in {argument for argument, *_ in released}]
    assert all(p.default is not p.empty or p.kind.name.startswith("VAR") for p in added)


@pytest.mark.parametrize(("command", "flags"), RELEASED["flags"].items())
def test_flags(command, flags, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    assert set(flags) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_json_keys():
    model = parse("g (float[8] x) => (float[8] y) {a=Exp(x) y=Sin(a)}")
    half = parse("g (float[8] x) => (float[8] y) {h=Cast<to=10>(x) a=Exp(h) c=Cos(a) y=Cast<to=1>(c)}")
    data = onnxdbg.diff(model, np.linspace(0.1, 1, 8, dtype="f4"), converted=half).to_dict()
    found = {key: value[0] for key, value in data.items() if isinstance(value, list) and value}
    found |= {"report": data, "target": data["target"]}
    assert data["format"] == 1
    assert all(set(keys) <= set(found[part]) for part, keys in RELEASED["keys"].items())
