"""What follows from the touches that rules leave: addresses in shared memory, barriers and fences."""
