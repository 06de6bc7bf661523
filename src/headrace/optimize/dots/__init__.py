"""Choosing the hardware for each dot."""
