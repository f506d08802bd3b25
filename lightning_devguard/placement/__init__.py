"""Are batches and model state on the right device, in the right dtype?"""
