"""`load_model`: build a model and put any checkpoint's weights into it."""
