"""The names by which the command line knows a dataset's overview."""

from rlrecord.dataset.overview import overview_of as overview_of
from rlrecord.dataset.policy_text import meaning_of as meaning_of
from rlrecord.dataset.policy_text import transforms_text as transforms_text
