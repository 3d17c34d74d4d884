"""Training as people write it: steps of their own, no targets, several outputs, augmentation and other randomness."""

import keras
import pytest
import tensorflow as tf
import tf_keras
import torch
import torch.nn.functional as F
from keras import layers as L
from torch import nn

import parity
from tests.engine.building import Net, chain, data, found, graph, noted
from tests.engine.test_training import LABELS, ONE_HOT, rules, sgd, train

pytestmark = pytest.mark.filterwarnings("ignore")
X = data(16, 4)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)


def vae(library, *, has_call):
    class VAE(library.Model):
        def __init__(self):
            super().__init__()
            dense, x = library.layers.Dense, library.Input((4,))
            hidden = dense(6, "tanh", kernel_regularizer="l2")(x)  # the step leaves the penalty out
            self.encoder = library.Model(x, [dense(2)(hidden), dense(2)(hidden)])
            self.decoder = library.Sequential([library.Input((2,)), dense(4)])
            self.total = library.metrics.Mean()

        def train_step(self, x):
            with tf.GradientTape() as tape:
                mean, log_variance = self.encoder(x, training=True)
                output = self.decoder(mean + tf.exp(log_variance / 2) * tf.random.normal(tf.shape(mean)))
                divergence = tf.reduce_mean(tf.square(mean) + tf.exp(log_variance) - 1 - log_variance) / 2
                loss = tf.reduce_mean(tf.square(output - x)) + divergence
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            self.total.update_state(loss)
            return {"loss": self.total.result()}

    class Called(VAE):
        def call(self, x):
            mean, log_variance = self.encoder(x)
            return mean, log_variance, self.decoder(mean + tf.exp(log_variance / 2) * tf.random.normal(tf.shape(mean)))

    model = Called() if has_call else VAE()
    model.compile(optimizer=library.optimizers.SGD(0.01))
    return model


def vae_port(sample=lambda mean, deviation: mean + deviation * torch.randn_like(mean)):
    def forward(m, x):
        hidden = m.hidden(x).tanh()
        mean, log_variance = m.mean(hidden), m.spread(hidden)
        return mean, log_variance, m.decoder(sample(mean, (log_variance / 2).exp()))

    return Net(forward, hidden=nn.Linear(4, 6), mean=nn.Linear(6, 2), spread=nn.Linear(6, 2), decoder=nn.Linear(2, 4))


def vae_loss(beta):
    return lambda y, x: F.mse_loss(y[2], x) + beta * (y[0].square() + y[1].exp() - 1 - y[1]).mean() / 2


@pytest.mark.parametrize(("library", "has_call"), [(keras, False), (keras, True), (tf_keras, False)])
def test_a_vae_with_its_own_step_and_no_targets(library, has_call, tmp_path):
    model, path = vae(library, has_call=has_call), tmp_path / "vae.parity"
    report = parity.check(model, vae_port(), X, torch_loss=vae_loss(1), torch_optimizer=sgd)
    assert report.ok and report.training, str(report)

    parity.record(model, path, X)
    assert rules(parity.check(path, vae_port(), torch_loss=vae_loss(0.5), torch_optimizer=sgd)) == ["loss-function"]
    too_fast = parity.check(path, vae_port(), torch_loss=vae_loss(1), torch_optimizer=lambda p: torch.optim.SGD(p, 1))
    assert rules(too_fast) == ["learning-rate"]


def test_a_normal_distribution_is_given_kerass_noise():
    port = vae_port(lambda mean, deviation: torch.distributions.Normal(mean, deviation).rsample())
    report = parity.check(vae(keras, has_call=False), port, X, torch_loss=vae_loss(1), torch_optimizer=sgd)
    assert report.ok and "draws-not-shared" not in noted(report), str(report)


