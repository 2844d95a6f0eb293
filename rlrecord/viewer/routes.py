"""The viewer's URLs and their answers: all that the page knows. Nothing here needs HTTP.

Python decides what the data means, and the page only draws. Each answer depends only on its URL and the data. URLs are
relative to the page. A failure has the status 404 or 500 and the body `{"error": text}`, which is fit to be shown.

Values
------
`text` is for people, may come from the dataset, and must never be read as markup. Ids are always text. `notes` are
lists of sentences on what is assumed, missing or unknown, to be shown beside what they belong to. `code` is Python.

A `number` is exact. It is a JSON number, null where there is none, or a string for what JSON cannot hold: `"NaN"`,
`"Infinity"`, `"-Infinity"`, or the digits of an int beyond 2**53. So draw `Number(x)` and print `String(x)`. A float32
has the shortest digits that name it (`0.1`), and a bool is 0 or 1.

A *lane* is one trajectory of an episode. Its steps have the *positions* 0 to `length - 1`: at each, the agent had an
observation, acted, and got a reward. Position `length` is what came last, and has only an observation. A *tick* is a
time on the env's clock, which all lanes share.

api/version
-----------
`{"version": text, "error": text | null}`. Ask every second or two. When the version changes, ask again for the overview
and for any open episode that is unfinished. `error` says why the dataset can no longer be read, while the other answers
still describe it as it last was.

api/facts
---------
`{title, facts}` of the overview, for a page that shows an episode while the run goes on.

api/overview
------------
    version     as above
    title       text: the paths
    facts       [[name, text], ...], as `rlrecord info` has them
    message     text to show in place of charts and table if there is no step, else null
    notes       [text]
    series      [{run, policy, phase, label, pair}]: the lines of the charts. `label` has what tells one from the
                others. `pair` counts from 0, and is the same for the two phases of one policy in one recording
    panels      [{name: "return" | "length", x_label, y_label, curves: [{series: index, x, y, low, high}]}]
                The curves of `rlrecord plot`: `y` is the mean, `low` and `high` the 10th and 90th percentiles
    chart_notes [text], to stand below the charts
    excerpt     null, or for a table of only some episodes {rows: how many there are in all, ranks: [[text, row]]}.
                `ranks` has those of the best, median and worst of all that the table has. Offer no others
    code        code that sets `data` to all that the table has, or null if none can. Then offer no copying
    table       {rows: how many, episode: [key], lane: [int], series: [index | null], x: [int | null], columns}

The table has a row for each trajectory, so the agents of an episode share its key. A key is 16 hex digits, and stays
the same while a run grows. `series` and `x` say which point of the curves a row counts towards, if any. Each column has
a `name`, a `kind`, and `values` with an item for each row, which is null where the row has none:

    kind        values                       also has
    "number"    numbers                      code, and `arguments`: the names of a lower and an upper bound, or null
    "text"      texts                        code
    "choice"    indices into `choices`       choices: [{text, code, literal}], and `argument`: a name or null

The columns are those of these that the data has: `eps_id` (text; sort its digits as numbers), `run`, `dataset`,
`policy_id`, `agent_id`, `phase` (choices), `iteration`, `length`, `return` (numbers), `end` (a choice of "terminated",
"truncated" and "unfinished"), `complete` and `rendered` ("yes" and "no"), and `final_info.KEY` or `last_info.KEY` of
any kind. The best, median and worst are by `return`, among the complete rows if there are any.

The rows that meet some conditions are copied as the overview's `code` and more lines. A row without a value meets no
condition on that column, and nor does NaN. If each condition's column has `argument` or `arguments`, and each chosen
choice has a `literal`, that is

    selected = data.filter(ARGUMENT=[LITERAL, LITERAL], LOWER_ARGUMENT=3, UPPER_ARGUMENT=7.5)

and otherwise, with a term for each condition,

    summary = data.summary()
    selected = data.filter(trajectories=summary[TERM & TERM])

    number      (CODE >= 3), (CODE <= 7.5), or another comparison but !=
    text        (CODE == "text"), or CODE.str.contains("text", regex=False, na=False), quoted as by JSON.stringify
    choice      (CODE | CODE), with the codes of the chosen choices

api/episode/KEY
---------------
An episode that was asked for lately is served as it last was, even once a moving filter has left it behind.

    key, eps_id (text | null), run, phase
    code        code that sets `episode` to a dataset of just this episode, or null
    notes       [text]
    first_tick, last_tick
                The cursor's range. The last tick is after the last action, where last observations are
    renders     null, or {width, height, ticks: [int]}: rendered frames. Show the latest at or before the cursor
    lanes       in the order of their agents:
        agent (text | null), policy, iteration (int | null), length, return (number), complete (bool), notes
        end         "terminated" | "truncated" | "unfinished"
        ticks       [int], rising, `length + 1` of them: the tick of each position. The lane joined at the first, acted
                    at all but the last, and left at the last unless it is unfinished. For an agent that takes turns,
                    the last may be later than the truth, which the data seldom has
        t           [int], `length` of them: the agent's own count of its steps
        gaps        [{position, steps}]: so many steps (null if unknown) are missing before a position, even 0
        rewards, running_sum
                    [number] for each step, or both null. The sum includes the step's own reward
        value       null, or {estimates: [number], returns: [number] | null, gamma: number | null, is_partial, notes}
                    `returns` is the discounted return from each step on, and null at steps where a gap follows. With
                    `is_partial` the episode did not terminate, so it lacks what would have come later: draw it dashed
        chart_notes [text]: why a chart is missing
        actions     a list with an item for each component of an action:
                    {name, kind: "choice", choices: [text], distribution: "categorical" | null}
                    {name, kind: "number", low, high (null if unbounded), distribution: "gaussian" | "squashed" | null}
                    {name, kind: "text", distribution: null}
        action_notes
        components  [{name, kind: "number" | "text", is_drawn}]: the parts of an observation, apart from large images.
                    With `is_drawn` it is a cell of one of the `images`
        observation_notes
        images      [{name, width, height, layers: [text], legend: [[text, "#rrggbb"]] | null, has_last, notes}]
                    `layers` names each frame of a stack, or each channel of a grid; a plain image has one. `legend`
                    gives the value of each colour of a grid, whose cells are one pixel each. With `has_last` there is
                    one at position `length` too
        steps_per_block
        infos_per_block     null if the lane has no infos

api/episode/KEY/LANE/steps/BLOCK
--------------------------------
The steps from position `start = BLOCK * steps_per_block` on. LANE and BLOCK count from 0. Each list has an item for
each step of the block.

    start, count
    actions     for each of the lane's `actions`, {values: [number or text]}, and by its kind and distribution:
                "choice"        chosen: [index into `choices` | null]
                "categorical"   probs: [[a number for each choice]]
                "gaussian"      mean, std: [number], in the units of `values`, and not clipped
                "squashed"      mean, std likewise, and inner_mean, inner_std of the Gaussian `u` from which an action
                                is `low + (tanh(u) + 1) / 2 * (high - low)`
    components  for each of the lane's `components`, [number or text]
    last        in the lane's last block, the value of each component at position `length`, if that is known; else null

api/episode/KEY/LANE/infos/BLOCK
--------------------------------
`{start, count, infos, new_infos}`, from position `BLOCK * infos_per_block` on. `infos` came with each step's
observation and `new_infos` after its action. Each is null if the data lacks it, or has for each step
`[[key, text], ...]`.

api/episode/KEY/LANE/image/IMAGE/POSITION.png
---------------------------------------------
One of the lane's `images`, by its index, at a position. Its layers stand side by side, so the PNG is
`width * len(layers)` wide. Scale it up without smoothing.

api/episode/KEY/render/NUMBER.png
---------------------------------
The rendered frame at `renders.ticks[NUMBER]`.
"""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import orjson

