"""Instructions that move data: plain, atomic, asynchronous and in bulk."""
