import pytest
import sorting_app
from commands import sharing


@pytest.fixture
def sorter(here, make_project, billing):
    """A project with the sorting app, and its model."""
    project = sharing(make_project(), here)
    project.write(sorting_app.APP)
    billing.brain = sorting_app.brain
    return project
