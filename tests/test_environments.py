import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import onnxdbg
from onnxdbg.worker import environments


def write_wheel(folder, name, version):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"version = {version!r}\n")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The real uv, with a folder of tiny wheels as its only index."""
    wheels = tmp_path / "wheels"
    wheels.mkdir()
    for name in ("converter", "numpy", "onnx"):
        for version in ("1.0", "2.0"):
            write_wheel(wheels, name, version)
    for version in ("0.6.0", "0.7.0"):
        write_wheel(wheels, "ml_dtypes", version)
    settings = f"no-index = true\noffline = true\nfind-links = [{wheels.as_posix()!r}]\n"
    (tmp_path / "uv.toml").write_text(settings, encoding="utf-8")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("ONNXDBG_CACHE", str(tmp_path / "my cache"))
    return tmp_path / "my cache"


def installed(python):
    code = "from importlib.metadata import version; print(*map(version, ['converter', 'numpy', 'onnx']))"
    return subprocess.check_output([python, "-c", code], encoding="utf-8").split()


@pytest.mark.parametrize(("named", "release"), [((), "0.6.0"), (("ML_dtypes==0.7.0",), "0.7.0")])
def test_the_slow_release_of_ml_dtypes_is_installed_only_on_request(named, release):
    command = [onnxdbg.env(*named), "-c", "import ml_dtypes; print(ml_dtypes.version)"]
    assert subprocess.check_output(command, encoding="utf-8").strip() == release


def test_an_environment_is_made_once_with_what_a_worker_needs(cache, monkeypatch):
    python = onnxdbg.env("converter==1.0", "NumPy<2")
    assert Path(python).is_relative_to(cache)
    assert installed(python) == ["1.0", "1.0", "2.0"]
    assert onnxdbg.env("converter==2.0") != python
    monkeypatch.delattr(environments, "_create")
    assert onnxdbg.env("NumPy<2", "converter==1.0") == python


def test_callers_at_the_same_time_all_get_a_whole_environment():
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: installed(onnxdbg.env("converter")), range(3)))
    assert found == [["2.0"] * 3] * 3


def test_a_half_made_environment_is_made_again():
    folder = Path(onnxdbg.env("converter")).parent.parent
    (folder / environments.READY).unlink()
    shutil.rmtree(folder / ("Lib" if sys.platform == "win32" else "lib"))
    assert installed(onnxdbg.env("converter")) == ["2.0"] * 3


def test_a_failure_gives_the_cause_and_leaves_no_environment(cache):
    with pytest.raises(onnxdbg.OnnxdbgError, match=r"(?s)Cannot install converter==3\.0.*uv said.*converter"):
        onnxdbg.env("converter==3.0")
    assert not [path for path in (cache / "envs").iterdir() if path.is_dir()]


@pytest.mark.parametrize("requirement", ["--no-deps", " -r list.txt", "", "a\n--no-deps", ["converter"], 3])
def test_only_requirements_are_taken(cache, requirement):
    with pytest.raises(onnxdbg.OnnxdbgError, match="is not a requirement"):
        onnxdbg.env(requirement)
    assert not cache.exists()


@pytest.mark.parametrize(
    ("version", "cause"),
    [(3.10, "must be a string"), ("--help", "must be"), ("3.8", "or later"), ("3.99", "not found")],
)
def test_bad_python_versions(version, cause):
    with pytest.raises(onnxdbg.OnnxdbgError, match=cause):
        onnxdbg.env(python_version=version)


def test_pyenv_versions_are_found(tmp_path, monkeypatch):
    for version in ("3.10.9", "3.10.13", "3.100.1"):
        (tmp_path / "versions" / version / "bin").mkdir(parents=True)
        (tmp_path / "versions" / version / "bin" / "python").touch()
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path))
    assert environments._find_python("3.10") == str(tmp_path / "versions" / "3.10.13" / "bin" / "python")


@pytest.fixture
def index_by_variables(tmp_path, monkeypatch):
    """With UV_CONFIG_FILE set, uv would look for no project's settings."""
    monkeypatch.delenv("UV_CONFIG_FILE")
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path / "wheels"))
    (tmp_path / "index").mkdir()
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        monkeypatch.setenv(name, (tmp_path / "index").as_uri())
    for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("requirement", ["converter==1.0", "converter"])
def test_the_project_in_the_current_folder_changes_no_release(
    requirement, index_by_variables, tmp_path, monkeypatch
):
    (project := tmp_path / "project").mkdir()
    overrides = '[tool.uv]\noverride-dependencies = ["converter==2.0", "onnx==1.0"]\n'
    (project / "pyproject.toml").write_text(overrides, encoding="utf-8")
    monkeypatch.chdir(project)
    assert installed(onnxdbg.env(requirement)) == ["1.0" if "==" in requirement else "2.0", "2.0", "2.0"]


def test_the_users_own_override_is_refused_and_not_cached(cache, tmp_path):
    with (tmp_path / "uv.toml").open("a", encoding="utf-8") as settings:
        settings.write('override-dependencies = ["converter==2.0"]\n')
    with pytest.raises(onnxdbg.OnnxdbgError, match=r"converter 2\.0 in place of converter==1\.0"):
        onnxdbg.env("converter==1.0")
    assert not [path for path in (cache / "envs").iterdir() if path.is_dir()]


def test_a_cached_environment_with_another_release_is_made_again():
    python = onnxdbg.env("converter==1.0")
    environments._uv(["pip", "install", "--python", python, "converter==2.0"], "")
    assert installed(python)[0] == "2.0"
    assert installed(onnxdbg.env("converter==1.0"))[0] == "1.0"


def test_pythonpath_comes_after_the_environments_own_packages(tmp_path, monkeypatch):
    python = onnxdbg.env("converter==1.0")
    for name in ("converter", "built_from_source"):
        (tmp_path / f"{name}.py").write_text("version = 'local'\n", encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import converter, built_from_source as b; print(converter.version, b.version)"
    printed = subprocess.check_output([python, "-c", code], env=environments.variables_for(python), text=True)
    assert printed.split() == ["1.0", "local"]
