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


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.lengthy
def test_an_install_in_a_clean_environment_runs_up_and_simulate(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+file://{ROOT}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"
    else:
        pytest.skip("this is not a git checkout")
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    pip = (sys.executable, "-m", "pip", "--python", "env/bin/python")
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", package, cwd=tmp_path)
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
