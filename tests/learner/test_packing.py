import torch
from hypothesis import given
from hypothesis import strategies as st

from abbel_cli.core.records import Tokens
from abbel_cli.learner.packing import TrainingSample, pack

CPU = torch.device("cpu")
ids = st.lists(st.integers(0, 2), min_size=1, max_size=6)
batches = st.lists(st.tuples(ids, ids), min_size=1, max_size=8)


def as_rows(calls):
    return [TrainingSample(Tokens(prompt, reply, []), float(number)) for number, (prompt, reply) in enumerate(calls)]


@given(batches, st.integers(1, 40), st.booleans())
def test_each_reply_token_is_predicted_from_exactly_its_own_context(calls, budget, share):
    """No other row can reach it, and no prompt token is a target."""
    found = []
    for tree in pack(as_rows(calls), budget, CPU, share):
        targets = tree.targets
        for node, token, row in zip(
            tree.reads[targets.read].tolist(), targets.token.tolist(), targets.advantage.tolist()
        ):
            ancestors = [k for k in range(node + 1) if node < tree.end[k]]
            assert tree.positions[ancestors].tolist() == list(range(len(ancestors)))
            found.append((row, tree.ids[ancestors].tolist(), token))
        assert [k for length, path in tree.branches for k in path[len(path) - length :]] == list(range(len(tree)))
    expected = [(row, p + r[:n], r[n]) for row, (p, r) in enumerate(calls) for n in range(len(r))]
    assert sorted(found) == sorted(expected)


@given(batches)
def test_each_distinct_prefix_is_computed_once(calls):
    prefixes = {tuple((p + r)[:n]) for p, r in calls for n in range(1, len(p + r))}
    assert [len(tree) for tree in pack(as_rows(calls), 1000, CPU)] == [len(prefixes)]


def test_a_conversation_longer_than_the_budget_is_still_computed_once():
    calls = [(list(range(100 * turn + 50)), list(range(100 * turn + 50, 100 * turn + 60))) for turn in range(30)]
    assert sum(map(len, pack(as_rows(calls), 256, CPU))) == 2959
