"""torchvision's Faster R-CNN. It keeps its own conventions, so it is timed and never scored."""
