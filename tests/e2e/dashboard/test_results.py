"""A run's table of results, and two runs side by side, in Chromium."""

import csv
import re

import openpyxl
from billing_provider import Say
from pages import dashboard
from playwright.sync_api import expect
from sorting_app import APP, brain

ROWS = """id,text,Gold Size,team
r1,a,short,Acme
r2,odd one,long,Acme
r3,cut short,long,Bolt
r4,"=blank
line",long,Bolt
r5,cut again,long,Acme
"""
RUN = ("run", "app.py", "--file", "rows.csv", "--columns", "text", "--tenant-column", "team")


def test_results_are_filtered_downloaded_and_compared(project, billing, page):
    billing.brain = lambda turn: Say("") if "blank" in turn.prompt else brain(turn)
    (project.folder / "rows.csv").write_text(ROWS)
    project.write(APP)
    project.cli(*RUN, "--run-id", "first")
    project.write(APP.replace("HARD = ()", "HARD = ['odd one']"))
    project.cli(*RUN, "--run-id", "second", "--reuse", "first")
    page.goto(f"{dashboard(project)}/run?id=second")
    rows, ids = page.locator("table.results tbody tr"), page.locator("table.results td:first-child")

    def download(name):
        with page.expect_download() as started:
            page.get_by_role("link", name=name, exact=True).click()
        started.value.save_as(path := project.folder / started.value.suggested_filename)
        return path

    expect(page.locator("table.results th")).to_contain_text(["Item", "text", "Gold Size", "size", "letters"])
    expect(rows.nth(1)).to_have_text(re.compile(r"r2\s*odd one\s*long\s*long\s*7\s*completed"))
    assert "=blank\nline" in rows.nth(3).inner_text()
    sheet = openpyxl.load_workbook(download("Excel")).active
    assert (sheet["B5"].value, sheet["B5"].data_type, sheet.max_row) == ("=blank\nline", "s", 6)

    cut_off = "The model's reply in step “classify” was cut off at its length limit. (2)"
    for label, choice, left in (("Reason", cut_off, ["r3", "r5"]), ("Tenant", "Acme", ["r5"])):
        page.get_by_label(label, exact=True).select_option(label=choice)
        page.get_by_role("button", name="Filter").click()
        expect(ids).to_have_text(left)
    [row] = csv.DictReader(download("CSV").read_text().splitlines())
    assert (row["id"], row["size"], row["outcome"]) == ("r5", "long", "degraded")
    page.get_by_role("link", name="Worked", exact=True).click()
    expect(page.locator(".empty")).to_contain_text("No such items")

    page.get_by_role("button", name="Compare").click()
    expect(page.locator("#summary")).to_contain_text("1 of the 5 rows in both runs changed.")
    page.get_by_label("The column of right answers").select_option("Gold Size")
    page.get_by_role("button", name="Grade").click()
    expect(page.locator("main .notice")).to_contain_text("one of: size, letters")
    page.get_by_label("The field to grade").select_option("size")
    page.get_by_role("button", name="Grade").click()
    expect(page.locator("tr", has_text="Accuracy")).to_have_text(re.compile(r"60.0% \(3 of 5\)\s*80.0%"))
    expect(rows).to_have_text([re.compile(r"r2\s*odd one\s*long\s*size: short\s*wrong\s*size: long\s*right")])
