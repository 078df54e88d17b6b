import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed_files(folder):
    (package,) = folder.glob("env/lib/*/site-packages/moorage")
    files = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return sorted(files)


@pytest.mark.timeout(900)
@pytest.mark.lengthy
def test_an_install_in_a_clean_environment_runs_up_and_simulate(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    install = (sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-compile")
    run(*install, "--constraint", ROOT / "constraints.txt", wheel, cwd=tmp_path)
    if (ROOT / ".git").exists():
        # An install from git has the wheel's files, so what runs below stands for both.
        from_the_wheel = installed_files(tmp_path)
        commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
        run(*install, "--no-deps", "--force-reinstall", f"git+file://{ROOT}@{commit}", cwd=tmp_path)
        assert installed_files(tmp_path) == from_the_wheel
    moorage, trace = tmp_path / "env" / "bin" / "moorage", ROOT / "examples" / "trace"

    out = run(
        moorage,
        "simulate",
        "--nodes",
        trace / "nodes.csv",
        "--pods",
        trace / "pods.csv",
        "-o",
        "json",
        cwd=tmp_path,
    )
    assert json.loads(out)[0]["placed"] > 0
    try:
        assert "research/notebook-0" in run(moorage, "up", "--dir", "sandbox", "--detach", cwd=tmp_path)
    finally:
        run(moorage.with_name("kubectl-moorage"), "down", "--dir", "sandbox", cwd=tmp_path)
