"""Read anyone's checkpoint without running its code: `reading` opens a file, and `load` fills a model."""
