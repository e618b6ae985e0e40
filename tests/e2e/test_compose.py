"""compose.yaml as Compose reads it, and its services as plain processes. No container is started."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from servers import Temporal, conda_programs, free_port, until
from support_agent import KEY, Api, decided

from papayya.worker._dev_server.binary import temporal_binary
from papayya.worker._dev_server.server_folder import ServerState

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def compose():
    docker = ["docker", "compose"]
    if shutil.which("docker") and subprocess.run([*docker, "version"], capture_output=True).returncode == 0:
        command = docker
    elif programs := conda_programs("compose", "docker-compose"):
        command = [next(path for path in programs.parent.rglob("docker-compose") if path.is_file())]
    else:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install Docker Compose, or micromamba")
    command += ["--env-file", ".env.example", "config", "--format", "json"]
    return lambda **env: subprocess.run(
        command, cwd=ROOT, env={**os.environ, **env}, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def services(compose):
    result = compose(POSTGRES_PASSWORD="password", PAPAYYA_API_KEY=KEY)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def test_it_is_pinned_checked_kept_and_on_loopback(compose, services):
    assert "Copy .env.example to .env" in compose(POSTGRES_PASSWORD="", PAPAYYA_API_KEY="").stderr
    base = re.findall(r"^FROM (\S+)$", (ROOT / "Dockerfile").read_text(), re.M)[-1]
    for name, service in services.items():
        assert re.search(r":\d+\.\d+", service.get("image", base)), name
        assert ("healthcheck" in service) == ("restart" in service), name
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ())), name
        for volume in service.get("volumes", ()):
            assert volume["type"] == "volume" if "postgres" in name else Path(volume["source"]).exists()
    assert not {"ports", "container_name"} & services["worker"].keys()  # Either would keep it from scaling.


def published(services):
    return {name: int(each["ports"][0]["published"]) for name, each in services.items() if "ports" in each}


def test_its_ports_leave_the_embedded_servers_free_and_can_be_set(compose, services):
    embedded = ServerState()
    assert not {embedded.port, embedded.ui_port} & set(published(services).values())
    listed = dict(re.findall(r"^# (HOST_PORT_\w+)=(\d+)$", (ROOT / ".env.example").read_text(), re.M))
    assert sorted(map(int, listed.values())) == sorted(published(services).values())

    moved = {name: str(int(port) + 1) for name, port in listed.items()}
    moved = json.loads(compose(POSTGRES_PASSWORD="password", PAPAYYA_API_KEY=KEY, **moved).stdout)["services"]
    assert published(moved) == {name: port + 1 for name, port in published(services).items()}
    links = moved["worker"]["environment"]
    assert links["PAPAYYA_TEMPORAL_UI"] == "http://localhost:18234"
    assert links["PAPAYYA_DASHBOARD_URL"] == "http://127.0.0.1:8766"


def test_its_pgvector_has_the_fixes_for_hnsw_indexes(services):
    version = re.fullmatch(r"pgvector/pgvector:([\d.]+)-pg17", services["postgres"]["image"])[1]
    assert tuple(map(int, version.split("."))) >= (0, 8, 6)


def test_a_checkout_on_windows_keeps_the_scripts_and_the_binary_files_as_they_are(tmp_path):
    files = [ROOT / name for name in ("Makefile", ".ci/run", ".env.example", "docs/images/temporal.png")]
    files += (ROOT / "deploy").iterdir()
    for file in (ROOT / ".gitattributes", *files):
        shutil.copy(file, tmp_path)
    for command in ("init", "add --force .", "checkout-index --all --prefix out/"):
        git = ["git", "-c", "core.autocrlf=true", *command.split()]
        subprocess.run(git, cwd=tmp_path, check=True, capture_output=True)
    assert [file for file in files if (tmp_path / "out" / file.name).read_bytes() != file.read_bytes()] == []


def test_the_image_has_what_its_build_needs():
    sent = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.M)
    copies = re.findall(r"^COPY (?!--from)(.+) \S+$", (ROOT / "Dockerfile").read_text(), re.M)
    assert sorted(" ".join(copies).split()) == sorted(sent)
    assert all((ROOT / name).exists() for name in sent)


@pytest.fixture
def server(tmp_path, services):
    """With the settings and the namespace that compose.yaml gives Temporal."""
    settings = re.findall(r"^(\S+):\n  - value: (\S+)", (ROOT / "deploy/temporal.yaml").read_text(), re.M)
    server = Temporal(tmp_path, *(f"--dynamic-config-value={name}={value}" for name, value in settings))
    yield server
    server.kill()


def test_its_services_work_together(services, server, postgres, make_project):
    project = make_project(server, postgres.new_database())
    project.settings = {**services["worker"]["environment"], **project.settings}
    setup = services["temporal-namespace"]
    path = f"{Path(temporal_binary()).parent}{os.pathsep}{os.environ['PATH']}"
    for _ in range(2):  # It runs at each `up`.
        env = {**os.environ, **setup["environment"], "TEMPORAL_ADDRESS": server.address, "PATH": path}
        subprocess.run(["sh", f"{ROOT}{setup['entrypoint'][1]}"], env=env, check=True)
    shutil.copytree(
        services["worker"]["build"]["additional_contexts"]["app"], project.folder, dirs_exist_ok=True
    )

    def start(name):
        ports = {port: str(free_port()) for port in ("8000", "8765", "9464")}

        def here(words):
            text = re.sub("|".join(ports), lambda found: ports[found[0]], shlex.join(words))
            return shlex.split(text.replace("0.0.0.0:", "127.0.0.1:").replace("0.0.0.0", "127.0.0.1"))

        process = project.start("-m", "papayya", *here(services[name]["command"]))
        until(lambda: "Ready" in process.output or process.poll() is not None, f"{name} to start")
        check = [sys.executable, *here(services[name]["healthcheck"]["test"][2:])]
        assert subprocess.run(check, env={}).returncode == 0, process.output
        process.api = Api(f"http://127.0.0.1:{ports['8000' if name == 'api' else '8765']}")
        return process

    workers = [start("worker") for _ in range(services["worker"]["deploy"]["replicas"])]
    api, dashboard = start("api"), start("dashboard")
    assert len(workers) == 2
    project.cli("doctor", "refunds.py")

    asked = "Order 1042 arrived broken, please refund it."
    by_api, by_signal = (api.api.run(message=asked) for _ in range(2))
    assert dashboard.api.http.get("/inbox").text.count("wants to call") == 2
    assert "Refunded $240" in api.api.run(state=by_api["state"], decisions=decided(by_api))["output"]

    api.stop()
    workers[0].crash()
    server.cli("workflow", "signal", "-n", "papayya", "-w", by_signal["run_id"], "--name", "approve")
    assert "Refunded $240" in project.wait_until(by_signal["run_id"], status="completed")["output"]
    assert f"/namespaces/papayya/workflows/{by_signal['run_id']}" in (
        dashboard.api.http.get("/item", params={"id": by_signal["run_id"]}).text
    )
    logged = [json.loads(line) for line in workers[1].stop().splitlines() if line.startswith("{")]
    assert by_signal["run_id"] in [line.get("item") for line in logged]
