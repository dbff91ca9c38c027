"""Annotations, images and the order in which training sees them."""
