"""Our FPN, RPN and Fast/Faster R-CNN.

Boxes are pixel corners (x1, y1, x2, y2). Level k has stride 2**k. Letters in shapes:

    N images    C channels    H, W height and width    A anchors per cell
    G objects   S samples     R regions of interest    K classes
    U cells
"""
