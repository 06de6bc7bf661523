"""Thread IR as PTX."""
