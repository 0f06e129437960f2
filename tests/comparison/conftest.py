import pytest

from keras_cdm.comparison import runs


@pytest.fixture
def trainings(monkeypatch):
    """The method and seed of each run that is made."""
    made, run = [], runs.Runner.run
    monkeypatch.setattr(
        runs.Runner, "run", lambda r, m, s, *a: made.append((m.name, s)) or run(r, m, s, *a)
    )
    return made
