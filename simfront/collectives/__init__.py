"""Profiles: a collective goes in, and flows over links come out."""
