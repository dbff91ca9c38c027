# Named anchor sets. A file of your own holds one such entry: `title` and `settings`.
# A set has one size for each level, or all its sizes on a single level.

faster-rcnn-9:
  title: Faster R-CNN's nine, on C4
  settings:
    pyramid: {enabled: false}
    rpn: {levels: [4], train_candidates: 12000, test_candidates: 12000}
    anchors: {sizes: [128, 256, 512], ratios: [0.5, 1, 2], offset: 0.5, convention: caffe}

# The paper's Table 1
c4-15:
  title: fifteen on C4, as in row a
  settings:
    pyramid: {enabled: false}
    rpn: {levels: [4], train_candidates: 12000, test_candidates: 12000}
    anchors: &fifteen {sizes: [32, 64, 128, 256, 512], ratios: [0.5, 1, 2], offset: 0.5, convention: continuous}
c5-15:
  title: fifteen on C5, as in row b
  settings:
    pyramid: {enabled: false}
    rpn: {levels: [5], train_candidates: 12000, test_candidates: 12000}
    anchors: *fifteen
p2-15:
  title: fifteen on P2, as in row f
  settings:
    rpn: {levels: [2], train_candidates: 12000, test_candidates: 12000}
    anchors: *fifteen
fpn:
  title: three on each of P2 to P6, as in row c
  settings: {rpn: &pyramid {levels: [2, 3, 4, 5, 6]}, anchors: *fifteen}
fpn-p2-p5:
  title: three on each of P2 to P5
  settings:
    rpn: {levels: [2, 3, 4, 5]}
    anchors: {sizes: [32, 64, 128, 256], ratios: [0.5, 1, 2], offset: 0.5, convention: continuous}

# Row c, as each library lays it out
detectron:
  title: "Detectron: sides rounded at the size of a cell"
  settings:
    rpn: *pyramid
    anchors: {sizes: [32, 64, 128, 256, 512], ratios: [0.5, 1, 2], offset: 0.5, convention: caffe}
detectron2:
  title: "Detectron2: exact sides, on cell corners"
  settings: &on_corners
    rpn: *pyramid
    anchors: {sizes: [32, 64, 128, 256, 512], ratios: [0.5, 1, 2], offset: 0, convention: continuous}
mmdetection:
  title: "MMDetection: the same boxes as Detectron2"
  settings: *on_corners
torchvision:
  title: "torchvision: half sides rounded, steps from the map's size"
  settings:
    rpn: *pyramid
    anchors: {sizes: [32, 64, 128, 256, 512], ratios: [0.5, 1, 2], offset: 0, convention: torchvision}
