"""MMDetection 3.3, driven by a config generated from the recipe."""
