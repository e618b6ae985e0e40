"""What is done to a world. `lost` and `back` enclose the time in which a worker may lose its lease."""

import contextlib
import signal
import subprocess
import time

import psutil
from servers import UNPRIVILEGED, until


@contextlib.contextmanager
def cutting_off(world, workers):
    for worker in workers:
        world.note("lost", pid=worker.pid)
    yield
    for worker in workers:
        world.note("back", pid=worker.pid)


def busy_worker(world):
    """The next to begin a step, so that the fault lands on work in flight."""
    seen = len(world.record)
    with contextlib.suppress(AssertionError):  # The work may have run out.
        until(lambda: any(each["event"] == "began" for each in world.record[seen:]), seconds=10)
    pid = next(each["pid"] for each in reversed(world.record) if each["event"] == "began")
    return next((worker for worker in world.workers if worker.pid == pid), world.workers[0])


def kill(world, worker):
    with cutting_off(world, [worker]):
        worker.crash()
    world.workers[world.workers.index(worker)] = world.new_worker()


def kill_a_worker(world, random):
    worker = busy_worker(world)
    kill(world, world.workers[0] if worker is world.veteran else worker)


def kill_during_a_charge(world, random):
    """A charge must not repeat by itself. The world has been told to hold one."""
    pid = until(lambda: world.charging, "a charge")
    kill(world, next(worker for worker in world.workers if worker.pid == pid))
    world.charging = None


def freeze_a_worker(world, random):
    worker = busy_worker(world)
    with cutting_off(world, [worker]):
        worker.send_signal(signal.SIGSTOP)
        time.sleep(random.uniform(10, 25))
        worker.send_signal(signal.SIGCONT)


def restart_temporal(world, random):
    busy_worker(world)
    world.project.temporal.kill()
    time.sleep(random.uniform(0, 10))
    world.project.temporal.start()


def restart_postgres(world, random):
    busy_worker(world)
    with cutting_off(world, world.workers):
        world.postgres.stop()
        time.sleep(random.uniform(0, 12))
        world.postgres.start()


def fill_the_disk(world, random):
    """The database's writers may write no byte to any file. The error is EFBIG, where a disk gives ENOSPC."""

    def limit(pids, size, **user):
        for pid in pids:  # A backend may have gone meanwhile.
            subprocess.run(["prlimit", f"--pid={pid}", f"--fsize={size}:"], capture_output=True, **user)

    busy_worker(world)
    with cutting_off(world, world.workers):
        if postgres := world.postgres:
            master = psutil.Process(int((postgres.folder / "postmaster.pid").read_text().split()[0]))
            limit([each.pid for each in (master, *master.children())], 0, **UNPRIVILEGED)
            until(lambda: not master.is_running() or master.status() == "zombie", "Postgres to give up")
            time.sleep(random.uniform(0, 5))
            postgres.start()
        else:
            limit([worker.pid for worker in world.workers], 0)
            assert psutil.Process(world.workers[0].pid).rlimit(psutil.RLIMIT_FSIZE)[0] == 0
            time.sleep(random.uniform(3, 12))
            limit([worker.pid for worker in world.workers], "unlimited")


def break_the_provider(world, random):
    world.errors_to_come = random.randint(10, 30)


def limit_the_provider(world, random):
    world.spells_to_come.append(("limited", 10))


def take_the_provider_down(world, random):
    """It lasts longer than any step's retries."""
    world.spells_to_come.append(("down", 20))


def deploy_new_code(world, random):
    world.edit_code()
    for number, worker in enumerate(world.workers):
        if worker is world.veteran:
            continue
        world.note("stopped", pid=worker.pid)
        worker.stop()
        world.workers[number] = world.new_worker()


def each_for(world):
    return [
        kill_a_worker,
        kill_during_a_charge,
        freeze_a_worker,
        restart_temporal,
        *([restart_postgres] if world.postgres else []),
        fill_the_disk,
        break_the_provider,
        limit_the_provider,
        take_the_provider_down,
        deploy_new_code,
    ]
