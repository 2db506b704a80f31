"""Runs, scores, comparisons and calibration."""
