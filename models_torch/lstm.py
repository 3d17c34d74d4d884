"""A sequence classifier that reads an LSTM's last state."""

from torch import nn

from parity.optim import RMSprop, initialize


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(7, 12, batch_first=True)
        self.scores = nn.Linear(12, 3)
        # Keras has one bias. If both of these trained, their sum would move twice as far.
        self.lstm.bias_hh_l0.requires_grad_(False).zero_()

    def forward(self, sequences):
        _, (hidden, _) = self.lstm(sequences)
        return self.scores(hidden[-1])


def build():
    return initialize(Classifier())


def loss():
    return nn.CrossEntropyLoss()


def optimizer(parameters):
    return RMSprop(parameters)
