// A constraint's Lagrangian term, what its backward passes record, and the step that moves t and
// mu. All floating-point arrays have the acc type. The arithmetic is here, for all devices;
// docs/method.md gives its reasons.
#pragma once

#include <cmath>

#include "jobs/context.h"

namespace monofast {

template <class T>
MONOFAST_HOST_DEVICE T larger(T a, T b) {
  return a > b ? a : b;
}
template <class T>
MONOFAST_HOST_DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}

// Where each quantity starts in the accumulator, which gathers one optimizer step's backward
// passes. `AccumulatorLayout` in monofast/ops/dual/accumulator.py chooses and explains the offsets.
struct AccumulatorLayout {
  int n_multipliers, outputs, inputs;
  int upstream, hinge, active, violating, offset, square;  // sums
  int minus_low, high, box_decay, loss_scale;              // maxima
  int sums, size;                                          // lengths
};

// The default rule for mu and t. `DefaultRule` in monofast/ops/dual/rule.py holds and explains the
// constants.
struct DefaultRule {
  double first_mu, least_mu, most_mu, least_t, most_t;
  double rate, goal, most_violating, high_mu, most_violating_at_high_mu;
  double full_force;
  double least_spread_rate, least_violation_rate, least_spread;

  MONOFAST_HOST_DEVICE double factor(double violating, double most) const {
    return exp(rate * (smaller(violating, most) - goal));
  }

  // The task's gradient per unit of output. Without one, the output's spread has to do.
  MONOFAST_HOST_DEVICE double initial_mu(double loss_scale, double centre, double spread) const {
    const double balanced = first_mu * loss_scale / sqrt(centre * centre + spread * spread);
    return balanced > 0 && balanced < 1e30 ? balanced : spread;
  }

  MONOFAST_HOST_DEVICE double next_mu(double mu, double first, double violating) const {
    const double most = mu > high_mu * first ? most_violating_at_high_mu : most_violating;
    return smaller(larger(mu * factor(violating, most), least_mu * first), most_mu * first);
  }

  // Under the paper's rule `first` stays 0, and nothing is limited.
  MONOFAST_HOST_DEVICE double weight(double mu, double first, double active) const {
    if (!(first > 0 && active > full_force)) return mu;
    return smaller(mu, larger(first, mu * full_force / active));
  }

  // In units of the output's spread.
  MONOFAST_HOST_DEVICE double next_t(double t, double violating) const {
    return smaller(larger(t * factor(violating, most_violating), least_t), most_t);
  }
};

// term = Σ weight (hinge - alpha t), where the weight is mu, as limited by `DefaultRule::weight`.
struct LagrangianTerm {
  DType acc;
  int n_multipliers;
  const void *hinge, *active, *mu, *first_mu, *t;  // [n_multipliers]
  double alpha;
  DefaultRule rule;
  void* weights;  // [n_multipliers]
  void* term;     // [1]
};

struct RecordPass {
  DType acc;
  AccumulatorLayout layout;
  const void* upstream;         // [1]: the gradient of the term
  const void *hinge, *weights;  // [n_multipliers]
  const void* rates;            // [2, n_multipliers]: active and violating
  int64_t rows;                 // of the first source, whose outputs set the scale
  const void* y;                // [at least rows, outputs]
  const void* scale;            // [2, outputs]: centre and spread
  const void* extent;           // [2, inputs]
  double box_decay;
  void* accumulator;
  void* grad_hinge;  // [n_multipliers]
};

// Commits the accumulator and empties it. It commits nothing if the accumulator is empty or has a
// sum that is not finite, or on `found_inf`.
struct DualStep {
  DType acc;
  AccumulatorLayout layout;
  int count;               // constraints
  const int32_t* outputs;  // [count]: each one's output
  const uint8_t* pinned;   // [inputs]
  const uint8_t* free;     // [inputs]: no constraint is on this column
  const float* found_inf;  // [1] or null
  double alpha;
  DefaultRule rule;
  double dual_lr;  // 0 selects the default rule
  double t_given;  // 0 selects the default rule; otherwise t's fixed value, or its floor
  double t_lr;
  void *mu, *t, *first_mu, *violation_rate;  // [n_multipliers]
  void* scale;                               // [2, outputs]
  void* box;                                 // [2, inputs]
  int64_t* counter;
  void* accumulator;
};

// The three jobs below are written for a team of workers: `team.each(n, body)` shares out
// body(0..n-1) and waits for all, `team.sum(n, body)` gives every worker the total of body(i) as a
// double, and `team.first()` is true for one worker.

template <class T, class Team>
MONOFAST_HOST_DEVICE void perform(const LagrangianTerm& job, const Team& team) {
  const double total = team.sum(job.n_multipliers, [&](int64_t i) {
    const auto own = [i](const void* array) { return static_cast<const T*>(array)[i]; };
    const double weight = job.rule.weight(own(job.mu), own(job.first_mu), own(job.active));
    static_cast<T*>(job.weights)[i] = static_cast<T>(weight);
    return weight * (own(job.hinge) - job.alpha * own(job.t));
  });
  if (team.first()) *static_cast<T*>(job.term) = static_cast<T>(total);
}

