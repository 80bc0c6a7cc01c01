// Cuts a sign-switch job into slabs that can run independently.
#pragma once

#include "cpu/switch_tile.h"
#include "jobs/switch.h"

namespace monofast::MONOFAST_ISA::sign_switch {

// A rectangle of the job's result: a range of rows and a range of features.
struct Slab {
  int64_t begin, end;
  int left, cols;
};

// Each slab packs its own weights and prepares every operand feature of its rows. That repeats a
// little work, and in return threads never wait for each other.
template <class T>
struct Slabs {
  int64_t rows;
  int features, row_parts = 1, feature_parts = 1;

  // At most `widest` features to a slab, so that their sums stay in the L2 cache.
  Slabs(const Context& context, const Switch& layer, int features, int widest)
      : rows(layer.rows), features(features) {
    const int64_t weights = int64_t{layer.in} * layer.out;
    const int64_t tiles = ceil_div(rows, kTileRows<T>);
    const int64_t row_cost = weights + kCopyCost * (int64_t{layer.in} + layer.out);
    const int threads = Tasks(row_cost, round_up(rows, kTileRows<T>) / 2, context.threads).count;
    double least = 1e30;
    for (int across = 1; across <= threads; ++across) {
      if (threads % across) continue;
      const int down = static_cast<int>(std::min<int64_t>(threads / across, tiles));
      const int parts =
          std::min(round_up(ceil_div(features, widest), across), ceil_div(features, kGrain));
      // Packing costs about as much as 16 more rows, and preparing as 8 more features.
      const double time = (ceil_div(tiles, down) * kTileRows<T> + 16.0) *
                          (ceil_div(features, parts) + 8) * ceil_div(parts, across);
      if (time < least) least = time, row_parts = down, feature_parts = parts;
    }
    // Cutting a large batch into more parts balances the load if a core is slowed by other work,
    // and keeps a gradient's sums short enough to stay accurate in float32.
    constexpr int64_t kRowsPerPart = 16384, kSpareElements = 1 << 20;
    const int64_t spare = std::min(rows / kRowsPerPart, kSpareElements / weights);
    row_parts *= static_cast<int>(std::max<int64_t>(1, spare / row_parts));
  }

  int count() const { return row_parts * feature_parts; }

  // Slabs of the same features are consecutive.
  Slab operator[](int index) const {
    const int down = index % row_parts, across = index / row_parts;
    const int left = static_cast<int>(cut(features, kGrain, across, feature_parts));
    return {cut(rows, kTileRows<T>, down, row_parts), cut(rows, kTileRows<T>, down + 1, row_parts),
            left, static_cast<int>(cut(features, kGrain, across + 1, feature_parts)) - left};
  }

 private:
  static constexpr int kGrain = 16;  // whole vectors, and whole cache lines of float32

  static int64_t cut(int64_t size, int grain, int part, int parts) {
    return std::min(size, ceil_div(size, grain) * part / parts * grain);
  }
};

// Calls body(i) for every i below `count`, each as a task of its own.
template <class Body>
void in_parallel(const Context& context, const Switch& layer, int count, Body&& body) {
  Tasks tasks(round_up(layer.rows, 16), int64_t{layer.in} * layer.out, 1);
  tasks.count = count;
  tasks.run(context, [&](int i, int64_t, int64_t) { body(i); });
}

}  // namespace monofast::MONOFAST_ISA::sign_switch
