"""A change that should not alter the maths must keep these curves. `python -m` this module rewrites them."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from abbel_cli import Progress, train
from abbel_cli.core.settings import PAPER_SETTINGS
from abbel_cli.runs.folder import Run
from tests.conftest import TOY_ENV

CURVES = Path(__file__).with_name("reference_losses.json")
MODEL = Path(__file__).parents[1] / "stored" / "format_1" / "model"
CASES = [(rank, grader) for rank in (0, 4) for grader in ("none", "reconstruction")]


def curve(rank, grader, out):
    sizes = {"steps": 3, "tasks_per_step": 4, "max_reply_tokens": 200, "lr": 1e-3, "prompts": {"tags": False}}
    exact = {"precision": "fp32", "engine": "embedded", "progress": Progress()}
    train(TOY_ENV, model=MODEL, lora_rank=rank, grader=grader, out=out, **(PAPER_SETTINGS | sizes), **exact)
    return [line[name] for line in Run(Path(out)).metrics() for name in ("loss", "grad_norm")]


@pytest.mark.parametrize(("rank", "grader"), CASES)
def test_losses_and_gradient_norms_are_those_of_the_reference(tmp_path, rank, grader):
    """Equal bit for bit on the processor that wrote them; another rounds differently."""
    expected = json.loads(CURVES.read_text())[f"rank {rank}, grader {grader}"]
    assert curve(rank, grader, tmp_path / "run") == pytest.approx(expected, rel=1e-4)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        curves = {f"rank {rank}, grader {by}": curve(rank, by, f"{folder}/{rank}{by}") for rank, by in CASES}
    CURVES.write_text(json.dumps(curves, indent=1) + "\n")
