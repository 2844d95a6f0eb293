"""What a scan reads from: a Parquet file, or the file that a journal is going to become.

Both have a `location`, a `footer`, a `size` on disk and `is_journal`, and the methods `group_bytes`, `read` and
`check`, which `ParquetFile` describes.
"""

from rlrecord.storage.journal.segment import SegmentFile
from rlrecord.storage.parquet.reading import ParquetFile

Source = ParquetFile | SegmentFile
