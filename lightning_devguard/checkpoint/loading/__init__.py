"""Read any checkpoint without running its code: `read` opens a file, and `load_model` loads it into a model."""
