"""Small projects on other people's libraries, written as those libraries' manuals advise.

Each module imports its library, and offers `train(callbacks, epochs, resume_from, **options)` and `load(path)`. Both
return the LightningModule.
"""
