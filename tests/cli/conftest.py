import json
from dataclasses import dataclass

import pytest

import fp8rt
from fp8rt._cli import main
from fp8rt._cli.bench import timing


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refusal(self, status=1):
        """The message of a command that failed with one line."""
        assert self.status == status
        assert self.err.startswith("fp8rt: ")
        assert self.err.count("\n") == 1
        return self.err


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FP8RT_CACHE_DIR", str(tmp_path / "default-cache"))
    monkeypatch.setenv("FP8RT_DEVICE", "cpu")


@pytest.fixture
def run(capsys):
    """Runs the words of a command line, and then `more` arguments as they are."""

    def run(line, *more):
        status = main([*line.split(), *map(str, more)])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def few_copies(monkeypatch):
    monkeypatch.setattr("fp8rt._cli.bench.timing.MAX_COPIES", 3)


@pytest.fixture
def no_naps(monkeypatch):
    monkeypatch.setattr("fp8rt._cli.bench.timing._wait_until_idle", lambda: None)


@pytest.fixture
def graphs(monkeypatch):
    """Times as on a GPU, by replaying the library's graphs."""
    monkeypatch.setattr(timing, "time_on_cpu", timing.time_graphs)


@pytest.fixture
def gpu():
    try:
        return fp8rt.Context("cuda").info
    except fp8rt.Error:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def nvrtc(tmp_path_factory):
    context = fp8rt.Context(offline="sm_90", cache_dir=tmp_path_factory.mktemp("probe"))
    try:
        context.compile("fill")
    except fp8rt.Error as error:
        if error.status != fp8rt.Status.UNAVAILABLE:
            raise
        pytest.skip("needs NVRTC")
