"""The rules by which threads hand each other values: by shuffles, or through shared memory."""
