best:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: checkpoints
  monitor: val/acc
  mode: max
  save_last: true
guard:
  _target_: lightning_devguard.DeviceGuard
  ignore: ["net.scratch*"]
