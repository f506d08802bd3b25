defaults:
  - model: mlp
  - callbacks: default
  - _self_

width: 32
ckpt_path: null
data:
  _target_: tests.ecosystem.projects.configured.Points
  split: [96, 32]
  batch_size: 16
trainer:
  _target_: lightning.pytorch.Trainer
  accelerator: cpu
  max_epochs: 2
  enable_progress_bar: false
  enable_model_summary: false
hydra:
  job:
    chdir: true
  run:
    dir: outputs/run
