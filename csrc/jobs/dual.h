// A constraint's Lagrangian term, what its backward passes record, and the step that moves t and
// mu. All floating-point arrays are real. The arithmetic is here, for all devices; docs/method.md
// gives its reasons.
#pragma once

#include <cmath>

#include "jobs/context.h"

namespace monofast {

// The ledger gathers one optimizer step's backward passes. First come sums, weighted by each pass's
// upstream gradient, so that loss scales cancel; then maxima, -inf while there are none.
struct LedgerLayout {
  int cells;  // sources * constraints
  int outputs, inputs;

  static constexpr int kWeight = 0;
  MONOFAST_HOST_DEVICE int hinge() const { return 1; }
  MONOFAST_HOST_DEVICE int active() const { return hinge() + cells; }
  MONOFAST_HOST_DEVICE int violating() const { return active() + cells; }
  // The first and second moments of each output about its centre.
  MONOFAST_HOST_DEVICE int offset() const { return violating() + cells; }
  MONOFAST_HOST_DEVICE int square() const { return offset() + outputs; }
  MONOFAST_HOST_DEVICE int sums() const { return square() + outputs; }
  MONOFAST_HOST_DEVICE int minus_low() const { return sums(); }
  MONOFAST_HOST_DEVICE int high() const { return minus_low() + inputs; }
  MONOFAST_HOST_DEVICE int box_decay() const { return high() + inputs; }
  // The size of the task's gradient, in units of the loss. Python writes it, as the last entry.
  MONOFAST_HOST_DEVICE int loss_scale() const { return box_decay() + 1; }
  MONOFAST_HOST_DEVICE int size() const { return loss_scale() + 1; }
};

// term = Σ weight (hinge - alpha t), where the weight is mu, as limited by `DefaultRule::weight`.
struct LagrangianTerm {
  DType real;
  int cells;
  const void *hinge, *active, *mu, *first_mu, *t;  // [cells]
  double alpha;
  void* weights;  // [cells]
  void* term;     // [1]
};

struct RecordPass {
  DType real;
  LedgerLayout layout;
  const void* upstream;         // [1]: the gradient of the term
  const void *hinge, *weights;  // [cells]
  const void* rates;            // [2, cells]: active and violating
  int64_t rows;                 // of the first source, whose outputs set the scale
  const void* y;                // [at least rows, outputs]
  const void* scale;            // [2, outputs]: centre and spread
  const void* extent;           // [2, inputs]
  double box_decay;
  void* ledger;
  void* grad_hinge;  // [cells]
};

// Commits the ledger and empties it. It commits nothing if the ledger is empty or has a sum that
// is not finite, or on `found_inf`.
struct DualStep {
  DType real;
  LedgerLayout layout;
  int count;               // constraints
  const int32_t* outputs;  // [count]: each one's output
  const uint8_t* pinned;   // [inputs]
  const uint8_t* free;     // [inputs]: no constraint is on this column
  const float* found_inf;  // [1] or null
  double alpha;
  double dual_lr;  // 0 selects the default rule
  double t_given;  // 0 selects the default rule; otherwise t's fixed value, or its floor
  double t_lr;
  void *mu, *t, *first_mu, *violation_rate;  // [cells]
  void* scale;                               // [2, outputs]
  void* box;                                 // [2, inputs]
  int64_t* counter;
  void* ledger;
};

template <class T>
MONOFAST_HOST_DEVICE T larger(T a, T b) {
  return a > b ? a : b;
}
template <class T>
MONOFAST_HOST_DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}

// The default rule. mu and t both grow by a factor while probes violate, and otherwise shrink very
// slowly. mu is measured in its first value and t in the output's spread, so the rule depends on
// the units of neither the data nor the loss.
struct DefaultRule {
  static constexpr double kFirstMu = 0.1, kLeastMu = 0.01, kMostMu = 1e6;
  static constexpr double kLeastT = 0.05, kMostT = 0.35;
  static constexpr double kRate = 0.015, kMostViolating = 6;  // in units of alpha, from 0.01 up
  static constexpr double kHighMu = 200, kMostViolatingAtHighMu = 0.5;
  static constexpr double kFullForce = 0.03;

  double alpha;

  // The long-run rate to aim at. It is far below a small alpha, so that single checkpoints and the
  // worst of many constraints stay below alpha too.
  MONOFAST_HOST_DEVICE double goal() const { return alpha * smaller(0.005 + alpha, 0.25); }

