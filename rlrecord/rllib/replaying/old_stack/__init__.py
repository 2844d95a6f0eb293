"""`ParquetReader`, and `replay` on the old API stack."""
