"""Runs replays in the foreground, for `--app`, and prints how each one ended."""

import shlex
from collections.abc import Sequence

from papayya._statuses import RUN_FINISHED
from papayya.cli import app_loader
from papayya.cli.hosting.foreground_run import run_until_stopped
from papayya.cli.output import run_follower, status_text
from papayya.cli.output.terminal import print_json, say
from papayya.client._local_runs.hosted_replay import HostedReplay
from papayya.client.operator_client import OperatorClient
from papayya.client.replay_runs import ReplayRequest


def replay_here(client: OperatorClient, requests: Sequence[ReplayRequest], app: str, *, json: bool) -> None:
    agents, ended = {spec.name: spec for spec in app_loader.load_agents(app)}, []
    for request in requests:
        replay = HostedReplay(request, agents, app)
        with replay.progress.shown(count := replay.store(), replay.outlook):
            errors = run_until_stopped(replay, replay.elements(), min(replay.concurrency, count))
        replay.hand_over()
        ended.append(record := client.runs.get(replay.id))
        if json:
            print_json(record)
        else:
            status_text.print_run(client, replay.id)
            if record["status"] not in RUN_FINISHED:
                say(f"What is left of it needs a worker: papayya worker {shlex.quote(app)}")
        if errors:
            raise errors[0]
        if replay.interrupted.done():
            break
    run_follower.exit_for_all(ended)
