"""`replay` on the new API stack."""
