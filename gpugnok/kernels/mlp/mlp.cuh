// Activations and losses, for networks of any size.
#pragma once

#include "common/accumulators.cuh"

// In the order of ACTIVATIONS in gpugnok/ops/mlp/network.py.
enum Activation { RELU, TANH, LOGISTIC, IDENTITY };

DEVICE real logistic(real x) {
  const real power = exp(-fabs(x));
  return (x < 0 ? power : real(1)) / (1 + power);
}

DEVICE real activate(int activation, real x) {
  if (activation == RELU) return x < 0 ? real(0) : x;
  return activation == TANH ? tanh(x) : activation == LOGISTIC ? logistic(x) : x;
}

// `sum` times the activation's slope, where it gave `value`.
DEVICE real pass_back(int activation, real value, real sum) {
  if (activation == RELU) return value > 0 ? sum : real(0);
  if (activation == TANH) return sum * (1 - value * value);
  return activation == LOGISTIC ? sum * (value * (1 - value)) : sum;
}

// `Loss` in gpugnok/ops/mlp/network.py, with the targets and the weights of the rows at hand.
struct Loss {
  int outputs, classes;
  const real *terms, *targets, *weights;

  DEVICE real weight(i64 row) const {
    return (weights ? weights[row] : real(1)) * (classes ? terms[int(targets[row])] : real(1));
  }

  // A row's loss. With `slopes`, which may be `scores`, also its slope in each, times `factor`.
  DEVICE real of(i64 row, const real* scores, real* slopes, real factor) const {
    if (classes == 0) {
      real loss = 0;
      for (int j = 0; j < outputs; ++j) {
        const real error = scores[j] - (targets[row * outputs + j] - terms[j]) * terms[outputs + j];
        loss = fma(error / 2, error, loss);
        if (slopes) slopes[j] = factor * error;
      }
      return loss;
    }
    const int label = int(targets[row]);
    if (classes == 2) {
      const real score = scores[0], against = label ? -score : score;
      if (slopes) slopes[0] = factor * (logistic(score) - label);
      return (against < 0 ? real(0) : against) + log1p(exp(-fabs(score)));
    }
    real top = scores[0], total = 0;
    for (int j = 1; j < outputs; ++j) top = fmax(top, scores[j]);
    for (int j = 0; j < outputs; ++j) total += exp(scores[j] - top);
    const real loss = (top - scores[label]) + log(total);
    for (int j = 0; slopes && j < outputs; ++j) {
      slopes[j] = factor * (exp(scores[j] - top) / total - (j == label));
    }
    return loss;
  }
};

// Add to one of a round's sums: those of the parameters, then the loss and the weight.
DEVICE void add_to_round(u64* accumulators, i64 parameters, i64 cell, real sum, double factor,
                         double limit) {
  add_fixed(accumulators + 1, parameters + 2, cell, to_fixed(sum * factor, limit, accumulators));
}

DEVICE bool is_finite(real value) { return fabs(value) < infinity(); }
