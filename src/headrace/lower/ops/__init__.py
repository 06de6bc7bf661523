"""The rules by which each thread works alone, in its own registers."""
