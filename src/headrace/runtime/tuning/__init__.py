"""The parts of an autotuner: its candidates, and compiling and timing them."""
