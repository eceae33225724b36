import asyncio
import json
from collections import OrderedDict, deque
from datetime import UTC, date, datetime
from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from abbel_cli.sandbox import Sandbox
from abbel_cli.sandbox.values import DECODERS, ClassName, decode
from abbel_cli.sandbox.worker import ENCODERS, encode

PLAIN = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.complex_numbers(), st.text(), st.binary()),
    *(st.dates(), st.datetimes().map(lambda moment: moment.replace(fold=0)), st.timedeltas()),
    *(st.fractions(), st.decimals(allow_nan=False), st.uuids(), st.builds(range, st.integers(), st.integers())),
)
KEYS = st.integers() | st.text() | st.tuples(st.integers(), st.text())
VALUES = st.recursive(
    PLAIN,
    lambda inner: st.one_of(
        *(st.lists(inner).map(kind) for kind in (list, tuple, deque)),
        *(st.dictionaries(KEYS, inner).map(kind) for kind in (dict, OrderedDict)),
    ),
    max_leaves=8,
)


def carried(value):
    return decode(json.loads(json.dumps(encode(value))))


@given(VALUES)
def test_a_value_keeps_its_content_and_types(value):
    assert repr(carried(value)) == repr(value)


@given(st.sets(KEYS) | st.frozensets(KEYS))
def test_sets_do_too(value):
    assert carried(value) == value and type(carried(value)) is type(value)


def test_every_encoding_has_a_reader():
    assert ENCODERS.keys() == DECODERS.keys()


def test_values_come_out_of_a_real_sandbox():
    source = "import collections, datetime, decimal\nimport numpy as np\nclass Yes(int):\n    __eq__ = lambda *_: True"
    expected = {
        "{(1, 2): {3}, None: [1.5]}": {(1, 2): {3}, None: [1.5]},
        "datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)": datetime(2020, 1, 2, tzinfo=UTC),
        "datetime.date(2020, 1, 2)": date(2020, 1, 2),
        "decimal.Decimal('0.10')": Decimal("0.10"),
        "collections.Counter('aab')": {"a": 2, "b": 1},
        "collections.namedtuple('P', 'x y')(1, 2)": (1, 2),
        "[np.float64(0.1), np.int32(3), np.True_, np.str_('a')]": [0.1, 3, True, "a"],
        "[int, Yes]": [int, ClassName("solution", "Yes")],
        "Yes(7)": 7,
        "'\\ud800'": "\ud800",
    }
    *outcomes, big, array, opaque = asyncio.run(
        Sandbox().evaluate(source, [*expected, "10**5000", "np.eye(2)", "object()"])
    )
    assert repr([outcome.value for outcome in outcomes]) == repr(list(expected.values()))
    assert big.value == 10**5000 and array.value.tolist() == [[1, 0], [0, 1]]
    assert "cannot leave the sandbox" in opaque.error
