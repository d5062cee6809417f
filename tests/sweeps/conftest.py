import pytest

from btprep.evaluation.reports.page import Page
from btprep.sweeps import running
from btprep.sweeps.result import Sweep
from tests.sweeps.fakes import InlinePool


@pytest.fixture
def ran(monkeypatch, tmp_path):
    """Sweeps run in this process and in a new folder. This is the list of the trials that they have run."""
    tasks, run_trial = [], running.run_trial

    def noted(shared, task, *args):
        tasks.append(task)
        return run_trial(shared, task, *args)

    monkeypatch.setattr(running, "run_trial", noted)
    monkeypatch.setattr(running, "LocalPool", InlinePool)
    monkeypatch.chdir(tmp_path)
    return tasks


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes longer than the rest of a fake sweep."""
    monkeypatch.setattr(Sweep, "report", lambda _: Page("", "", []))
