// A network as the kernels see it: levels of units, joined by packed matrices.
//
// The Jacobian W_L D_{L-1} ... D_1 W_1[:, features] can be multiplied out from either side. Its
// chain begins on the side with fewer units, which are called the starts; the units of its last
// level are the ends. If the starts are the outputs, every matrix is transposed, so the kernels
// need not know which side that is.
#pragma once

#include "cuda/gradient.h"
#include "cuda/plan.h"
#include "jobs/network.h"

namespace monofast::cuda {

struct Level {
  int width;
  int offset;            // of its tile, in bytes per row of the tile
  int first_mask;        // hidden levels: its first word of masks, of which a row has one per block
  float negative_slope;  // hidden levels: the activation's derivative where the mask is 0
};

// Joins levels i and i + 1. Each field is the first block of a matrix in a BlockList, or -1.
struct Link {
  int bias;
  int up, down;  // the packed matrix that leads to level i + 1, and its transpose
  int grad_weight, grad_bias;
};

struct Chain {
  int depth;  // links
  Level levels[kMaxLayers + 1];
  Link links[kMaxLayers];
};

// What the chains of one kernel keep in shared memory for each row.
struct RowLayout {
  int tile_bytes = 0;
  int mask_words = 0;
  int widest = 0;  // hidden level

  SharedNeeds needs(int extra_per_row = 0, int per_thread = 0, int fixed = 0) const {
    return {widest, tile_bytes + 2 * mask_words + extra_per_row, per_thread, fixed};
  }
};

// Where partial (start, end) lies in a row's [outputs, n_features].
struct PartialIndex {
  int start_stride, end_stride, per_row;

  MONOFAST_DEVICE int operator()(int start, int end) const {
    return start * start_stride + end * end_stride;
  }
};

// Builds a Chain on the host.
class ChainBuilder {
 public:
  ChainBuilder(Chain& chain, const Network& network);    // the network itself
  ChainBuilder(Chain& chain, const Jacobian& jacobian);  // from starts to ends

  // Gives every level a tile of its own.
  RowLayout keep_all_levels();
  // Makes all levels but the last alternate between two tiles. `other` uses the same two tiles.
  RowLayout alternate_levels(ChainBuilder* other = nullptr);

  // Both pack the links [first, stop). `pack_up` also packs their biases.
  void pack_up(Packing& packing, int first, int stop);
  void pack_down(Packing& packing, int first, int stop);
  void add_gradients(Gradients& gradients, bool biases);

  PartialIndex partial_index() const;
  Matrix weight(int link) const { return view(link, layer(link).weight); }

 private:
  ChainBuilder(Chain& chain, const Network& network, const Jacobian* jacobian);
  const Layer& layer(int link) const;
  Matrix view(int link, const void* data) const;
  int row_bytes(int level) const;

  Chain& chain_;
  const Network& network_;
  const Jacobian* jacobian_;
  bool from_outputs_;
  RowLayout layout_;
};

}  // namespace monofast::cuda
