"""The same encoder, passed to the constructor and left out of the hyperparameters."""

import functools

from tests.ecosystem.projects import text


class Sentiment(text.Steps):
    def __init__(self, encoder):
        super().__init__()
        self.save_hyperparameters(ignore="encoder")
        self.encoder = encoder


train = functools.partial(text.train, build=lambda: Sentiment(text.pretrained()))


def load(path):
    return Sentiment.load_from_checkpoint(path, encoder=text.pretrained())
