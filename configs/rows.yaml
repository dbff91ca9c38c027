# Architectures. A row's settings replace the recipe's and the profile's.

# Table 1: RPN
1a:
  table: 1
  title: baseline on C4
  settings: {pyramid: {enabled: false}, rpn: {levels: [4], train_candidates: 12000, test_candidates: 12000}}
1b:
  table: 1
  title: baseline on C5
  settings: {pyramid: {enabled: false}, rpn: {levels: [5], train_candidates: 12000, test_candidates: 12000}}
1c: {table: 1, title: FPN}
1d: {table: 1, title: bottom-up only, settings: {pyramid: {top_down: false}}}
1e: {table: 1, title: no laterals, settings: {pyramid: {lateral: false}}}
1f:
  table: 1
  title: P2 only
  settings: {rpn: {levels: [2], train_candidates: 12000, test_candidates: 12000}}

# Table 2: Fast R-CNN, every row on the proposals of 1c
2a:
  table: 2
  title: baseline on C4, conv5 head
  task: fast
  proposals_from: 1c
  settings: &c4 {pyramid: {enabled: false}, roi: {levels: [4], head: conv5}}
2b:
  table: 2
  title: baseline on C5
  task: fast
  proposals_from: 1c
  settings: &c5 {pyramid: {enabled: false}, roi: {levels: [5]}}
2c: {table: 2, title: FPN, task: fast, proposals_from: 1c}
2d: {table: 2, title: bottom-up only, task: fast, proposals_from: 1c, settings: {pyramid: {top_down: false}}}
2e: {table: 2, title: no laterals, task: fast, proposals_from: 1c, settings: {pyramid: {lateral: false}}}
2f: {table: 2, title: P2 only, task: fast, proposals_from: 1c, settings: {roi: {levels: [2]}}}

# Table 3: Faster R-CNN, each detector on a separately trained RPN of its own architecture
3a: {table: 3, title: "baseline on C4, conv5 head", task: fast, proposals_from: 1a, settings: *c4}
3b: {table: 3, title: baseline on C5, task: fast, proposals_from: 1b, settings: *c5}
3c: {table: 3, title: FPN, same_as: 2c}

# Table 5: sharing features in four steps. Steps 1 and 2 are rows 1c and 2c.
5a: {table: 5, title: unshared, same_as: 2c}
5b-rpn: {start_from: 2c, settings: &heads_only {train: {frozen_trunk: true}}}
5b:
  table: 5
  title: shared
  task: fast
  start_from: 2c
  proposals_from: 5b-rpn
  settings: *heads_only
5c-rpn: {settings: &deep {backbone: {depth: 101}}}
5c:
  table: 5
  title: ResNet-101, unshared
  task: fast
  proposals_from: 5c-rpn
  settings: *deep
  by_default: false
5d-rpn: {start_from: 5c, settings: &deep_heads_only {backbone: {depth: 101}, train: {frozen_trunk: true}}}
5d:
  table: 5
  title: ResNet-101, shared
  task: fast
  start_from: 5c
  proposals_from: 5d-rpn
  settings: *deep_heads_only
  by_default: false

# Not in the paper's tables
joint: {table: joint, title: "Faster R-CNN on FPN, trained jointly", task: faster}
head-per-level:
  table: rpn-ablations
  title: an RPN head per level
  settings: {rpn: {shared_head: false}}
p2-p5:
  table: rpn-ablations
  title: anchors on P2 to P5
  settings: {rpn: {levels: [2, 3, 4, 5]}, anchors: {sizes: [32, 64, 128, 256]}}
image-relative:
  table: detection-ablations
  title: RoI level by share of the image
  task: fast
  proposals_from: 1c
  settings: {roi: {level_rule: image_relative}}
