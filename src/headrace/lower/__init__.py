"""From tile ops to thread ops."""
