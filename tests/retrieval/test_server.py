import asyncio
import json
import os
import socket
import urllib.request

import psutil
import pytest
from fastapi.testclient import TestClient

from abbel_cli.retrieval import background, client, searcher
from abbel_cli.retrieval.base import MAX_BODY_BYTES, Hit, ServerSettings
from abbel_cli.retrieval.client import RetrieverClient
from abbel_cli.retrieval.searcher import Searcher
from abbel_cli.retrieval.server import load_app
from abbel_cli.util.errors import ServiceError, UserError
from abbel_cli.util.progress import Progress
from tests.support.qa import free_port, mock_server, own_cache, passage, write_corpus  # noqa: F401


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "c.jsonl")


def app(corpus, base_url="http://127.0.0.1", **settings):
    return TestClient(load_app(ServerSettings(corpus=corpus, **settings), Progress()), base_url=base_url)


def test_the_protocol_is_search_r1s(corpus):
    with app(corpus) as http:

        def result(**body):
            return http.post("/retrieve", json=body).json()["result"]

        assert result(queries=["Land1", "Land2"]) == [[passage(1)], [passage(2)]]
        [[scored]] = result(queries=["Land1"], return_scores=True)
        assert scored.keys() == {"document", "score"} and scored["document"] == passage(1) and scored["score"] > 0
        assert result(queries=[]) == []
        sizes = [len(result(queries=["capital"], topk=topk)[0]) for topk in (None, 0, 1, 100)]
        assert sizes == [3, 3, 1, 20]
        assert result(queries=["Land1 " + "x" * 5000 + " Land2"]) == [[passage(1)]]


