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
  MONOFAST_HOST_DEVICE int share() const { return hinge() + cells; }
  // The first and second moments of each output about its centre.
  MONOFAST_HOST_DEVICE int offset() const { return share() + cells; }
  MONOFAST_HOST_DEVICE int square() const { return offset() + outputs; }
  MONOFAST_HOST_DEVICE int sums() const { return square() + outputs; }
  MONOFAST_HOST_DEVICE int minus_low() const { return sums(); }
  MONOFAST_HOST_DEVICE int high() const { return minus_low() + inputs; }
  MONOFAST_HOST_DEVICE int box_decay() const { return high() + inputs; }
  MONOFAST_HOST_DEVICE int size() const { return box_decay() + 1; }
};

// term = Σ mu (hinge - alpha t)
struct LagrangianTerm {
  DType real;
  int cells;
  const void *hinge, *mu, *t;  // [cells]
  double alpha;
  void* term;  // [1]
};

struct RecordPass {
  DType real;
  LedgerLayout layout;
  const void* upstream;    // [1]: the gradient of the term
  const void *hinge, *mu;  // [cells]
  const void* rates;       // [2, cells]: active and violating
  int64_t rows;            // of the first source, whose outputs set the scale
  const void* y;           // [at least rows, outputs]
  const void* scale;       // [2, outputs]: centre and spread
  const void* extent;      // [2, inputs]
  double box_decay;
  void* ledger;
  void* grad_hinge;  // [cells]
};

