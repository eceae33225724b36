import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from abbel_cli.cli import main
from abbel_cli.core.settings import PAPER_SETTINGS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

TOY_ENV = f"{Path(__file__).parent / 'support' / 'toy_env.py'}:Letters"


def pytest_addoption(parser):
    parser.addoption("--soak", type=int, metavar="SEED", help="Run the full form of tests/soak.")
    parser.addoption("--small-disk", help="Set by tests/soak/test_full_disk.py, for its run inside bubblewrap.")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("qwen2") is the ModelSource of a tiny random model. Tests must not change its files."""
    from tests.support.models import write_model

    return cache(
        lambda architecture="llama", seed=0: write_model(tmp_path_factory.mktemp(architecture), architecture, seed)
    )


@pytest.fixture(scope="session")
def smol():
    """The name of a real model, which is downloaded once."""
    from abbel_cli.models.defaults import SMALL_MODEL
    from abbel_cli.models.source import ModelSource
    from abbel_cli.util.errors import UserError

    try:
        ModelSource.find(SMALL_MODEL).weight_files()
    except UserError as error:
        pytest.skip(str(error))
    return SMALL_MODEL


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *words):
        """Exit status 2, and one sentence that holds all the words."""
        last = self.err.strip().splitlines()[-1]
        assert self.code == 2 and last.startswith("Error: ") and "Traceback" not in self.err, self.err
        assert all(word in last for word in words), last
        return True


@pytest.fixture
def abbel(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, from a temporary folder."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in args])
        return Result(exit.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def toy_recipe(tiny, tmp_path):
    """A recipe whose steps take a fraction of a second."""
    file = tmp_path / "toy.yaml"
    values = {"env": TOY_ENV, "model": str(tiny().folder), "precision": "fp32", "engine": "embedded", "steps": 2}
    values |= {"tasks_per_step": 3, "max_reply_tokens": 8, "lr": 1e-3, "lora_rank": 0, "test": {"episodes": 6}}
    file.write_text(json.dumps({**PAPER_SETTINGS, **values}))
    return file
