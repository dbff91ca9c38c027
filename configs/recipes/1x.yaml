# The model zoos' later protocol, as in MMDetection 3.3's stock RPN and Faster R-CNN configs.
settings:
  input:
    short_side: 800
    long_side: 1333
    object_scale: 1
    canvas_aspects: null
    flip_probability: 0.5
    train_images: null
    val_images: null
  backbone:
    {depth: 50, width: 64, weights: imagenet, style: torchvision, train_norms: true, frozen: false,
     timm: null, module: null, options: {}}
  pyramid: {enabled: true, channels: 256, lateral: true, top_down: true, module: null, options: {}}
  anchors: {sizes: [32, 64, 128, 256, 512], ratios: [0.5, 1, 2], offset: 0, convention: continuous}
  rpn:
    levels: [2, 3, 4, 5, 6]
    shared_head: true
    head_module: null
    head_options: {}
    positive_iou: 0.7
    negative_iou: 0.3
    best_anchor_floor: 0.3
    samples: 256
    positive_fraction: 0.5
    smooth_l1_beta: 0
    nms_iou: 0.7
    train_candidates: 2000
    train_proposals: 2000
    test_candidates: 2000
    test_proposals: 1000
  roi:
    levels: [2, 3, 4, 5]
    level_rule: paper
    pooling: align
    head: 2fc
    fc_width: 1024
    positive_iou: 0.5
    samples: 512
    positive_fraction: 0.25
    offset_scales: [0.1, 0.1, 0.2, 0.2]
    smooth_l1_beta: 0
    score_floor: 0.05
    nms_iou: 0.5
    detections: 100
  train:
    steps: 87960  # 12 epochs of the 117,266 train2017 images that have objects
    epochs: null
    batch: 16
    images_per_loss: 2
    optimiser: sgd
    rate: 0.02
    decay_at: [0.6666667, 0.9166667]  # after epochs 8 and 11
    warmup_steps: 500
    warmup_from: 0.001
    momentum: 0.9
    weight_decay: 0.0001
    bias_rate_factor: 1
    bias_decay_factor: 1
    clip_norm: null
    fine_tune: null
    frozen_trunk: false

detector_settings:
  rpn: {train_proposals: 1000, test_candidates: 1000}

detection_rows: [joint]
