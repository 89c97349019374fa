import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parents[1]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def sgunet():
    """Run the real command in a process of its own."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "sgunet_plugin", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return run


@pytest.fixture(scope="session")
def refused(sgunet):
    """Run a command that must fail with one line, and return that line."""

    def run(*arguments, **options):
        result = sgunet(*arguments, **options)
        assert result.returncode != 0
        assert len(result.stderr.strip().splitlines()) == 1, result.stderr
        return result.stderr

    return run


@pytest.fixture(scope="session")
def real_data():
    if "SGUNET_DATA" not in os.environ:
        pytest.skip("SGUNET_DATA is not set")
    return Path(os.environ["SGUNET_DATA"])


@pytest.fixture(scope="session")
def as_published(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    with tarfile.open(real_data / "as_published.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "as_published"


@pytest.fixture(scope="session")
def phantom_model():
    """A tiny model file of format version 1, trained on phantoms 1-4 and 6-9. Every release must still open it."""
    return Path(__file__).parent / "fixtures" / "phantom.onnx"


def other_python(name, *installs):
    """SGUNET_NAME_PYTHON, or else that of .venv-NAME, which is made or brought up to date by these pip installs."""
    if (variable := f"SGUNET_{name.upper()}_PYTHON") in os.environ:
        return Path(os.environ[variable])
    if sys.platform != "linux":
        pytest.skip("this environment is made only on Linux")
    python = ROOT / f".venv-{name}" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    for arguments in installs:
        subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)
    return python


@pytest.fixture(scope="session")
def deploy_python():
    return other_python("deploy", ["--editable", f"{ROOT}[deploy]"])


@pytest.fixture(scope="session")
def operator_python():
    return other_python("operator", ["--editable", f"{ROOT}[deploy,train]"])


@pytest.fixture(scope="session")
def label_python():
    return other_python("label", ["--editable", f"{ROOT}[train]"], ["monailabel"], ["pydicom<3", "numpy>=2"])
