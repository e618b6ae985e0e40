"""A file that takes long to check says how far the check has come."""

import pydantic
from servers import until

import papayya


def test_a_slow_check_shows_its_progress(read, capsys):
    shown = []

    def has_shown_progress():
        shown.append(capsys.readouterr().err)
        return "Checking rows.csv: 75%, 400 rows" in "".join(shown)

    class Row(pydantic.BaseModel):
        n: int

        def model_post_init(self, context):
            if self.n == 300:
                until(has_shown_progress)

    @papayya.agent
    def slow(row: Row): ...

    assert len(read("n\n" + "".join(f"{n}\n" for n in range(400)), agent=slow)) == 400
    assert "Checking rows.csv: 75%" in "".join(shown)
