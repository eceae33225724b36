"""Small ColBench tasks of our own, and the real ones where they are at hand."""

import json
from pathlib import Path

import pytest

REAL_TASKS = Path(__file__).parents[3] / "shared" / "data" / "colbench" / "backend_test.jsonl"
needs_real_tasks = pytest.mark.skipif(not REAL_TASKS.exists(), reason="ColBench's own tasks are not in the repository")


def shipping_task(fee=5):
    reference = f"""\
def shipping(weight, express):
    cost = {fee} + weight * 2
    if express:
        cost = cost * 3
    return cost
"""
    return {
        "problem_description": f"Price a parcel for shop {fee}.The signature is: def shipping(weight, express)",
        "ground_truth": reference,
        "test_cases": {f"test{n + 1}": f"shipping({n + 701}, {n == 3})" for n in range(4)},
    }


def write_tasks(path, fees=range(20)):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(shipping_task(fee)) + "\n" for fee in fees))
    return path
