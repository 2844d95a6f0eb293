"""Row groups so small that a test's batches are stored in slices."""

from unittest import mock

from rlrecord.storage import file_plan


def small_row_groups(size):
    return mock.patch.multiple(file_plan, ROW_GROUP_BYTES=size, SLICE_BYTES=size)