// Commits the ledger and empties it. An empty or non-finite ledger, or `found_inf`, commits
// nothing.
struct DualStep {
  DType real;
  LedgerLayout layout;
  int count;               // constraints
  const int32_t* outputs;  // [count]: each one's output
  const uint8_t* pinned;   // [inputs]
  const uint8_t* free;     // [inputs]: no constraint is on this column
  const float* found_inf;  // [1] or null
  double alpha;
  double dual_lr;  // 0 selects the scale-free rule
  double t_given;  // 0 selects the scale-free rule; otherwise t's fixed value, or its floor
  double t_lr;
  void *mu, *t;  // [cells]
  void* scale;   // [2, outputs]
  void* box;     // [2, inputs]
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

// The three jobs below are written for a team of workers: `team.each(n, body)` shares out
// body(0..n-1) and waits for all, `team.sum(n, body)` gives every worker the total of body(i) as a
// double, and `team.first()` is true for one worker.

template <class T, class Team>
MONOFAST_HOST_DEVICE void perform(const LagrangianTerm& job, const Team& team) {
  const T *hinge = static_cast<const T*>(job.hinge), *t = static_cast<const T*>(job.t);
  const double total = team.sum(job.cells, [&](int64_t i) {
    return static_cast<const T*>(job.mu)[i] * (hinge[i] - job.alpha * t[i]);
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
    ledger[at.share() + i] += weight * static_cast<const T*>(job.rates)[i];
    static_cast<T*>(job.grad_hinge)[i] = weight * static_cast<const T*>(job.mu)[i];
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

// The scale-free rules. `unit` is the spread of the constrained output, and errors are relative to
// alpha, so neither rule depends on the units of the data or of the loss.
struct ScaleFree {
  static constexpr double kSpreadRate = 0.05, kLeastUnit = 1e-30;
  static constexpr double kLeastAlpha = 0.01;  // errors are relative to at least this
  static constexpr double kRise = 0.03, kFall = 0.009, kMostError = 4;
  static constexpr double kMuSeed = 0.01, kMuHigh = 3, kMuMost = 1e6;  // in units
  static constexpr double kTRate = 0.005, kTLeast = 0.01, kTMost = 1e3;

  // mu starts at one unit: climbing there from 0 would leave a short run unconstrained.
  MONOFAST_HOST_DEVICE static double first_mu(double mu, double unit) { return larger(mu, unit); }

  // mu, offset by a seed so that it can leave 0, is multiplied up quickly and down slowly.
  MONOFAST_HOST_DEVICE static double next_mu(double mu, double t, double hinge, double share,
                                             double alpha, double unit) {
    // No multiplier can move a point where the network is flat, and a runaway one flattens more.
    // So once it is high, only slopes below zero raise it.
    const double excess = hinge / t - (mu > kMuHigh * unit ? share : 0) - alpha;
    const double error = smaller(excess / larger(alpha, kLeastAlpha), kMostError);
    const double next = mu + (mu + kMuSeed * unit) * error * (error > 0 ? kRise : kFall);
    return smaller(larger(next, 0.0), kMuMost * unit);
  }

  // t descends the Lagrangian, toward the alpha-quantile of the slopes, in relative steps. The
  // error is not clipped: a small batch's share is mostly 0 and at times large, so clipping would
  // settle t at a far higher quantile. One step at most halves t.
  MONOFAST_HOST_DEVICE static double next_t(double t, double share, double alpha, double unit) {
    const double error = (alpha - share) / larger(alpha, kLeastAlpha);
    return smaller(larger(t * (1 + kTRate * error), kTLeast * unit), kTMost * unit);
  }
};

template <class T, class Team>
MONOFAST_HOST_DEVICE void commit(const DualStep& job, const Team& team) {
  const LedgerLayout& at = job.layout;
  const T* ledger = static_cast<const T*>(job.ledger);
  T *centre = static_cast<T*>(job.scale), *spread = centre + at.outputs;
  const auto mean = [&](int i) { return static_cast<double>(ledger[i]) / ledger[at.kWeight]; };
  const int64_t step = job.counter[1];

  team.each(at.outputs, [&](int k) {
    const double offset = mean(at.offset() + k);
    // The centre is the last step's mean, so a batch of one row has a spread too.
    const double variance = mean(at.square() + k) - (step == 0 ? offset * offset : 0);
    const double rate = larger(1.0 / (step + 1), +ScaleFree::kSpreadRate);
    spread[k] += static_cast<T>(rate * (sqrt(larger(variance, 0.0)) - spread[k]));
    centre[k] += static_cast<T>(offset);
  });

  team.each(at.cells, [&](int i) {
    T &mu_cell = static_cast<T*>(job.mu)[i], &t_cell = static_cast<T*>(job.t)[i];
    const double mu = mu_cell, t = t_cell, hinge = mean(at.hinge() + i),
                 share = mean(at.share() + i);
    const double unit = larger<double>(spread[job.outputs[i % job.count]], ScaleFree::kLeastUnit);
    if (job.dual_lr > 0) {
      mu_cell = static_cast<T>(larger(mu + job.dual_lr * (hinge - job.alpha * t), 0.0));
    } else if (step == 0) {
      mu_cell = static_cast<T>(ScaleFree::first_mu(mu, unit));
    } else {
      mu_cell = static_cast<T>(ScaleFree::next_mu(mu, t, hinge, share, job.alpha, unit));
    }
    if (job.t_given == 0) {
      t_cell = static_cast<T>(ScaleFree::next_t(step == 0 ? 0 : t, share, job.alpha, unit));
    } else if (job.t_lr > 0) {
      t_cell = static_cast<T>(larger(t - job.t_lr * mu * (share - job.alpha), job.t_given));
    }
  });

  team.each(at.inputs, [&](int col) {
    if (job.pinned[col]) return;
    T &low = static_cast<T*>(job.box)[col], &high = static_cast<T*>(job.box)[at.inputs + col];
    const T seen_low = -ledger[at.minus_low() + col], seen_high = ledger[at.high() + col];
    const T decay = job.free[col] ? ledger[at.box_decay()] : T(0);
    low = seen_low < low ? seen_low : low + decay * (seen_low - low);
    high = seen_high > high ? seen_high : high + decay * (seen_high - high);
  });
  if (team.first()) job.counter[1] = step + 1;
}

template <class T, class Team>
MONOFAST_HOST_DEVICE void perform(const DualStep& job, const Team& team) {
  const LedgerLayout& at = job.layout;
  T* ledger = static_cast<T*>(job.ledger);
  const bool empty = ledger[at.kWeight] == 0, overflowed = job.found_inf && *job.found_inf != 0;
  const bool finite = team.sum(at.size(), [&](int64_t i) { return ledger[i] * 0.0; }) == 0;
  if (finite && !empty && !overflowed) commit<T>(job, team);
  team.each(at.size(), [&](int i) { ledger[i] = i < at.sums() ? T(0) : T(-INFINITY); });
}

}  // namespace monofast
