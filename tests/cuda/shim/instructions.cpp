// The instructions that a whole warp executes together, and the 16-bit formats.
#include "cuda/ptx.h"
#include "jobs/half.h"
#include "layouts.h"

namespace shim {
namespace {

constexpr int kLanes = 32;

void require_whole_warp(unsigned lanes, Site site) {
  if (lanes != 0xffffffffu) fail("only whole-warp operations are emulated", site);
}

template <class Operands>
Operands& of_lane(void* const* operands, int lane) {
  return *static_cast<Operands*>(operands[lane]);
}

struct Exchange {
  uint64_t given, received;
  int from;
};

struct MatrixLoad {
  uint32_t* words;
  const char* row;
  bool transposed;
};

// The hardware would only be slower for a bank conflict, but the kernels mean to have none here.
void check_rows(void* const* operands, Site site) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const size_t offset = of_lane<MatrixLoad>(operands, lane).row - shared_memory;
    if (offset >= shared_bytes || offset + 16 > shared_bytes) {
      fail("ldmatrix reads outside shared memory", site);
    }
    if (offset % 16) fail("ldmatrix reads a misaligned row", site);
    for (int other = lane / 8 * 8; other < lane; ++other) {
      const size_t earlier = of_lane<MatrixLoad>(operands, other).row - shared_memory;
      if (earlier != offset && earlier % 128 == offset % 128) {
        fail("ldmatrix has a bank conflict", site);
      }
    }
  }
}

void load_rows(void* const* operands, Site site) {
  check_rows(operands, site);
  for (int lane = 0; lane < kLanes; ++lane) {
    const MatrixLoad& load = of_lane<MatrixLoad>(operands, lane);
    for (int i = 0; i < 8; ++i) {
      const Position from = ldmatrix_source(lane, i, load.transposed);
      memcpy(reinterpret_cast<char*>(load.words) + 2 * i,
             of_lane<MatrixLoad>(operands, from.row).row + 2 * from.column, 2);
    }
  }
}

struct Product {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

template <Format kFormat>
void multiply(void* const* operands, Site) {
  constexpr int kPerWord = kFormat == Format::kTf32 ? 1 : 2, kDepth = 8 * kPerWord;
  const auto element = [](const uint32_t* words, int i) {
    return widen(kFormat, kPerWord == 1 ? words[i] : words[i / 2] >> 16 * (i % 2) & 0xffff);
  };
  float a[16][kDepth], b[kDepth][8], c[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const Product& product = of_lane<Product>(operands, lane);
    for (int i = 0; i < 4 * kPerWord; ++i) {
      a[mma_a(lane, i, kPerWord).row][mma_a(lane, i, kPerWord).column] = element(product.a, i);
    }
    for (int i = 0; i < 2 * kPerWord; ++i) {
      b[mma_b(lane, i, kPerWord).row][mma_b(lane, i, kPerWord).column] = element(product.b, i);
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < kDepth; ++k) {
      for (int n = 0; n < 8; ++n) c[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      of_lane<Product>(operands, lane).c[i] += c[mma_c(lane, i).row][mma_c(lane, i).column];
    }
  }
}

}  // namespace

uint16_t narrow(Format format, float value) {
  if (format == Format::kFloat16) return monofast::to_float16(value);
  return monofast::to_bfloat16(value);
}

float widen(Format format, uint32_t bits) {
  if (format == Format::kFloat16) return monofast::from_float16(bits);
  if (format == Format::kBFloat16) return monofast::from_bfloat16(bits);
  if (bits & 0x1fff && !isnan(__uint_as_float(bits))) fail("a TF32 operand was not rounded");
  return __uint_as_float(bits);
}

uint64_t shuffle(unsigned lanes, uint64_t value, int from, Site site) {
  require_whole_warp(lanes, site);
  Exchange exchange{value, 0, from};
  const auto deliver = [](void* const* operands, Site) {
    for (int lane = 0; lane < kLanes; ++lane) {
      Exchange& own = of_lane<Exchange>(operands, lane);
      own.received = of_lane<Exchange>(operands, own.from).given;
    }
  };
  warp_collective(deliver, &exchange, site);
  return exchange.received;
}

unsigned ballot(unsigned lanes, bool vote, Site site) {
  require_whole_warp(lanes, site);
  Exchange exchange{vote, 0, 0};
  const auto count = [](void* const* operands, Site) {
    uint64_t votes = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      votes |= of_lane<Exchange>(operands, lane).given << lane;
    for (int lane = 0; lane < kLanes; ++lane) of_lane<Exchange>(operands, lane).received = votes;
  };
  warp_collective(count, &exchange, site);
  return static_cast<unsigned>(exchange.received);
}

void load_matrices(uint32_t* words, const void* row, bool transposed, Site site) {
  MatrixLoad load{words, static_cast<const char*>(row), transposed};
  warp_collective(load_rows, &load, site);
}

void mma(Format format, float* c, const uint32_t* a, uint32_t b0, uint32_t b1, Site site) {
  constexpr WarpOperation kOperations[] = {multiply<Format::kBFloat16>, multiply<Format::kFloat16>,
                                           multiply<Format::kTf32>};
  Product product{c, a, {b0, b1}};
  warp_collective(kOperations[static_cast<int>(format)], &product, site);
}

}  // namespace shim
