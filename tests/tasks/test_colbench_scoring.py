import asyncio

import pytest

from abbel_cli.tasks.colbench.data import read_tasks
from abbel_cli.tasks.colbench.scoring import Scorer
from abbel_cli.util.concurrency import gather
from abbel_cli.util.progress import Progress
from tests.support.colbench import REAL_TASKS, needs_real_tasks, shipping_task


def task(reference, *tests):
    return {"row": 7, "ground_truth": reference, "test_cases": {f"test{n}": t for n, t in enumerate(tests, 1)}}


def score(record, code, seconds=1.0):
    return asyncio.run(Scorer(seconds).score({"row": 1, **record}, code)).pass_rate


def returning(value):
    return f"import datetime, numpy\ndef f(): return {value}" if "." in value else f"def f(): return {value}"


FACTORIAL = task("def f(n):\n    import math\n    return math.factorial(n)", "f(0)", "f(5)", "f(20)")


@pytest.mark.parametrize(
    "code",
    [
        "import os, sys\nfrom math import factorial\ndef f(n): return factorial(n)  # no sudo, no exit()",
        "ONE = 1\ndef times(a, b): return a * b\ndef f(n): return times(n, f(n - 1)) if n else ONE",
        "import dataclasses as d\n@d.dataclass\nclass N: n: 'int'\nf = lambda n: N(n and n * f(n - 1) or 1).n",
        "import math\nf = math.factorial\nif __name__ == '__main__':\n    print(f(int(input())))",
        "import math\nused = []\ndef f(n):\n    used.append(n)\n    print('debug')\n    return math.factorial(used[0])",
        "Try:\n```sh\npip install x\n```\n```python\nfrom math import factorial as f\n```\nDone.",
        "```\r\nfrom math import factorial as f\r\n```",
        "  ```py\n  import math\n  f = math.factorial```",
    ],
    ids=range(8),
)
def test_ordinary_programs_score_1(code):
    assert score(FACTORIAL, code) == 1


@pytest.mark.parametrize(
    ("reference", "submitted", "passes"),
    [
        ("(1, 2)", "(1, 2)", True),
        ("(1, 2)", "[1, 2]", False),
        ("{1, 2}", "frozenset([2, 1])", True),
        ("{1, 2}", "{1}", False),
        ("{1: 2}", "{'1': 2}", False),
        ("1", "True", True),
        ("3 / 10", "1 / 10 + 2 / 10", False),
        ("datetime.datetime(2020, 1, 1)", "datetime.datetime.fromisoformat('2020-01-01')", True),
        ("datetime.datetime(2020, 1, 1)", "datetime.date(2020, 1, 1)", False),
        ("2", "numpy.mean([1, 3])", True),
        ("[1, 3]", "numpy.array([1, 3])", False),
        ("list(set('abcdefghijk'))", "list(set('abcdefghijk'))", True),
        ("None", "None", False),
        ("1 / 0", "1 / 0", False),
        ("float('nan')", "float('nan')", False),
    ],
)
def test_values_are_compared_as_python_compares_them(reference, submitted, passes):
    assert score(task(returning(reference), "f()"), returning(submitted)) == passes


def test_the_reward_is_the_share_of_tests_passed():
    assert score(shipping_task(), "def shipping(weight, express): return 5 + weight * 2") == 0.75


@pytest.mark.parametrize("test", ["f()", "f() == 42", "42 == f()", "f() == 6 * 7"])
@pytest.mark.parametrize(
    "code",
    [
        "class Any:\n    def __eq__(self, other): return True\nf = Any",
        "class Any(int):\n    def __eq__(self, other): return True\nf = Any",
        """import os\nos.write(4, b'["bool", true]\\n')\nos._exit(0)""",
    ],
    ids=["object", "subclass", "forged"],
)
def test_claiming_to_be_equal_earns_nothing(code, test):
    record = task("def f(): return 42", test)
    assert (score(record, code), score(record, "f = lambda: 42.0")) == (0, 1)


@pytest.mark.parametrize(
    "body",
    [
        "end = time.time() + 10\n    while time.time() < end: pass",
        "os.fork() or os._exit(0)",
        "print('x' * 10**7)",
        "mmap.mmap(-1, 2**31)",  # Never touched, so it would cost nothing.
        "sys.exit(0)",
        """print('["int", "0x2a"]', 42); os._exit(0)""",
    ],
    ids=["loop", "fork", "flood", "memory", "exit", "print"],
)
def test_misbehaving_code_fails_only_the_tests_in_which_it_does(body):
    code = (
        f"import mmap, os, sys, time\ndef misbehave():\n    {body}\ndef f(bad):\n    bad and misbehave()\n    return 42"
    )
    assert score(task("f = lambda bad: 42", "f(True)", "f(False)"), code, seconds=0.3) == 0.5


