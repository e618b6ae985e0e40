"""The package as it is installed and imported."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_no_provider_sdk_is_loaded_and_nothing_connects(project):
    project.cold = True
    project.write("""
        from papayya import *
        import papayya.cli.registry
        papayya.cli.registry.app_for("")
        Papayya().item("job"), Papayya(base_url="127.0.0.1:1").close()
        heavy = {"openai", "anthropic", "mcp", "genai_prices", "asyncpg", "numpy", "fastapi"}
        print(list(heavy & sys.modules.keys()))
    """)
    assert project.python() == "[]\n"
    assert not (project.folder / ".papayya").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the profiles' folder looked for")
def test_reading_the_ledger_loads_temporals_client_only_to_find_a_profile(project, tmp_path):
    project.write("papayya.Papayya().item('job', run_id='one').complete(1)")
    project.python()
    project.cold = True
    project.write("""
        import atexit, papayya.cli
        atexit.register(lambda: print("temporalio.client" in sys.modules))
        papayya.cli.main()
    """)
    env = {name: "" for name in project.env() if name.startswith("TEMPORAL_")}
    env |= {"HOME": str(tmp_path), "XDG_CONFIG_HOME": "", "PAPAYYA_TEMPORAL_UI": "http://ui.test"}
    shown = project.python("app.py", "status", "one", **env)
    assert "completed" in shown and shown.endswith("False\n")

    for folder, setting in (("elsewhere", str(tmp_path / "elsewhere")), (".config", "")):
        (profiles := tmp_path / folder / "temporalio").mkdir(parents=True)
        profile = f'[profile.default]\naddress = "{project.temporal.address}"\nnamespace = "ours"'
        (profiles / "temporal.toml").write_text(profile)
        shown = project.python("app.py", "status", "one", **env | {"XDG_CONFIG_HOME": setting})
        assert "http://ui.test/namespaces/ours/workflows/one" in shown


def install_wheel(folder):
    """Build the wheel as pip does for a git URL, and install it with no extra. Returns the environment."""
    source, environment = folder / "source", folder / "venv"
    shutil.copytree(ROOT / "papayya", source / "papayya", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test", "--no-gpg-sign"]):
        subprocess.run([*git, *command], check=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, f"git+{source.as_uri()}"], check=True)
    [wheel] = folder.glob("*.whl")
    venv.create(environment)
    install = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", environment]
    subprocess.run([*install, "--constraint", ROOT / "constraints.txt", wheel], check=True)
    return environment


@pytest.mark.timeout(600)
def test_the_installed_wheel_runs_and_keeps_its_promises_to_earlier_releases(make_project, tmp_path):
    environment = install_wheel(tmp_path)
    [packages] = environment.glob("lib/*/site-packages")
    for name in ("py.typed", "__init__.pyi", "dashboard/templates/base.html"):
        assert (packages / "papayya" / name).exists()

    project = make_project()
    project.write("@agent\ndef double(n: int): return step(lambda: n * 2, label='double')()")
    command = environment / "bin" / "papayya"
    options = {"cwd": project.folder, "env": project.env(PYTHONDONTWRITEBYTECODE=""), "text": True}
    assert subprocess.check_output([command, "run", "app.py", "21"], **options) == "42\n"
    assert (project.folder / ".papayya/papayya.db").exists()
    assert "need the serve extra" in subprocess.run([command, "ui"], capture_output=True, **options).stderr

    # The tests of upgrades borrow pytest and the extras from this environment, but not its papayya.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = [environment / "bin" / "python", "-P"]
    found = subprocess.check_output([*python, "-c", "import papayya; print(papayya)"], **options)
    assert str(packages) in found
    tests = [ROOT / "tests/upgrades", ROOT / "tests/unit/serialization/test_moved_classes.py"]
    chosen = ["-k", "not postgres", "-m", "not live"]  # That includes the tests marked `soak_only`.
    pytest_options = ["-p", "no:cacheprovider", "--basetemp", tmp_path / "upgrades"]
    subprocess.run([*python, "-m", "pytest", *pytest_options, *chosen, *tests], cwd=tmp_path, check=True)
