title: fitted to 205 images of bccd, at short side 320
settings:
  rpn:
    levels: [2, 3, 4, 5, 6]
  anchors:
    sizes: [128.0, 148.0, 181.0, 276.0, 328.0]
    ratios: [0.767, 0.953, 1.16]
    offset: 0.5
    convention: continuous
