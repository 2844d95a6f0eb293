"""Footers read with pyarrow alone, and checked against the JSON Schema."""

import json
from pathlib import Path

import jsonschema
import pyarrow.parquet as pq
from referencing import Registry

from tools.local_ray import REPOSITORY

_SCHEMAS = {file.name: json.loads(file.read_text()) for file in sorted(REPOSITORY.glob("schemas/footer-v*.json"))}
_REGISTRY = Registry().with_contents(_SCHEMAS.items())
VALIDATOR, SLICED_VALIDATOR = (jsonschema.Draft202012Validator(one, registry=_REGISTRY) for one in _SCHEMAS.values())


def footer_of(file):
    return json.loads(pq.read_metadata(file).metadata[b"rlrecord"])


def validate_footers(folder):
    files = list(Path(folder).rglob("*.parquet"))
    assert files
    for file in files:
        footer = footer_of(file)
        (SLICED_VALIDATOR if footer["version"] == 2 else VALIDATOR).validate(footer)
