"""Train a network batch by batch, and store it."""

import pickle

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.utils import gen_batches

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X / 16, y, random_state=0)
model = MLPClassifier(
    (32,), solver="adam", learning_rate="adaptive", learning_rate_init=0.02, random_state=0
)
for _ in range(12):
    for batch in gen_batches(len(X_train), 200):
        model.partial_fit(X_train[batch], y_train[batch], classes=np.unique(y))
assert model.best_loss_ < model.loss_curve_[0] / 5
score = pickle.loads(pickle.dumps(model)).score(X_test, y_test)
