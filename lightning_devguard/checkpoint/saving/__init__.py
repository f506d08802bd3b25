"""Write checkpoints that open anywhere, in the background: `saver` is the way in."""
