"""Headrace's own version."""

release = "0.1.0"
