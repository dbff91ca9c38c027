# A profile is a scale. Its settings replace the recipe's.

smoke:  # proves that everything runs; downloads nothing and learns nothing
  seconds_per_step: {rpn: 0.1, fast: 0.1, faster: 0.1}
  settings:
    input: {short_side: 96, long_side: 160, object_scale: 0.25, train_images: 16, val_images: 4}
    backbone: {depth: 18, width: 8, weights: random}
    pyramid: {channels: 16}
    rpn: {train_proposals: 100}
    roi: {samples: 16, fc_width: 32}
    train: {steps: 3, batch: 2, rate: 0.002, warmup_steps: 2}
  detector_settings:
    rpn: {test_proposals: 100}

gate:  # a model of under 1 MB that learns the generated scenes, with a schedule that ends quietly
  seconds_per_step: {rpn: 0.03, fast: 0.05, faster: 0.05}
  settings:
    input: {short_side: 128, long_side: 192, object_scale: 0.25, train_images: 1024, val_images: 256}
    backbone: {depth: 18, width: 8, weights: random}
    pyramid: {channels: 32}
    rpn: {train_candidates: 200, train_proposals: 48, test_candidates: 200, test_proposals: 100, samples: 64}
    # Every candidate is sampled, so rounding that reorders the proposals does not change what is trained on.
    roi: {samples: 64, positive_fraction: 1, fc_width: 64}
    train: {steps: 200, batch: 6, rate: 0.01, warmup_steps: 30, decay_at: [0.5, 0.8]}

# These two shrink the image more than the strides. That makes the whole network cheap to train,
# which suits checks of the code, but it favours fine levels: do not rank rows with them.
tiny:
  seconds_per_step: {rpn: 0.15, fast: 0.25, faster: 0.3}
  settings:
    input: {short_side: 192, long_side: 320, object_scale: 0.5, train_images: 256, val_images: 64}
    backbone: {depth: 18}
    rpn: {train_proposals: 300}
    roi: {samples: 32}
    train: {steps: 260, batch: 2, rate: 0.01, warmup_steps: 60}
  detector_settings:
    rpn: {test_proposals: 100}
    train: {steps: 120, rate: 0.005, warmup_steps: 30}

small:
  seconds_per_step: {rpn: 0.4, fast: 0.5, faster: 0.7}
  settings:
    input: {short_side: 320, long_side: 533, object_scale: 0.5, train_images: 800, val_images: 500}
    backbone: {depth: 18}
    rpn: {train_proposals: 1000}
    roi: {samples: 128}
    train: {steps: 200, batch: 2, rate: 0.005, warmup_steps: 30}
  detector_settings:
    rpn: {test_proposals: 300}
    train: {steps: 400, warmup_steps: 50}

# These two keep the paper's geometry: on COCO's boxes, each row's anchors cover within 3 points as
# many objects as at `full`, with at least half as many positives each. They save time on width,
# depth and steps. The backbone is frozen, and sees each image one way, so its features are cached.
# Detectors keep all 1,000 proposals: a briefly trained RPN ranks whole classes below its best 300.
demo:
  seconds_per_step: {rpn: 0.13, fast: 0.8, faster: 0.4}
  settings:
    input:
      <<: &geometry {short_side: 640, long_side: 960, object_scale: 0.8, canvas_aspects: [1], flip_probability: 0}
      train_images: 64
      val_images: 24
    backbone: &frozen {depth: 18, frozen: true}
    pyramid: {channels: 32}
    rpn: {train_proposals: 1000}
    roi: {samples: 32, fc_width: 256}
    train: {steps: 120, batch: 2, rate: 0.02, warmup_steps: 20}
  detector_settings:
    train: {rate: 0.005}  # row f diverges at twice that

quick:
  seconds_per_step: {rpn: 0.1, fast: 0.4, faster: 0.6}
  settings:
    input: {<<: *geometry, train_images: 800, val_images: 200}
    backbone: *frozen
    pyramid: {channels: 64}
    rpn: {train_proposals: 1000}
    roi: {samples: 128, fc_width: 512}
    train: {steps: 600, batch: 2, rate: 0.02, warmup_steps: 50}
  detector_settings:
    train: {rate: 0.01}

full:  # the recipe as it stands
  seconds_per_step: {rpn: 35, fast: 45, faster: 55}