class Supervised(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            output = self(x, training=True)
            loss = self.compute_loss(x, y, output) + 0.1 * tf.reduce_mean(tf.abs(output))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {}


def test_a_step_that_adds_to_the_compiled_loss():
    both = Supervised([keras.Input((4,)), L.Dense(3)]), nn.Linear(4, 3), X, ONE_HOT
    assert train(*both, torch_loss=lambda y, t: F.mse_loss(y, t) + 0.1 * y.abs().mean()).ok
    assert rules(train(*both)) == ["loss-function"]


def test_a_model_that_needs_targets_is_recorded_without_training(tmp_path):
    model, path = Supervised([keras.Input((4,)), L.Dense(3)]), tmp_path / "model.parity"
    model.compile("sgd", "mse")
    parity.record(model, path, X)
    assert parity.check(path, nn.Linear(4, 3)).ok
    with pytest.raises(parity.CannotCheck, match="no targets"):
        parity.check(model, nn.Linear(4, 3), X, torch_loss=F.mse_loss, torch_optimizer=sgd)


class Adding(L.Layer):
    def __init__(self, term):
        super().__init__()
        self.term, self.dense = term, L.Dense(4)

    def call(self, x):
        output = self.dense(x)
        self.add_loss(self.term(x, output, self.dense.kernel))
        return output


def test_add_loss_as_the_only_loss():
    model = chain((4,), Adding(lambda x, output, _: tf.reduce_mean(tf.square(output - x))))
    model.compile(keras.optimizers.SGD(0.01))
    assert parity.check(model, nn.Linear(4, 4), X, torch_loss=F.mse_loss, torch_optimizer=sgd).ok
    assert not parity.check(model, nn.Linear(4, 4), X, torch_loss=F.l1_loss, torch_optimizer=sgd).ok


def test_add_loss_on_a_weight():
    model, port = chain((4,), Adding(lambda _, __, kernel: 0.1 * tf.reduce_sum(kernel**4))), nn.Linear(4, 4)
    report = train(model, port, X, X, torch_loss=lambda y, t: F.mse_loss(y, t) + 0.1 * (port.weight**4).sum())
    assert report.ok, str(report)
    (finding,) = train(model, port, X, X).findings
    assert finding.rule == "penalty" and "add_loss" in finding.message


@pytest.mark.parametrize(
    ("price", "weight", "expected"),
    [
        (nn.HuberLoss(delta=9), 0.2, None),
        (nn.HuberLoss(delta=9), 1, "output-weight"),
        (nn.HuberLoss(delta=20), 0.2, "loss-function"),
    ],
)
def test_each_named_output_is_compared_by_itself(price, weight, expected):
    model = graph(lambda x: {"price": L.Dense(1)(x), "kind": L.Dense(3)(x)}, (4,))
    losses = {"price": keras.losses.Huber(9.0), "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}
    model.compile("sgd", losses, loss_weights={"price": 1.0, "kind": 0.2})
    port = Net(lambda m, x: {"kind": m.b(x), "price": m.a(x)}, a=nn.Linear(4, 1), b=nn.Linear(4, 3))

    def loss(output, target):
        return price(output["price"], target["price"]) + weight * F.cross_entropy(output["kind"], target["kind"])

    targets = {"kind": LABELS, "price": data(16, 1)}
    report = parity.check(model, port, X, targets=targets, torch_loss=loss, torch_optimizer=sgd)
    assert rules(report) == [expected] * bool(expected), str(report)
    assert not expected or repr("kind" if weight == 1 else "price") in report.findings[0].message


@pytest.mark.parametrize("is_rescaled_first", [False, True])
def test_a_port_may_leave_augmentation_to_its_data_pipeline(is_rescaled_first):
    front = [keras.Sequential([L.RandomFlip("horizontal"), L.RandomRotation(0.1)]), L.Rescaling(0.5)]
    front = front[::-1] if is_rescaled_first else front
    model = chain((8, 8, 3), *front, L.Conv2D(2, 3), L.Dropout(0.2, name="drop"), L.GlobalAveragePooling2D())

    def check(rate):
        port = Net(lambda m, x: m.d(m.c(x * 0.5)).mean((2, 3)), c=nn.Conv2d(3, 2, 3), d=nn.Dropout(rate))
        return train(model, port, data(4, 8, 8, 3), data(4, 2))

    report = check(0.2)
    assert report.ok and "augmentation" in noted(report), str(report)
    assert found(check(0.4)) == [("dropout-rate", "drop")]


class DropPath(L.Layer):
    def call(self, x, training=False):
        return x * tf.floor(0.8 + tf.random.uniform((tf.shape(x)[0], 1))) / 0.8 if training else x


def around(draw):
    def forward(m, x):
        hidden = m.a(x).tanh()
        return m.b(draw(hidden) if m.training else hidden)

    return Net(forward, a=nn.Linear(4, 8), b=nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("layer", "draw"),
    [
        (lambda: L.AlphaDropout(0.2), lambda x, p: F.alpha_dropout(x, p, training=True)),
        (DropPath, lambda x, p: x * x.new_empty(len(x), 1).bernoulli_(1 - p) / (1 - p)),
        (lambda: L.Dropout(0.2), lambda x, p: x * torch.bernoulli(torch.full_like(x, 1 - p)) / (1 - p)),
        (lambda: L.Dropout(0.2), lambda x, p: x * (torch.rand_like(x) > p) / (1 - p)),
        (lambda: L.GaussianDropout(0.2), lambda x, p: x * (1 + (p / (1 - p)) ** 0.5 * torch.randn_like(x))),
        (lambda: L.GaussianNoise(0.2), lambda x, p: x + torch.distributions.Normal(0, p).sample(x.shape)),
    ],
)
def test_draws_that_cannot_be_shared_are_compared_by_their_statistics(layer, draw):
    model = chain((4,), L.Dense(8, "tanh"), layer(), L.Dense(3))
    right = around(lambda x: draw(x, 0.2))
    report = train(model, right, X, ONE_HOT)
    assert report.ok and "draws-not-shared" in noted(report), str(report)
    assert rules(train(model, around(lambda x: draw(x, 0.3)), X, ONE_HOT)) == ["randomness"]
    assert rules(train(model, right, X, ONE_HOT, torch_optimizer=torch.optim.SGD)) == ["learning-rate"]
    assert rules(train(model, right, X, ONE_HOT, torch_loss=F.l1_loss)) == ["loss-function"]


def test_augmentation_beside_draws_that_cannot_be_shared_is_no_false_alarm():
    model = chain((4, 4, 2), L.RandomFlip(), L.Conv2D(3, 4), L.Flatten(), L.AlphaDropout(0.2))
    port = nn.Sequential(nn.Conv2d(2, 3, 4), nn.Flatten(), nn.AlphaDropout(0.2))
    with pytest.raises(parity.CannotCheck, match="without its augmentation"):
        train(model, port, data(16, 4, 4, 2), ONE_HOT)


def test_dropout_inside_a_recurrent_layer():
    model = chain((5, 4), L.SimpleRNN(6, dropout=0.2, recurrent_dropout=0.3), L.Dense(3))

    def port(rate):
        def forward(m, x):
            state = x.new_zeros(len(x), 6)
            kept, carried = F.dropout(torch.ones_like(x[:, 0]), 0.2, m.training), F.dropout(state + 1, rate, m.training)
            for step in x.unbind(1):
                state = m.cell(step * kept, state * carried)
            return m.head(state)

        net = Net(forward, cell=nn.RNNCell(4, 6), head=nn.Linear(6, 3))
        net.cell.bias_hh.requires_grad_(False)
        return net

    report = train(model, port(0.3), data(16, 5, 4), ONE_HOT)
    assert report.ok and "draws-not-shared" in noted(report), str(report)
    assert rules(train(model, port(0.6), data(16, 5, 4), ONE_HOT)) == ["randomness"]


def penalised(loss):
    """The one finding for a loss of the port, the output and the target, where Keras penalises the kernel."""
    model, port = chain((4,), L.Dense(3, kernel_regularizer=keras.regularizers.L2(1e-4))), nn.Linear(4, 3)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    training = {"torch_loss": lambda *both: loss(port, *both), "torch_optimizer": lambda p: torch.optim.SGD(p, 0.1)}
    (finding,) = parity.check(model, port, X, targets=data(16, 3), **training).findings
    return finding


def test_the_fix_of_a_loss_keeps_its_penalty():
    finding = penalised(lambda m, out, y: F.l1_loss(out, y) + 1e-4 * m.weight.square().sum())

    assert "F.mse_loss" in finding.fix and "keep the penalty" in finding.fix
    assert not finding.edit


def test_a_penalty_on_one_weight_too_many_is_not_blamed_on_the_optimizer():
    finding = penalised(lambda m, out, y: F.mse_loss(out, y) + 1e-4 * sum(p.square().sum() for p in m.parameters()))

    assert finding.rule == "penalty" and "on bias" in finding.message
