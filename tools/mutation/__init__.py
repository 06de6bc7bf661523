"""The parts of `mutate.py`: making mutants, the launches that they are tried on, the trial, and why some survive."""
