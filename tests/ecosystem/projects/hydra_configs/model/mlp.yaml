_target_: tests.ecosystem.projects.configured.Configured
net:
  _target_: tests.ecosystem.projects.configured.Network
  sizes: [16, "${width}", 8]
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 0.01
scheduler:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  _partial_: true
  patience: 0
loss:
  label_smoothing: 0.1
