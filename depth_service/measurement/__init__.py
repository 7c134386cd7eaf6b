"""Anthropometric landmarks, the distances between them, and the errors of those distances."""
