"""An env that no code names: a factory looks it up."""

from tests.support.habits.toy import Toy


class Named(Toy):
    built = 0

    def __init__(self):
        type(self).built += 1

    def value(self):
        return self.built
