"""What the compiler is told of each argument, and what is left to pass at each launch."""