  MONOFAST_HOST_DEVICE double factor(double violating, double most) const {
    const double unit = larger(alpha, 0.01);
    return exp(kRate * (smaller(violating, most * unit) - goal()) / unit);
  }

  // The task's gradient per unit of output. Without one, the output's spread has to do.
  MONOFAST_HOST_DEVICE static double first_mu(double loss_scale, double centre, double spread) {
    const double size = sqrt(centre * centre + spread * spread);
    const double balanced = kFirstMu * loss_scale / size;
    return balanced > 0 && balanced < 1e30 ? balanced : spread;
  }

  // Under SGD a high mu itself causes bursts of violations, which would raise it further until the
  // weights diverge. So from `kHighMu` on, a burst counts no more than a stray probe does.
  MONOFAST_HOST_DEVICE double next_mu(double mu, double first, double violating) const {
    const double most = mu > kHighMu * first ? +kMostViolatingAtHighMu : +kMostViolating;
    return smaller(larger(mu * factor(violating, most), kLeastMu * first), kMostMu * first);
  }

  // A mu that has grown to hold a few stubborn probes would wreck the weights if most probes dipped
  // at once. So past `kFullForce` of them, they share the force that so many would get. Under the
  // paper's rule `first` stays 0, and nothing is limited.
  MONOFAST_HOST_DEVICE static double weight(double mu, double first, double active) {
    if (!(first > 0 && active > kFullForce)) return mu;
    return smaller(mu, larger(first, mu * kFullForce / active));
  }

  // In units of the output's spread.
  MONOFAST_HOST_DEVICE double next_t(double t, double violating) const {
    return smaller(larger(t * factor(violating, kMostViolating), +kLeastT), +kMostT);
  }
};

// The three jobs below are written for a team of workers: `team.each(n, body)` shares out
// body(0..n-1) and waits for all, `team.sum(n, body)` gives every worker the total of body(i) as a
// double, and `team.first()` is true for one worker.

template <class T, class Team>
MONOFAST_HOST_DEVICE void perform(const LagrangianTerm& job, const Team& team) {
  const double total = team.sum(job.cells, [&](int64_t i) {
    const auto cell = [i](const void* array) { return static_cast<const T*>(array)[i]; };
    const double weight = DefaultRule::weight(cell(job.mu), cell(job.first_mu), cell(job.active));
    static_cast<T*>(job.weights)[i] = static_cast<T>(weight);
    return weight * (cell(job.hinge) - job.alpha * cell(job.t));
  });
  if (team.first()) *static_cast<T*>(job.term) = static_cast<T>(total);
}

template <class T, class Team>
MONOFAST_HOST_DEVICE void perform(const RecordPass& job, const Team& team) {
  const LedgerLayout& at = job.layout;
  T* ledger = static_cast<T*>(job.ledger);
  const T weight = *static_cast<const T*>(job.upstream);
  team.each(at.cells, [&](int i) {
    ledger[at.hinge() + i] += weight * static_cast<const T*>(job.hinge)[i];
    ledger[at.active() + i] += weight * static_cast<const T*>(job.rates)[i];
    ledger[at.violating() + i] += weight * static_cast<const T*>(job.rates)[at.cells + i];
    static_cast<T*>(job.grad_hinge)[i] = weight * static_cast<const T*>(job.weights)[i];
  });
  for (int k = 0; k < at.outputs; ++k) {
    const double centre = static_cast<const T*>(job.scale)[k];
    const auto offset = [&](int64_t row) {
      return static_cast<const T*>(job.y)[row * at.outputs + k] - centre;
    };
    const double first = team.sum(job.rows, offset);
    const double second =
        team.sum(job.rows, [&](int64_t row) { return offset(row) * offset(row); });
    if (team.first()) {
      ledger[at.offset() + k] += static_cast<T>(weight * first / job.rows);
      ledger[at.square() + k] += static_cast<T>(weight * second / job.rows);
    }
  }
  const T* extent = static_cast<const T*>(job.extent);
  team.each(at.inputs, [&](int col) {
    ledger[at.minus_low() + col] = larger(ledger[at.minus_low() + col], -extent[col]);
    ledger[at.high() + col] = larger(ledger[at.high() + col], extent[at.inputs + col]);
  });
  if (team.first()) {
    ledger[at.kWeight] += weight;
    ledger[at.box_decay()] = larger(ledger[at.box_decay()], static_cast<T>(job.box_decay));
  }
}

