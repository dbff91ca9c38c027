title: fitted to 3500 images of instances_val2017_intboxes, at short side 800
settings:
  rpn:
    levels: [2, 3, 4, 5, 6]
  anchors:
    sizes: [28.7, 62.4, 127.0, 255.0, 535.0]
    ratios: [0.488, 1.11, 2.44]
    offset: 0.5
    convention: continuous
