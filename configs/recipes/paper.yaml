# Lin et al., "Feature Pyramid Networks for Object Detection", CVPR 2017.
settings:
  input:
    short_side: 800
    long_side: 1333
    object_scale: 1
    canvas_aspects: [1, 1.3333, 1.5]
    flip_probability: 0.5
    train_images: null
    val_images: null
  backbone:
    {depth: 50, width: 64, weights: imagenet, style: torchvision, train_norms: false, frozen: false,
     timm: null, module: null, options: {}}
  pyramid: {enabled: true, channels: 256, lateral: true, top_down: true, module: null, options: {}}
  anchors: {sizes: [32, 64, 128, 256, 512], ratios: [0.5, 1, 2], offset: 0.5, convention: continuous}
  rpn:
    levels: [2, 3, 4, 5, 6]
    shared_head: true
    head_module: null
    head_options: {}
    positive_iou: 0.7
    negative_iou: 0.3
    best_anchor_floor: 0
    samples: 256
    positive_fraction: 0.5
    smooth_l1_beta: 0.1111111111111111
    nms_iou: 0.7
    train_candidates: 2000
    train_proposals: 2000
    test_candidates: 1000
    test_proposals: 1000
  roi:
    levels: [2, 3, 4, 5]
    level_rule: paper
    pooling: max
    head: 2fc
    fc_width: 1024
    positive_iou: 0.5
    samples: 512
    positive_fraction: 0.25
    offset_scales: [0.1, 0.1, 0.2, 0.2]
    smooth_l1_beta: 1
    score_floor: 0.05
    nms_iou: 0.3
    detections: 100
  train:
    steps: 40000
    epochs: null
    batch: 16
    images_per_loss: 2
    optimiser: sgd
    rate: 0.02
    decay_at: [0.75]
    warmup_steps: 500
    warmup_from: 0.3333333333333333
    momentum: 0.9
    weight_decay: 0.0001
    bias_rate_factor: 2
    bias_decay_factor: 0
    clip_norm: null
    fine_tune: null
    frozen_trunk: false

detector_settings:
  train: {steps: 80000}

detection_rows: [2c, 2a, 2b, 2d, 2e, 2f, 3a, 3b, 3c, 5a, 5b, 5c, 5d]

# Where each setting comes from. Reports list the departures.
stated:
  [input.short_side, input.object_scale, input.train_images, input.val_images, backbone.depth,
   backbone.width, backbone.frozen, pyramid.enabled, pyramid.channels, pyramid.lateral, pyramid.top_down, anchors.sizes,
   anchors.ratios, rpn.levels, rpn.shared_head, rpn.positive_iou, rpn.negative_iou, rpn.best_anchor_floor,
   rpn.samples, rpn.train_proposals, rpn.test_proposals, roi.levels, roi.level_rule, roi.pooling, roi.head,
   roi.fc_width, roi.samples, train.steps, train.batch, train.images_per_loss, train.rate, train.decay_at,
   train.momentum, train.weight_decay, train.frozen_trunk, train.epochs, train.optimiser,
   train.fine_tune, backbone.timm, backbone.module, backbone.options, pyramid.module, pyramid.options,
   rpn.head_module, rpn.head_options]

inferred:
  input.flip_probability: py-faster-rcnn and Detectron both flip
  backbone.train_norms: the ResNet paper fixes BN for detection
  anchors.offset: py-faster-rcnn and Detectron centre anchors on cells
  rpn.positive_fraction: Faster R-CNN
  rpn.smooth_l1_beta: py-faster-rcnn and Detectron
  rpn.nms_iou: Faster R-CNN
  rpn.train_candidates: Detectron
  rpn.test_candidates: Detectron
  roi.positive_iou: py-faster-rcnn
  roi.positive_fraction: py-faster-rcnn
  roi.offset_scales: py-faster-rcnn
  roi.smooth_l1_beta: py-faster-rcnn
  roi.score_floor: py-faster-rcnn
  roi.nms_iou: the default of py-faster-rcnn and Detectron at the time
  roi.detections: COCO's limit
  train.clip_norm: neither the paper nor Detectron clips
  train.bias_rate_factor: Detectron
  train.bias_decay_factor: Detectron

departures:
  input.long_side: the paper names no limit, and its anchor counts fit 1000; we use the later 1333
  input.canvas_aspects: images are padded to a few fixed shapes, not to the largest on their GPU
  anchors.convention: anchor sides are exact, where the original code rounded them
  backbone.weights: torchvision's V1 ImageNet weights stand in for MSRA's
  backbone.style: torchvision's ResNet strides in the 3x3 convolution and takes normalised RGB
  train.warmup_steps: the paper mentions no warm-up; we use Detectron's 500 steps
  train.warmup_from: the warm-up starts from a third of the rate, as in Detectron
