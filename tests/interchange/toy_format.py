"""A source format of text files with a line of rewards for each episode, and two export formats."""

from pathlib import Path

import numpy as np

from rlrecord.format.batch import Batch, Part
from rlrecord.interchange.files import FileNames, open_file
from rlrecord.interchange.finding import find_files
from rlrecord.interchange.protocols import Converted


def recognises(source):
    return source.name.endswith(".toy")


def source_files(sources, destination):
    return find_files(sources, destination, FileNames((".json",)))


def convert_files(whole, builder):
    tasks = [whole._replace(files=[file]) for file in whole.files]
    attempts = builder.attempt(convert_file, tasks, [task.size for task in tasks])
    return Converted(attempts, sum(attempt.result for attempt in attempts), ["It is a toy."])


def convert_file(task, folder, advance):
    with task.writer(folder) as writer, open_file(task.files[0]) as lines:
        for line in lines:
            writer.write_batch(Batch([Part({"rewards": np.array(line.split(), float)})]))
    return writer.steps


def write_rows(file, names, blocks, *, escape):
    for block in blocks:
        print(*block[names[0]], file=file)


def write_count(scan, destination, *, storage_options, advance):
    Path(destination).write_text(str(scan.rows))
    advance(scan.rows)
