import ast
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ["envs", "agents", "rewards", "evals", "training"]


def test_the_wheel_holds_every_source_and_config_file(tmp_path):
    for folder in ("toolgym", *FOLDERS):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    packed = zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist()
    expected = {"toolgym/" + file.removeprefix("toolgym/") for file in files}
    assert {name for name in packed if ".dist-info" not in name} == expected


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_above_it(folder):
    below = set(FOLDERS[FOLDERS.index(folder) + 1 :])
    for file in (ROOT / folder).rglob("*.py"):
        modules = [node.module or "" for node in ast.walk(ast.parse(file.read_text())) if type(node) is ast.ImportFrom]
        assert not {module.removeprefix("toolgym.").partition(".")[0] for module in modules} & below, file


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{n}.md" for n in ("environments", "rewards", "search", "python", "trm"))]
)
def test_the_python_examples_of_the_docs_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
