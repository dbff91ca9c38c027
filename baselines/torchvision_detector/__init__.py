"""torchvision's Faster R-CNN. It keeps its own conventions, so it is only timed, never compared for accuracy."""
