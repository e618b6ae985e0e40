"""A function for steps under test to wrap. It is also the list of the values that it was called with."""


class Calls(list):
    def __call__(self, value=None):
        self.append(value)
        return value