template <class T, class Team>
MONOFAST_HOST_DEVICE void perform(const RecordPass& job, const Team& team) {
  const AccumulatorLayout& at = job.layout;
  T* accumulator = static_cast<T*>(job.accumulator);
  const T weight = *static_cast<const T*>(job.upstream);
  team.each(at.n_multipliers, [&](int i) {
    accumulator[at.hinge + i] += weight * static_cast<const T*>(job.hinge)[i];
    accumulator[at.active + i] += weight * static_cast<const T*>(job.rates)[i];
    accumulator[at.violating + i] +=
        weight * static_cast<const T*>(job.rates)[at.n_multipliers + i];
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
      accumulator[at.offset + k] += static_cast<T>(weight * first / job.rows);
      accumulator[at.square + k] += static_cast<T>(weight * second / job.rows);
    }
  }
  const T* extent = static_cast<const T*>(job.extent);
  team.each(at.inputs, [&](int col) {
    accumulator[at.minus_low + col] = larger(accumulator[at.minus_low + col], -extent[col]);
    accumulator[at.high + col] = larger(accumulator[at.high + col], extent[at.inputs + col]);
  });
  if (team.first()) {
    accumulator[at.upstream] += weight;
    accumulator[at.box_decay] = larger(accumulator[at.box_decay], static_cast<T>(job.box_decay));
  }
}

// The weight of a new value in a moving average, which starts as a plain mean.
MONOFAST_HOST_DEVICE inline double averaging_rate(int64_t step, double least) {
  return larger(1.0 / (step + 1), least);
}

template <class T, class Team>
MONOFAST_HOST_DEVICE void commit(const DualStep& job, const Team& team) {
  const DefaultRule& rule = job.rule;
  const AccumulatorLayout& at = job.layout;
  const T* accumulator = static_cast<const T*>(job.accumulator);
  T *centre = static_cast<T*>(job.scale), *spread = centre + at.outputs;
  const auto mean = [&](int i) {
    return static_cast<double>(accumulator[i]) / accumulator[at.upstream];
  };
  const int64_t step = job.counter[1];
  const auto next_spread = [&](int k) {
    const double offset = mean(at.offset + k);
    // The centre is the last step's mean, so a batch of one row has a spread too.
    const double variance = mean(at.square + k) - (step == 0 ? offset * offset : 0);
    return spread[k] +
           averaging_rate(step, rule.least_spread_rate) * (sqrt(larger(variance, 0.0)) - spread[k]);
  };

  team.each(at.n_multipliers, [&](int i) {
    T &new_mu = static_cast<T*>(job.mu)[i], &new_t = static_cast<T*>(job.t)[i];
    T &first = static_cast<T*>(job.first_mu)[i], &rate = static_cast<T*>(job.violation_rate)[i];
    const double mu = new_mu, t = new_t;
    const double active = mean(at.active + i), violating = mean(at.violating + i);
    const int k = job.outputs[i % job.count];
    rate += static_cast<T>(averaging_rate(step, rule.least_violation_rate) * (violating - rate));
    if (job.dual_lr > 0) {
      new_mu = static_cast<T>(larger(mu + job.dual_lr * (mean(at.hinge + i) - job.alpha * t), 0.0));
    } else if (first > 0) {
      new_mu = static_cast<T>(rule.next_mu(mu, first, violating));
    } else if (mu > 0) {  // set by hand, or saved in format version 1
      first = new_mu;
    } else {
      const double now = centre[k] + mean(at.offset + k);
      first = new_mu =
          static_cast<T>(rule.initial_mu(accumulator[at.loss_scale], now, next_spread(k)));
    }
    if (job.t_given == 0) {
      const double relative = spread[k] > 0 ? rule.next_t(t / spread[k], violating) : rule.least_t;
      new_t = static_cast<T>(relative * larger(next_spread(k), rule.least_spread));
    } else if (job.t_lr > 0) {
      new_t = static_cast<T>(larger(t - job.t_lr * mu * (active - job.alpha), job.t_given));
    }
  });

  team.each(at.outputs, [&](int k) {
    spread[k] = static_cast<T>(next_spread(k));
    centre[k] += static_cast<T>(mean(at.offset + k));
  });

  team.each(at.inputs, [&](int col) {
    if (job.pinned[col]) return;
    T &low = static_cast<T*>(job.box)[col], &high = static_cast<T*>(job.box)[at.inputs + col];
    const T seen_low = -accumulator[at.minus_low + col], seen_high = accumulator[at.high + col];
    if (!(seen_low <= seen_high)) return;  // all of its values were missing
    const T decay = job.free[col] ? accumulator[at.box_decay] : T(0);
    low = low <= seen_low ? low + decay * (seen_low - low) : seen_low;
    high = high >= seen_high ? high + decay * (seen_high - high) : seen_high;
  });
  if (team.first()) job.counter[1] = step + 1;
}

template <class T, class Team>
MONOFAST_HOST_DEVICE void perform(const DualStep& job, const Team& team) {
  const AccumulatorLayout& at = job.layout;
  T* accumulator = static_cast<T*>(job.accumulator);
  const bool empty = accumulator[at.upstream] == 0,
             overflowed = job.found_inf && *job.found_inf != 0;
  const bool finite = team.sum(at.sums, [&](int64_t i) { return accumulator[i] * 0.0; }) == 0;
  if (finite && !empty && !overflowed) commit<T>(job, team);
  team.each(at.size, [&](int i) { accumulator[i] = i < at.sums ? T(0) : T(-INFINITY); });
}

}  // namespace monofast
