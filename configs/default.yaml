# The guard with its defaults: warn, save at each epoch's end, and check each file on the CPU.
seed_everything: 0
trainer:
  max_epochs: 3
  callbacks:
    - class_path: lightning_devguard.DeviceGuard