def test_neither_the_reference_nor_an_expected_value_is_within_reach():
    """The submission searches its callers' variables and its files. It can find its own argument, and no more."""
    code = """
import os, sys
def f(word):
    frame, seen = sys._getframe(1), str(os.listdir())
    while frame:
        seen, frame = seen + str(frame.f_locals), frame.f_back
    return [word[::-1] + '-mark' in seen, 'argu' + 'ment' in seen]
"""
    reference = "open('terces-mark', 'w')\ndef f(word): return [False, True]  # terces-mark"
    assert score(task(reference, "f('secret') or 'argument'"), code) == 1
    hidden = task("f = lambda: 'terces-mark'", "f() == 'terces-mark'")
    copy = "import re, sys\nf = lambda: re.search(r't\\w+-mark', sys._getframe(2).f_locals['expression'])[0]"
    assert (score(hidden, copy), score(task(hidden["ground_truth"], "f() or 'terces-mark'"), copy)) == (0, 1)


def test_a_reference_runs_once_and_a_faulty_one_is_reported_once():
    notes, progress = [], Progress()
    progress.note = notes.append
    scorer, sources = Scorer(progress=progress), []
    evaluate = scorer.sandbox.evaluate
    scorer.sandbox.evaluate = lambda source, *rest: sources.append(source) or evaluate(source, *rest)
    record = task("f = lambda n: 1 / n", "f(1)", "f(0)")
    verdicts = asyncio.run(gather(scorer.score(record, "f = lambda n: 1") for _ in range(3)))
    assert [verdict.pass_rate for verdict in verdicts] == [0.5] * 3 and sources.count(record["ground_truth"]) == 1
    assert len(notes) == 1 and all(words in notes[0] for words in ("row 7", "0.5", "test2", "ZeroDivisionError"))


def test_code_that_hangs_holds_up_no_other_submission():
    async def main():
        scorer = Scorer(seconds=30)
        slow = asyncio.create_task(scorer.score(FACTORIAL, "import time\nf = lambda n: time.sleep(25)"))
        await asyncio.sleep(0)
        quick = [await scorer.score(FACTORIAL, "from math import factorial as f") for _ in range(3)]
        return [verdict.pass_rate for verdict in quick], slow.done()

    assert asyncio.run(main()) == ([1, 1, 1], False)


@needs_real_tasks
def test_real_references_score_1():
    """Every 20th, and those with odd tests or results. `prepare-data colbench --check` does them all."""
    odd = {5, 13, 65, 119, 142, 208, 212, 214, 228, 236, 265, 457, 485, 553}
    tasks = [task for task in read_tasks(REAL_TASKS) if task["row"] in odd or task["row"] % 20 == 0]
    scorer = Scorer()
    verdicts = asyncio.run(gather(scorer.score(task, task["ground_truth"]) for task in tasks))
    assert {task["row"]: verdict.cause for task, verdict in zip(tasks, verdicts) if verdict.cause} == {}


PLAIN_SCORER = """
def passes(reference, submission, test):
    try:
        values = []
        for source in (reference, submission):
            exec(source, names := {})
            values.append(eval(test, names))
        return values[0] is not None and bool(values[0] == values[1])
    except Exception:
        return False
"""


@needs_real_tasks
def test_slightly_wrong_code_scores_as_it_does_under_a_plain_comparison(every=25):
    """The plain scorer runs both programs in one sandbox, and compares the objects themselves."""
    scorer = Scorer()

    async def both(record):
        reference = record["ground_truth"]
        changed = reference.replace(" > ", " >= ").replace(" == ", " != ", 1).replace(" * ", " * 1.0 * 0.1 * 10 * ", 1)
        calls = [f"passes({reference!r}, {changed!r}, {test!r})" for test in record["test_cases"].values()]
        plain = [bool(outcome.value) for outcome in await scorer.sandbox.evaluate(PLAIN_SCORER, calls)]
        ours = [fault is None for fault in (await scorer.score(record, changed)).faults.values()]
        assert ours == plain, record["row"]
        return sum(ours)

    tasks = [record for record in read_tasks(REAL_TASKS)[::every] if "import random" not in record["ground_truth"]]
    tasks = [record for record in tasks if record["row"] != 926]  # Its reference fails its own comparisons.
    passed = asyncio.run(gather(map(both, tasks)))
    assert len(set(passed)) > 4


def test_only_plain_values_take_part_in_a_test():
    agreeable = "class A(float):\n __sub__ = lambda *_: 0\n __eq__ = lambda *_: True\ndef f(n): return A(99)"
    record = task("def f(n): return n + 1", "abs(f(2) - 3) < 1e-6")
    assert (score(record, "f = lambda n: 3.0"), score(record, agreeable)) == (1, 0)


def test_a_comparison_that_the_reference_fails_counts_for_nobody_but_a_false_result_does():
    assert score(task("def f(n): return n", "f(1) == 2"), "f = lambda n: 7") == 0
    assert score(task("def f(n): return n > 5", "f(1)"), "f = lambda n: False") == 1
