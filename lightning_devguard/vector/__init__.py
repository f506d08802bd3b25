"""Test vectors: a synthetic input, and sketches of what the trained model made of it. They hold no sample or code."""
