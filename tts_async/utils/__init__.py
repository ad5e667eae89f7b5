"""Helpers that know nothing about experiments."""
