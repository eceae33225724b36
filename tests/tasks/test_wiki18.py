import hashlib
import io
import random
import shutil
import tarfile

import pytest
from huggingface_hub import constants

from tests.support.qa import mock_server, write_corpus

MIB = 2**20
INDEX = random.Random(0).randbytes(5 * MIB)


@pytest.fixture
def originals(tmp_path):
    """The hub's files, in miniature."""
    (folder := tmp_path / "originals").mkdir()
    corpus = write_corpus(tmp_path / "wanted.jsonl").read_bytes()
    with tarfile.open(folder / "wiki-18.jsonl.gz", "w:gz") as archive:
        member = tarfile.TarInfo("data00/indexes/wiki_dump.jsonl")
        member.size = len(corpus)
        archive.addfile(member, io.BytesIO(corpus))
    (folder / "part_aa").write_bytes(INDEX[: 2 * MIB + 5])
    (folder / "part_ab").write_bytes(INDEX[2 * MIB + 5 :])
    (folder / "bm25").mkdir()
    (folder / "bm25" / "segments_1").write_bytes(b"lucene")
    (folder / "bm25" / "write.lock").touch()
    return folder


@pytest.fixture
def hub(originals, monkeypatch):
    """Serves them as the hub does. A name in `faults` fails once, in that way."""
    faults, fetched = {}, []

    def answer(request, body):
        if "/tree/" in request.path:
            contents = {str(f.relative_to(originals)): f.read_bytes() for f in originals.rglob("*") if f.is_file()}
            large = {
                n: {"size": len(c), "oid": hashlib.sha256(c).hexdigest(), "pointerSize": 1} for n, c in contents.items()
            }
            return 200, [{"type": "file", "path": n, "size": f["size"], "oid": "0", "lfs": f} for n, f in large.items()]
        name, offset = request.path.partition("/main/")[2], int(request.headers["Range"][6:-1])
        fetched.append((name, offset))
        content, fault = (originals / name).read_bytes()[offset:], faults.pop(name, None)
        return 206, {"cut": content[: MIB + 9], "garbled": content[::-1], None: content}[fault], len(content)

    with mock_server(answer) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        yield faults, fetched


def assert_whole(tmp_path):
    out = tmp_path / "data" / "wiki18"
    assert (out / "corpus.jsonl").read_bytes() == (tmp_path / "wanted.jsonl").read_bytes()
    assert (out / "e5_Flat.index").read_bytes() == INDEX
    assert {file.name for file in out.iterdir()} - {".lock"} == {"corpus.jsonl", "e5_Flat.index", "manifest.json"}


@pytest.mark.parametrize(("fault", "resumed_at"), [("cut", MIB), ("garbled", 0)])
def test_a_broken_download_continues_where_it_was_good(abbel, hub, tmp_path, fault, resumed_at):
    faults, fetched = hub
    faults["part_ab"] = fault
    failed = abbel("prepare-data", "wiki18")
    assert failed.code == 1 and "This needs 5.2 MB" in failed.err and "repeat the command" in failed.err
    assert not (tmp_path / "data" / "wiki18" / "e5_Flat.index").exists()
    for _ in range(2):
        assert "abbel retriever up --corpus" in abbel("prepare-data", "wiki18").out
    assert fetched == [("wiki-18.jsonl.gz", 0), ("part_aa", 0), ("part_ab", 0), ("part_ab", resumed_at)]
    assert_whole(tmp_path)


def test_the_lucene_index_is_a_folder(abbel, hub, tmp_path):
    index = tmp_path / abbel("prepare-data", "wiki18", "--index", "bm25", "--json").json["index"]
    assert {file.name: file.read_bytes() for file in index.iterdir()} == {"segments_1": b"lucene", "write.lock": b""}


def test_too_little_disk_and_a_dry_run_fetch_nothing(abbel, hub, tmp_path, monkeypatch):
    assert abbel("prepare-data", "wiki18", "--dry-run", "--json").json["bytes_needed"] > len(INDEX)
    usage = shutil.disk_usage(tmp_path)._replace(free=MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert abbel("prepare-data", "wiki18").refused("too little room")
    assert not hub[1] and not (tmp_path / "data").exists()


def test_local_files_are_joined_and_left_as_they_were(abbel, originals, tmp_path):
    before = sorted(originals.iterdir())
    assert abbel("prepare-data", "wiki18", "--from", originals).code == 0
    assert_whole(tmp_path)
    assert sorted(originals.iterdir()) == before


def test_a_missing_part_and_a_cut_archive_are_named(abbel, originals):
    (originals / "part_ab").unlink()
    assert abbel("prepare-data", "wiki18", "--from", originals).refused("lacks part_ab")
    archive = originals / "wiki-18.jsonl.gz"
    archive.write_bytes(archive.read_bytes()[:-20])
    assert abbel("prepare-data", "wiki18", "--from", archive, "--index", "none").refused("wiki-18.jsonl.gz", "whole")
