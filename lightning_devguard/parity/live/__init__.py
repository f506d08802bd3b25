"""The training process's side: record what validation did, hand it to the worker, publish the answers."""
