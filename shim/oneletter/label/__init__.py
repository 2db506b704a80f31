"""Labelling a random sample, on a local page or in a workbook."""
