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

api/overview
------------
    version     as above
    title       text: the paths
    facts       [[name, text], ...], as `rlrecord info` has them
    message     text to show in place of charts and table if there is no step, else null
    notes       [text]
    series      [{run, policy, phase, label}]: the lines of the charts. `label` has what tells one from the others
    panels      [{name: "return" | "length", x_label, y_label, curves: [{series: index, x, y, low, high}]}]
                The curves of `rlrecord plot`: `y` is the mean, `low` and `high` the 10th and 90th percentiles
    code        code that sets `data` to all that the table has, or null if none can. Then offer no copying
    table       {rows: how many, episode: [key], lane: [int], series: [index | null], x: [int | null], columns}

The table has a row for each trajectory, so the agents of an episode share its key. A key is 16 hex digits, and stays the
same while a run grows. `series` and `x` say which point of the curves a row counts towards, if any. Each column has a
`name`, a `kind`, and `values` with an item for each row, which is null where the row has none:

    kind        values                       also has
    "number"    numbers                      code, and `arguments`: the names of a lower and an upper bound, or null
    "text"      texts                        code
    "choice"    indices into `choices`       choices: [{text, code, literal}], and `argument`: a name or null

The columns are those of these that the data has: `eps_id` (text; sort its digits as numbers), `run`, `dataset`,
`policy_id`, `agent_id`, `phase` (choices), `iteration`, `length`, `return` (numbers), `end` (a choice of "terminated",
"truncated" and "unfinished"), `complete` (a choice of "yes" and "no"), and `final_info.KEY` or `last_info.KEY` of any
kind. The best, median and worst are by `return`, among the complete rows if there are any.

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
    key, eps_id (text | null), run, phase
    code        code that sets `episode` to a dataset of just this episode, or null
    notes       [text]
    first_tick, last_tick
                The cursor's range. The last tick is the one after the last action, where last observations are
    renders     null, or {width, height, ticks: [int]}: the env's rendered frames. Show the latest at or before the cursor
    lanes       in the order in which they joined:
        agent (text | null), policy, iteration (int | null), length, return (number), complete (bool), notes
        end         "terminated" | "truncated" | "unfinished"
        ticks       [int], rising, `length + 1` of them: the tick of each position. The lane joined at the first, acted
                    at all but the last, and left at the last unless it is unfinished
        t           [int], `length` of them: the agent's own count of its steps
        gaps        [{position, steps}]: so many steps (null if unknown) are missing before this position, which may be 0
        rewards, running_sum
                    [number] for each step, or both null. The sum includes the step's own reward
        value       null, or {estimates: [number], returns: [number] | null, gamma: number | null, is_partial, notes}
                    `returns` is the discounted return from each step on, and null at steps where a gap follows. With
                    `is_partial` the episode did not terminate, so it lacks what would have come later: draw it dashed
        actions     a list with an item for each component of an action:
                    {name, kind: "choice", choices: [text], distribution: "categorical" | null}
                    {name, kind: "number", low, high (null if unbounded), distribution: "gaussian" | "squashed" | null}
                    {name, kind: "text", distribution: null}
        action_notes
        components  [{name, kind: "number" | "text"}]: the parts of an observation, apart from large images
        observation_notes
        images      [{name, width, height, layers: [text], legend: [[text, "#rrggbb"]] | null, has_last, notes}]
                    `layers` names each frame of a stack, or each channel of a grid; a plain image has one. `legend`
                    gives the value of each colour of a grid, whose cells are one pixel each. With `has_last` there is
                    one at position `length` too
        steps_per_block
        infos_per_block     null if the lane has no infos

api/episode/KEY/LANE/steps/BLOCK
--------------------------------
The steps from position `start = BLOCK * steps_per_block` on. LANE and BLOCK count from 0. Each list has an item for each
step of the block.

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
`{start, count, infos, new_infos}`, from position `BLOCK * infos_per_block` on. `infos` came with each step's observation
and `new_infos` after its action. Each is null if the data lacks it, or has for each step `[[key, text], ...]`.

api/episode/KEY/LANE/image/IMAGE/POSITION.png
---------------------------------------------
One of the lane's `images`, by its index, at a position. Its layers stand side by side, so the PNG is
`width * len(layers)` wide. Scale it up without smoothing.

api/episode/KEY/render/NUMBER.png
---------------------------------
The rendered frame at `renders.ticks[NUMBER]`.
"""
