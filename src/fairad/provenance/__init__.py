"""Digests of the code and files that determine a result: fairad's own, the user's, and library versions."""
