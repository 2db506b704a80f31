"""Recipes, overlays and checks for a GPU deployment."""
