# The guard in place of ModelCheckpoint: one save for each epoch, and the best file by val_loss is kept.
seed_everything: 0
trainer:
  max_epochs: 3
  enable_checkpointing: false
  callbacks:
    - class_path: lightning_devguard.DeviceGuard
      init_args:
        monitor: val_loss
        mode: min
