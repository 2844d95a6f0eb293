"""The files of `rlrecord view --output`, each within a limit on its size."""

from collections.abc import Sequence
from typing import BinaryIO

from rlrecord.common.text import show_bytes
from rlrecord.errors import ConfigError
from rlrecord.viewer.routes import Routes
from rlrecord.viewer.sharing.animation import animation_of, gif_of
from rlrecord.viewer.sharing.choosing import choose_episodes
from rlrecord.viewer.sharing.embedding import address_of, bytes_in_page, embedded, page_with


def write_page(routes: Routes, names: Sequence[str], file: BinaryIO, max_bytes: int) -> str:
    """Write the overview and the named episodes as one HTML file, and say what it holds."""
    chosen = choose_episodes(routes.catalogue, names, only_one=False)
    keys = [routes.catalogue.keys[row] for row in chosen.rows]
    start = address_of(routes, chosen.rows[0]) if len(keys) == 1 else "#overview"
    answers = {"api/overview": embedded(routes.overview(keys))}
    size = len(page_with(answers, start))
    for done, key in enumerate(keys):
        for url in routes.urls_of(key):
            answers[url] = embedded(routes.answer(url))
            if (size := size + bytes_in_page(url, answers[url])) > max_bytes:
                remedy = f"Only the first {done:,} fit: choose fewer with --episode" if done else "Choose a shorter one"
                raise _too_large(f"A page of {chosen.text}", max_bytes, remedy)
    file.write(page_with(answers, start))
    return chosen.text


def write_gif(routes: Routes, names: Sequence[str], file: BinaryIO, max_bytes: int) -> str:
    """Write the named episode as an animation, and say what it holds."""
    catalogue = routes.catalogue
    chosen = choose_episodes(catalogue, names, only_one=True)
    (row,) = chosen.rows
    animation, size = animation_of(routes.episode(catalogue.keys[row]), catalogue.lane[row]), 0
    for piece in gif_of(animation):
        if (size := size + file.write(piece)) > max_bytes:
            raise _too_large(f"An animation of {animation.text}", max_bytes, "Choose a shorter episode")
    return f"{animation.text}, from {chosen.text}"


def _too_large(subject: str, max_bytes: int, remedy: str) -> ConfigError:
    return ConfigError(
        f"{subject} would be larger than {show_bytes(max_bytes)}, so nothing was written. {remedy}, or raise --max-mib."
    )
