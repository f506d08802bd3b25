# Two CPU processes. Each checks its own batches; the first one saves and verifies. For two GPUs, drop `accelerator`.
seed_everything: 0
trainer:
  max_epochs: 2
  accelerator: cpu
  devices: 2
  strategy: ddp
  callbacks:
    - class_path: lightning_devguard.DeviceGuard
