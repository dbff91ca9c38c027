title: fitted to 205 images of bccd, at short side 640
fitted_at: {short_side: 640, object_scale: 0.8}
settings:
  rpn:
    levels: [2, 3, 4, 5, 6]
  anchors:
    sizes: [151.0, 174.0, 198.0, 317.0, 393.0]
    ratios: [0.782, 0.965, 1.18]
    offset: 0.5
    convention: continuous