from rlrecord.common.arrays import Array
from rlrecord.dataset.dataset import Dataset
from rlrecord.dataset.tables.typed import as_text
from rlrecord.errors import RLRecordError
from rlrecord.viewer.catalogue import Catalogue
from rlrecord.viewer.code import dataset_code, episode_code
from rlrecord.viewer.following import Follower
from rlrecord.viewer.images import png
from rlrecord.viewer.overview import facts_answer, overview_answer

if TYPE_CHECKING:
    from rlrecord.viewer.episode import Episode

_EPISODE_URL = re.compile(r"api/episode/([0-9a-f]{16})((?:/[a-z]+|/[0-9]{1,9})*(?:\.png)?)")
#: How many of the episodes that were asked for last stay open.
_OPEN_EPISODES = 8


class Answer(NamedTuple):
    status: int
    media_type: str
    body: bytes


class _NoSuchThing(RLRecordError):
    """What a URL names is not in the dataset."""


@dataclass
class _Kept:
    """What has been worked out from one catalogue, and goes when that does. `lock` keeps it from being done twice.

    `homes` has, for each episode that was asked for lately, the newest catalogue that has it.
    """

    catalogue: Catalogue
    homes: dict[str, Catalogue] = field(default_factory=dict)
    overview: Answer | None = None
    episodes: dict[str, "Episode"] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Routes:
    """Answers the page's URLs. Threads may share it.

    Args:
        data: A dataset, or to follow a run a function that opens it as it is then.
        opening: Code that opens the dataset without its filters. Without it, the page has no code to copy.
    """

    def __init__(self, data: Dataset | Callable[[], Dataset], opening: str | None = None) -> None:
        self._follower = Follower(data if callable(data) else lambda: data)
        self._opening = opening
        self._kept: _Kept | None = None

    @property
    def catalogue(self) -> Catalogue:
        return self._newest().catalogue

    def answer(self, url: str) -> Answer:
        """rlrecord's own errors become answers. Any other is a fault, and is raised."""
        try:
            return self._answer(url)
        except RLRecordError as error:
            return failure(404 if isinstance(error, _NoSuchThing) else 500, str(error))

    def overview(self, keys: Iterable[str] | None = None) -> Answer:
        """The answer of `api/overview`, with only these episodes in its table."""
        kept = self._newest()
        if keys is not None:
            return self._overview(kept.catalogue, np.flatnonzero(np.isin(kept.catalogue.keys, list(keys))))
        with kept.lock:
            kept.overview = kept.overview or self._overview(kept.catalogue, np.arange(len(kept.catalogue.index)))
            return kept.overview

    def episode(self, key: str) -> "Episode":
        from rlrecord.viewer.episode import Episode  # It imports Gymnasium, for which the overview need not wait.

        kept = self._newest()
        with kept.lock:
            if key not in kept.episodes:
                home = kept.homes.get(key, kept.catalogue)
                if not len(rows := home.rows_of(key)):
                    raise _NoSuchThing("The dataset has no such episode. The link may be of other paths or filters.")
                others = [item for item in kept.homes.items() if item[0] != key]
                kept.homes = dict([*others[1 - _OPEN_EPISODES :], (key, home)])
                still_open = {other: episode for other, episode in kept.episodes.items() if other in kept.homes}
                kept.episodes = still_open | {key: Episode(home, key, rows)}
            return kept.episodes[key]

    def urls_of(self, key: str) -> Iterator[str]:
        """Every URL of an episode, its own first."""
        episode, root = self.episode(key), f"api/episode/{key}"
        yield root
        for number, lane in enumerate(episode.lanes):
            for kind, per_block in (("steps", lane.steps_per_block), ("infos", lane.infos_per_block)):
                yield from (f"{root}/{number}/{kind}/{block}" for block in range(lane.count_blocks(per_block)))
            for image in range(len(lane.observations.images)):
                yield from (
                    f"{root}/{number}/image/{image}/{position}.png" for position in range(lane.count_pictures())
                )
        yield from (f"{root}/render/{number}.png" for number in range(len(episode.frames)))

    def _newest(self) -> _Kept:
        catalogue, kept = self._follower.newest(), self._kept
        if kept is None or kept.catalogue is not catalogue:
            earlier = kept.homes if kept else {}
            homes = {key: catalogue if len(catalogue.rows_of(key)) else home for key, home in earlier.items()}
            kept = self._kept = _Kept(catalogue, homes)
        return kept

    def _overview(self, catalogue: Catalogue, rows: Array) -> Answer:
        return _json(overview_answer(catalogue, self._code(catalogue), rows))

    def _answer(self, url: str) -> Answer:
        if url == "api/version":
            self._follower.look_again()
            version, error = self.catalogue.version, self._follower.error
            return _json({"version": version, "error": error and as_text(error)})
        if url == "api/facts":
            return _json(facts_answer(self.catalogue))
        if url == "api/overview":
            return self.overview()
        if (match := _EPISODE_URL.fullmatch(url)) and (answer := self._of_episode(self.episode(match[1]), match[2])):
            return answer
        raise _NoSuchThing("There is nothing at this address.")

    def _of_episode(self, episode: "Episode", rest: str) -> Answer | None:
        """The answer for what follows an episode's key in a URL, if that names anything."""
        shape, places = re.sub(r"\d+", "N", rest), list(map(int, re.findall(r"\d+", rest)))
        lane = episode.lanes[places[0]] if places and places[0] < len(episode.lanes) else None
        match shape, places:
            case "", _:
                code = episode_code(self._code(episode.catalogue), episode.catalogue, episode.rows)
                answer = episode.to_json()
                if episode.catalogue is not self.catalogue and not len(self.catalogue.rows_of(episode.key)):
                    answer["notes"].append("The selection has moved on from this episode. It is shown as it last was.")
                return _json(answer | {"code": code})
            case "/render/N.png", [number] if number < len(episode.frames):
                return _png(episode.frames.png(number))
            case "/N/steps/N", [_, block] if lane and block < lane.count_blocks(lane.steps_per_block):
                return _json(lane.steps_block(block))
            case "/N/infos/N", [_, block] if lane and block < lane.count_blocks(lane.infos_per_block):
                return _json(lane.infos_block(block))
            case "/N/image/N/N.png", [_, image, position] if (
                lane and image < len(lane.observations.images) and position < lane.count_pictures()
            ):
                return _png(png(lane.picture(image, position)))
        return None

    def _code(self, catalogue: Catalogue) -> str | None:
        return dataset_code(self._opening, catalogue.scan.selection)


def failure(status: int, message: str) -> Answer:
    return _json({"error": as_text(message)})._replace(status=status)


def _json(document: Any) -> Answer:
    # The copy is without the spare room of orjson's buffer, which is several times a large answer's size.
    return Answer(200, "application/json", bytes(memoryview(orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY))))


def _png(file: bytes) -> Answer:
    return Answer(200, "image/png", file)
