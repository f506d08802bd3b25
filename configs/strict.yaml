# For CI: a misplaced tensor, a wrong or unchecked reload, or data that rebuilds differently ends the run with an error.
seed_everything: 0
trainer:
  max_epochs: 2
  callbacks:
    - class_path: lightning_devguard.DeviceGuard
      init_args:
        on_mismatch: raise
        on_divergence: raise
        on_unverified: raise
        parity_batches: all
        rebuild_data: true
