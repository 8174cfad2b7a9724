"""The package as someone outside the checkout gets it."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_demo_runs_from_a_git_url_outside_the_checkout(stack, tmp_path):
    repository, environment = tmp_path / "repository", tmp_path / "venv"
    listed = subprocess.check_output(
        ["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in listed.splitlines():  # the files as they are now, committed or not
        if (ROOT / name).exists():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Test"],
    ):
        subprocess.run(["git", *step], cwd=repository, check=True, capture_output=True)

    # pip builds a wheel from the URL. The dependencies are borrowed, but not the editable install.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    install = ["--python", environment / "bin/python", "install", "--quiet", "--no-deps", f"git+file://{repository}"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    next(environment.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(repository)
    where = subprocess.check_output(
        [environment / "bin/python", "-c", "import tieout; print(tieout.__file__)"], cwd=tmp_path, text=True
    )
    assert where.startswith(str(environment))

    demo = subprocess.run(
        [environment / "bin/tieout", "demo", "--dir", stack.folder], cwd=tmp_path, capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "kill -9" in demo.stdout
    assert "3 repaired" in demo.stdout
    assert "The books tie out" in demo.stdout
