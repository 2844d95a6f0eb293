"""Footers read with pyarrow alone, and checked against the JSON Schema."""

import json
from pathlib import Path

import jsonschema
import pyarrow.parquet as pq

from tools.local_ray import REPOSITORY

VALIDATOR = jsonschema.Draft202012Validator(json.loads((REPOSITORY / "schemas/footer-v1.schema.json").read_text()))


def footer_of(file):
    return json.loads(pq.read_metadata(file).metadata[b"rlrecord"])


def validate_footers(folder):
    files = list(Path(folder).rglob("*.parquet"))
    assert files
    for file in files:
        VALIDATOR.validate(footer_of(file))