def test_bad_and_oversized_requests_are_refused(corpus):
    bodies = [{}, {"queries": "x"}, {"queries": [1]}, {"queries": ["\ud800"]}, {"queries": ["x"] * 4097}]
    bodies += [{"queries": ["x"], "topk": topk} for topk in (-1, 101)] + [{"queries": ["x"] * 501, "topk": 100}]
    with app(corpus) as http:
        for content in [*map(json.dumps, bodies), "{", b"\xff"]:
            assert http.post("/retrieve", content=content).status_code == 422, content
        assert http.post("/retrieve", content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413


def test_a_token_guards_every_route(corpus, monkeypatch):
    monkeypatch.setenv("TOKEN", "sesame")
    with app(corpus, key_env="TOKEN") as http:
        for token, status in [("", 401), ("Bearer wrong", 401), ("Bearer sesame", 200)]:
            assert http.get("/health", headers={"Authorization": token}).status_code == status
            assert http.post("/retrieve", json={"queries": []}, headers={"Authorization": token}).status_code == status


def test_without_a_token_only_local_names_are_served(corpus):
    for settings, status in [({}, 403), ({"trusted_network": True}, 200)]:
        with app(corpus, "http://elsewhere.test", **settings) as http:
            assert http.get("/health").status_code == status


class Echo:
    method = "echo"

    def __init__(self, size=1):
        self.size, self.batches = size, []

    def search(self, queries, topk):
        self.batches.append(list(queries))
        if "fail" in queries:
            raise OSError("disk gone")
        return [[Hit({"id": str(n), "contents": query}, -n) for n in range(topk)] for query in queries]


@pytest.mark.parametrize("size", [1, searcher.INLINE_PASSAGES + 1])
def test_concurrent_queries_share_a_batch_and_repeats_are_not_searched(size):
    index = Echo(size)
    shared, asked = Searcher(index), [(f"q{n % 32}", 1 + n % 2) for n in range(64)]

    async def ask():
        return await asyncio.gather(*(shared.search([query], topk) for query, topk in asked))

    for _ in range(2):
        found = asyncio.run(ask())
        assert [[hit.passage["contents"] for hit in hits] for [hits] in found] == [[q] * topk for q, topk in asked]
    assert index.batches == [[f"q{n}" for n in range(32)]]
    assert shared.counts == {"queries": 128, "repeats": 96, "batches": 1}


def test_a_failure_or_a_cancelled_query_leaves_the_others_served(monkeypatch):
    monkeypatch.setattr(searcher, "CACHED_HITS", 2)
    index = Echo()

    async def ask(shared):
        with pytest.raises(ServiceError, match="disk gone"):
            await shared.search(["fail"], 1)
        leaves, stays = (asyncio.create_task(shared.search(["a"], 1)) for _ in range(2))
        await asyncio.sleep(0)
        leaves.cancel()
        assert (await stays)[0][0].passage["contents"] == "a"
        for query in "bacab":
            await shared.search([query], 1)

    asyncio.run(ask(Searcher(index)))
    assert index.batches == [["fail"], ["a"], ["b"], ["c"], ["b"]]


def test_a_passage_of_one_line_has_no_title():
    hits = [Hit({"contents": text}, 0) for text in (' "T"\r\na\nb ', "only text")]
    assert [(hit.title, hit.text) for hit in hits] == [('"T"', "a\nb"), ('""', "only text")]


def search(url, on_retry=None):
    async def ask():
        async with RetrieverClient(url) as remote:
            return await remote.search(["q"], 3, on_retry)

    return asyncio.run(ask())


def test_the_client_reads_search_r1s_replies_through_an_outage(monkeypatch):
    monkeypatch.setattr(client, "BACKOFF_S", 0)
    padded = [{"document": {"title": "T", "text": "x", "contents": '"T"\nx'}, "score": 0.5}] * 3
    replies, requests, retries = (
        [(500, b""), (200, b"<html>"), (200, {"result": []}), (200, {"result": [padded]})],
        [],
        [],
    )

    def answer(request, body):
        requests.append((request.path, json.loads(body)))
        return replies.pop(0)

    with mock_server(answer) as url:
        [[hit]] = search(f"{url}/retrieve", lambda: retries.append(1))
    assert (hit.title, hit.text, hit.score, len(retries)) == ('"T"', "x", 0.5, 3)
    assert requests[0] == ("/retrieve", {"queries": ["q"], "topk": 3, "return_scores": True})


@pytest.mark.parametrize(("status", "error"), [(503, ServiceError), (401, UserError)])
def test_the_client_tells_an_outage_from_a_mistake(monkeypatch, status, error):
    monkeypatch.setattr(client, "BACKOFF_S", 0)
    with mock_server(lambda *_: (status, b"no")) as url, pytest.raises(error, match=f"HTTP {status}"):
        search(url)


def test_up_search_status_and_down(abbel, corpus, monkeypatch):
    """The memory is stated before loading, and `up` returns only once queries work."""
    monkeypatch.setenv("TOKEN", "sesame")
    port = ["--port", free_port()]
    up = ["retriever", "up", "--corpus", corpus, "--key-env", "TOKEN", *port, "--json"]
    try:
        started = abbel(*up)
        assert started.json["passages"] == 20 and "The index needs" in started.err
        body, headers = json.dumps({"queries": ["Land4"]}).encode(), {"Authorization": "Bearer sesame"}
        with urllib.request.urlopen(urllib.request.Request(started.json["url"], body, headers)) as reply:
            assert json.load(reply) == {"result": [[passage(4)]]}
        assert "Town7" in abbel("retriever", "search", "where", "is", "Land7", *port).out
        assert (
            abbel(*up).json["pid"] == abbel("retriever", "status", *port, "--json").json["pid"] == started.json["pid"]
        )
        assert abbel(*up, "--topk", 5).refused("already has a retriever", "down")
        write_corpus(corpus, 21)
        assert abbel(*up).refused("already has a retriever")
    finally:
        assert "Stopped" in abbel("retriever", "down", *port).out
    assert abbel("retriever", "status", *port).code == 1
    socket.create_server(("127.0.0.1", port[1])).close()


def test_a_failure_to_load_reaches_the_user(abbel, corpus, tmp_path):
    from abbel_cli.retrieval.indexes import find_or_build

    settings = ServerSettings(corpus=corpus, index=tmp_path / "index", port=free_port())
    (find_or_build(settings, Progress()).path / "vocab.index.json").unlink()
    assert abbel("retriever", "up", "--corpus", corpus, "--index", "index", "--port", settings.port).refused("damaged")
    assert background.Record.running(settings.port) is None


def test_down_spares_a_process_that_took_over_the_pid(abbel):
    with psutil.Popen(["sleep", "30"]) as other:
        settings = ServerSettings(port=free_port())
        record = background.Record(pid=other.pid, started=-5.0, settings=settings, corpus=None)
        background._file(settings.port, "json").write_text(record.model_dump_json())
        assert "no server" in abbel("retriever", "down", "--port", settings.port).out
        assert other.poll() is None
        other.kill()


@pytest.mark.parametrize("command", [["retriever", "up"], ["serve-retriever"]])
def test_mistakes_are_named_before_anything_starts(abbel, corpus, command):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert abbel(*command, "--corpus", corpus, "--port", port).refused(f"Port {port} is in use")
    command = [*command, "--port", port]
    assert abbel(*command, "--corpus", corpus, "--host", "0.0.0.0").refused("--key-env", "--trusted-network")
    assert "NO_SUCH_TOKEN" not in os.environ
    assert abbel(*command, "--corpus", corpus, "--key-env", "NO_SUCH_TOKEN").refused("NO_SUCH_TOKEN is not set")
    assert abbel(*command, "--corpus", "missing.jsonl").refused("missing.jsonl")
    assert abbel(*command).refused("--corpus")
