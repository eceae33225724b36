"""Questions about a small SQLite database, answered with one tool. Train it with `abbel train example-sql`."""

import random
import re
import sqlite3
from contextlib import closing
from typing import Annotated

from abbel_cli import Attempt, Reward, Task, ToolEnvironment

COLUMNS = {"price": "What is the price of {}?", "stock": "How many of {} are in stock?", "aisle": "Which aisle has {}?"}
NAMES = [
    f"{colour} {thing}"
    for colour in ("red", "blue", "green", "black", "white", "grey", "pink", "brown")
    for thing in ("lamp", "mug", "chair", "clock", "vase", "towel", "kettle", "rug", "shelf", "bowl")
]
ROWS = [(name, *random.Random(name).sample(range(10, 100), 3)) for name in NAMES]


def query(sql: Annotated[str, "One SQLite SELECT statement."]) -> str:
    """Runs SQL on the table products(name, price, stock, aisle)."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE products (name TEXT COLLATE NOCASE, price INT, stock INT, aisle INT)")
        database.executemany("INSERT INTO products VALUES (?, ?, ?, ?)", ROWS)
        allowed = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in allowed else sqlite3.SQLITE_DENY)
        return str(database.execute(sql).fetchmany(5))


def questions(split: str) -> list[Task]:
    """Returns a split's questions. No product is asked about in two of them."""
    rows = {"test": ROWS[::4], "validation": ROWS[1::8]}
    chosen = rows.get(split) or [row for row in ROWS if not any(row in held for held in rows.values())]
    return [
        {"question": text.format(f"'{name}'"), "answer": str(value)}
        for name, *values in chosen
        for text, value in zip(COLUMNS.values(), values)
    ]


def states(reply: str | None, answer: str) -> bool:
    """Returns whether the right number is the only one in the reply."""
    return set(re.findall(r"\d+", reply or "")) == {answer}


def right_number_reward(attempt: Attempt) -> float:
    return states(attempt.answer, attempt.aliases[0])


def lookup_reward(attempt: Attempt) -> float:
    return any(states(turn.observation, attempt.aliases[0]) for turn in attempt.turns)


class Shop(ToolEnvironment):
    tools = [query]
    rewards = [right_number_reward, Reward(lookup_reward, 0.5)]

    def rows(self, split: str) -> list[Task]:
        return questions(split)

    def success(self, attempt: Attempt) -> bool:
        return bool(right_number_reward(attempt))
