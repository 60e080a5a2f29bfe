"""Keeping keys out of what a run prints, stores and shares."""
