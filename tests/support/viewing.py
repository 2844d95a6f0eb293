"""The viewer's answers as the page gets them, without a server."""

import io
import json

import numpy as np
from PIL import Image

import rlrecord
from rlrecord.viewer.code import opening_code
from rlrecord.viewer.routes import Routes


def episode_steps(length, eps_id=0, end="terminateds", first_t=0, **columns):
    """The columns of one trajectory, whose last step has the flag `end`."""
    flags = {name: (np.arange(length) == length - 1) & (name == end) for name in ("terminateds", "truncateds")}
    keys = {"eps_id": [eps_id] * length, "t": first_t + np.arange(length)}
    return {**keys, "rewards": np.ones(length), **flags, **columns}


class Viewer:
    """Follows a path, as the command does, with these arguments of `filter`."""

    def __init__(self, path, **filters):
        self.routes = Routes(lambda: rlrecord.open(path).filter(**filters), opening_code(path, None, False))

    def get(self, url, status=200):
        """Strict JSON, or a PNG's pixels."""
        answer = self.routes.answer(url)
        assert answer.status == status, answer.body
        if answer.media_type == "image/png":
            return np.array(Image.open(io.BytesIO(answer.body)))
        return json.loads(answer.body, parse_constant=lambda name: 1 / 0)

    def poll(self):
        self.routes._follower._next_look = 0
        return self.get("api/version")

    @property
    def table(self):
        """By name, each column's values, with the texts of its choices; and the table's own lists."""
        table = self.get("api/overview")["table"]
        for column in table.pop("columns"):
            texts = {None: None} | {number: choice["text"] for number, choice in enumerate(column.get("choices", ()))}
            table[column["name"]] = [texts[v] if column["kind"] == "choice" else v for v in column["values"]]
        return table

    def of_episode(self, rest="", row=0):
        """An answer about the episode in a row of the table."""
        return self.get(f"api/episode/{self.routes.catalogue.keys[row]}{rest}")

    @property
    def lane(self):
        return self.of_episode()["lanes"][0]


def viewer_of(path, *batches, run=None, policy=None, **options):
    """Write these batches. `run` and `policy` are added to the footers, and `options` are the writer's."""
    with rlrecord.Writer(path, **options) as writer:
        writer.describe(run=run, policies=policy and {"default_policy": policy})
        for batch in batches:
            writer.write(batch)
    return Viewer(path)


def run_code(code, name):
    namespace = {}
    exec(code, namespace)
    return namespace[name]
