"""Stored winners: their rows, where they are kept, and which one serves a problem. Nothing here loads torch."""
