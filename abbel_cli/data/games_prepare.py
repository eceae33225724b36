"""`abbel prepare-data games`: check PAPRIKA's files, and keep them unchanged in a prepared folder."""

import shutil
from pathlib import Path

import aiohttp

from abbel_cli.data.games import GAMES, game_named_by, read_game
from abbel_cli.data.prepared import preparing
from abbel_cli.errors import UserError, first_line
from abbel_cli.progress import Progress

PAPRIKA = "https://raw.githubusercontent.com/tajwarfahim/paprika/8470461/llm_exploration/game/game_configs"


async def prepare_games(source: Path | None, out: Path, progress: Progress) -> dict[str, dict[str, int]]:
    """Returns the size of each game's splits."""
    files = _local_files(source) if source else {}
    with preparing(out, "games") as draft:
        if not source:
            files = await _download(draft.folder, progress)
        sizes = {}
        for game, file in files.items():
            sizes[game] = {split: len(rows) for split, rows in read_game(file, game).splits.items() if rows}
            if source:
                shutil.copyfile(file, draft.folder / f"{game}.json")
        for game in GAMES:
            if game not in files and (out / f"{game}.json").exists():
                shutil.copyfile(out / f"{game}.json", draft.folder / f"{game}.json")
        draft.facts["source"] = str(source.resolve()) if source else PAPRIKA
    return sizes


def _local_files(source: Path) -> dict[str, Path]:
    if not source.exists():
        raise UserError(f"There is no {source}; check the path after --from.")
    candidates = sorted(source.glob("[!.]*.[jJ][sS][oO][nN]")) if source.is_dir() else [source]
    files: dict[str, Path] = {}
    for game in GAMES:
        named = [file for file in candidates if game_named_by(file) == game]
        # PAPRIKA's own folder also has variants, such as wordle_modified.json.
        named = [file for file in named if file.stem == game] or named
        if len(named) > 1:
            raise UserError(f"Both {named[0]} and {named[1]} look like {game}; name the right one {game}.json.")
        files |= dict.fromkeys([game], named[0]) if named else {}
    if not files:
        raise UserError(f"{source} has no game's file; name each one after its game: {', '.join(GAMES)} (.json).")
    return files


async def _download(folder: Path, progress: Progress) -> dict[str, Path]:
    files = {game: folder / f"{game}.json" for game in GAMES}
    progress.begin("Downloading", len(files))
    timeout = aiohttp.ClientTimeout(sock_connect=20, sock_read=60)
    async with aiohttp.ClientSession(timeout=timeout, trust_env=True, raise_for_status=True) as http:
        for file in files.values():
            try:
                async with http.get(url := f"{PAPRIKA}/{file.name}") as response:
                    file.write_bytes(await response.read())
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = error.message if isinstance(error, aiohttp.ClientResponseError) else first_line(error)
                raise UserError(f"Cannot download {url} ({cause}); pass a local copy with --from.") from None
            progress.advance()
    return files
