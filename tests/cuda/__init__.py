"""The package's CUDA branches, on tensors that are on cuda:0 without a GPU: `python -m pytest -p tests.cuda.plugin`."""
