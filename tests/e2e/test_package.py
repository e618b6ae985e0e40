"""The public names, and the package as it is installed."""

import pickle
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import papayya
import papayya.durable.types

ROOT = Path(__file__).parents[2]


def test_the_public_names():
    root = """
        Client CreditExhausted Item ItemCancelled NonRetriable Papayya PapayyaAPIError PapayyaError PapayyaRun
        RunResult WorkloadPaused active_item active_run_id agent classify_provider_error durable
        idempotency_key llm mark_degraded mark_outcome papayya set_price sleep step
        CheckVerdict llm_judge schedule trigger WorkerPlugin
        Agent AgentUpdatedStreamEvent Hooks Interruption LoggingHooks MCPServer Phase RawResponsesStreamEvent
        Run RunContext RunItemStreamEvent RunState RunStream StreamEvent approval content guardrail tool
        ConversationItem Model ModelRequest ModelResponse ModelSettings OpenAICompatibleModel StreamDelta
        Usage DuplicateToolCallError GuardrailTripwireTriggered MaxTokensExceeded MaxTurnsExceeded
        ModelBehaviorError OperatorError RunTimeout RunaError ServiceUnavailable UnexpectedError UserError
        Span Trace TraceExporter observe db project
        Cache Knowledge KnowledgeMatch Memory MemoryCache MemoryMatch SQLiteCache SQLiteSession
        Session SessionNotFound
        Case CaseReport Dataset EvaluationResult Report Status
    """
    types = "CheckpointStore DurableRunConfig DurableRunResult RunCheckpoint TaskEntry"
    durable = f"{types} FileStore Item MemoryStore PapayyaRun SQLiteStore papayya"
    for module, names in ((papayya, root), (papayya.durable, durable), (papayya.durable.types, types)):
        assert sorted(module.__all__) == sorted(names.split())
        assert all(getattr(module, name) for name in module.__all__)
    assert papayya.Client is papayya.Papayya and papayya.PapayyaRun is papayya.Item
    assert (papayya.memory.Memory, papayya.tracing.config.observe) == (
        papayya.Memory,
        papayya.observe,
    )
    assert papayya.compact.default_compactor([], 0) is None
    assert callable(papayya.map) and callable(papayya.iter)


def test_small_public_types():
    result = pickle.loads(pickle.dumps(papayya.RunResult("text", "id", "completed")))
    assert (result, result.output, result.run_id, result.status) == ("text", "text", "id", "completed")
    paused = pickle.loads(pickle.dumps(papayya.WorkloadPaused("budget", "id")))
    assert (str(paused), paused.reason, paused.run_id) == ("budget", "budget", "id")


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


@pytest.mark.timeout(600)
def test_it_runs_installed_from_a_wheel_and_from_a_git_url(make_project, tmp_path):
    source, environment = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "papayya", source / "papayya", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test", "--no-gpg-sign"]):
        subprocess.run([*git, *command], check=True)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    venv.create(environment)
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", environment / "bin" / "python"]

    for target in (*(source / "dist").glob("*.whl"), f"git+{source.as_uri()}"):
        subprocess.run([*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", target], check=True)
        assert next(environment.glob("lib/*/site-packages/papayya/py.typed"))
        assert next(environment.glob("lib/*/site-packages/papayya/dashboard/templates/base.html"))
        project = make_project()
        project.write("@agent\ndef double(n: int): return step(lambda: n * 2, label='double')()")
        command = [environment / "bin" / "papayya", "run", "app.py", "21"]
        assert subprocess.check_output(command, cwd=project.folder, env=project.env(), text=True) == "42\n"
        refused = subprocess.run(
            [command[0], "ui"], cwd=project.folder, env=project.env(), capture_output=True
        )
        assert b"need the serve extra" in refused.stderr
        subprocess.run([*pip, "uninstall", "--yes", "papayya"], check=True)
    assert len(list(tmp_path.glob("project*/.papayya/papayya.db"))) == 2
