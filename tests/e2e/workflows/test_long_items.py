"""Items that outgrow one workflow history."""

import pytest
from servers import FULL_SIZE


def runs_of(project, id):
    async def count(handle):
        client = await project.client.temporal()
        return (await client.count_workflows(f"WorkflowId='{id}'")).count

    return project.handle(id, count)


@pytest.mark.soak
@pytest.mark.timeout(800)
def test_an_item_of_thousands_of_steps_finishes_in_one_drive(project):
    steps = 5000 if FULL_SIZE else 2000
    project.write("""
        @step
        async def count(n): return n

        async def lane(start, end): return sum([await count(n) for n in range(start, end, 20)])

        @agent
        async def long(n):
            did("drive")
            return sum(await asyncio.gather(*(lane(start, n) for start in range(20))))
    """)
    project.worker()
    id = project.client.items.create("long", steps)["run_id"]

    assert project.handle(id, lambda handle: handle.result()) == sum(range(steps))
    assert (project.client.items.get(id)["step_count"], project.effects) == (steps, ["drive"])
    assert runs_of(project, id) > steps // 1500


def test_a_step_in_flight_carries_on_through_continue_as_new(project):
    project.write("""
        @step
        def inner(n): return did(n)

        @step
        def outer():
            did("outer")
            return sum(inner(n) for n in range(750))

        with papayya.Papayya().item("long", run_id=ID):
            print(outer())
    """)

    assert project.python() == f"{sum(range(750))}\n"
    assert project.effects == ["outer", *map(str, range(750))]
    assert runs_of(project, project.id) == 2