// The weight of a new value in a moving average, which starts as a plain mean.
MONOFAST_HOST_DEVICE inline double averaging_rate(int64_t step, double least) {
  return larger(1.0 / (step + 1), least);
}

template <class T, class Team>
MONOFAST_HOST_DEVICE void commit(const DualStep& job, const Team& team) {
  constexpr double kSpreadRate = 0.05, kViolationRate = 0.1, kLeastSpread = 1e-30;
  const LedgerLayout& at = job.layout;
  const T* ledger = static_cast<const T*>(job.ledger);
  T *centre = static_cast<T*>(job.scale), *spread = centre + at.outputs;
  const auto mean = [&](int i) { return static_cast<double>(ledger[i]) / ledger[at.kWeight]; };
  const int64_t step = job.counter[1];
  const auto next_spread = [&](int k) {
    const double offset = mean(at.offset() + k);
    // The centre is the last step's mean, so a batch of one row has a spread too.
    const double variance = mean(at.square() + k) - (step == 0 ? offset * offset : 0);
    return spread[k] +
           averaging_rate(step, kSpreadRate) * (sqrt(larger(variance, 0.0)) - spread[k]);
  };

  const DefaultRule rule{job.alpha};
  team.each(at.cells, [&](int i) {
    T &mu_cell = static_cast<T*>(job.mu)[i], &t_cell = static_cast<T*>(job.t)[i];
    T &first = static_cast<T*>(job.first_mu)[i], &rate = static_cast<T*>(job.violation_rate)[i];
    const double mu = mu_cell, t = t_cell;
    const double active = mean(at.active() + i), violating = mean(at.violating() + i);
    const int k = job.outputs[i % job.count];
    rate += static_cast<T>(averaging_rate(step, kViolationRate) * (violating - rate));
    if (job.dual_lr > 0) {
      mu_cell =
          static_cast<T>(larger(mu + job.dual_lr * (mean(at.hinge() + i) - job.alpha * t), 0.0));
    } else if (first > 0) {
      mu_cell = static_cast<T>(rule.next_mu(mu, first, violating));
    } else if (mu > 0) {  // set by hand, or saved in format version 1
      first = mu_cell;
    } else {
      const double now = centre[k] + mean(at.offset() + k);
      first = mu_cell = static_cast<T>(rule.first_mu(ledger[at.loss_scale()], now, next_spread(k)));
    }
    if (job.t_given == 0) {
      const double relative = spread[k] > 0 ? rule.next_t(t / spread[k], violating) : rule.kLeastT;
      t_cell = static_cast<T>(relative * larger(next_spread(k), +kLeastSpread));
    } else if (job.t_lr > 0) {
      t_cell = static_cast<T>(larger(t - job.t_lr * mu * (active - job.alpha), job.t_given));
    }
  });

  team.each(at.outputs, [&](int k) {
    spread[k] = static_cast<T>(next_spread(k));
    centre[k] += static_cast<T>(mean(at.offset() + k));
  });

  team.each(at.inputs, [&](int col) {
    if (job.pinned[col]) return;
    T &low = static_cast<T*>(job.box)[col], &high = static_cast<T*>(job.box)[at.inputs + col];
    const T seen_low = -ledger[at.minus_low() + col], seen_high = ledger[at.high() + col];
    if (!(seen_low <= seen_high)) return;  // all of its values were missing
    const T decay = job.free[col] ? ledger[at.box_decay()] : T(0);
    low = low <= seen_low ? low + decay * (seen_low - low) : seen_low;
    high = high >= seen_high ? high + decay * (seen_high - high) : seen_high;
  });
  if (team.first()) job.counter[1] = step + 1;
}

template <class T, class Team>
MONOFAST_HOST_DEVICE void perform(const DualStep& job, const Team& team) {
  const LedgerLayout& at = job.layout;
  T* ledger = static_cast<T*>(job.ledger);
  const bool empty = ledger[at.kWeight] == 0, overflowed = job.found_inf && *job.found_inf != 0;
  const bool finite = team.sum(at.sums(), [&](int64_t i) { return ledger[i] * 0.0; }) == 0;
  if (finite && !empty && !overflowed) commit<T>(job, team);
  team.each(at.size(), [&](int i) { ledger[i] = i < at.sums() ? T(0) : T(-INFINITY); });
}

}  // namespace monofast
