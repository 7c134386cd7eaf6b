"""Calibrates the corrections and the errors of the measurements."""
