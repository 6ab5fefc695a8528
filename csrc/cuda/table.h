// The recurrent kernels that are built, and what table.cu needs of each to choose among them.
#pragma once

#include <type_traits>

#include "cuda/launch.cuh"

namespace fastcl::cuda {

// The narrow LMN in registers is built for each power of two between these. At 128, three float32
// matrices take 192 of a thread's 255 registers.
constexpr int kNarrowestInRegisters = 32;
template <class T>
constexpr int kWidestInRegisters = sizeof(T) == 4 ? 128 : 32;

// A wide kernel for states of up to kWidth units, of which each block owns kUnits. That is as many
// as have their weights in 128 KiB of registers, and at most 32, so that a thread has just one.
template <int kWidth_, int kUnits_>
struct Tile {
  static constexpr int kWidth = kWidth_, kUnits = kUnits_;
};

template <class... Each>
struct Tiles {};

template <class T>
using LstmTiles = std::conditional_t<
    sizeof(T) == 4,  //
    Tiles<Tile<128, 32>, Tile<256, 32>, Tile<512, 16>, Tile<768, 8>, Tile<1024, 8>>,
    Tiles<Tile<128, 32>, Tile<256, 32>, Tile<512, 32>, Tile<768, 16>, Tile<1024, 16>>>;

// An LMN's state has H + M units.
using LmnTiles = Tiles<Tile<512, 32>, Tile<1024, 32>>;

// `fits` is whether one block's shared memory holds the weights. `width` is that of the `Choice`.
template <class T>
struct NarrowLmn {
  static bool fits(const Limits&, Index hidden_size, Index memory_size);
  static void run(const LmnForward<T>&, int width, const Limits&, Target);
  static void run(const LmnBackward<T>&, int width, const Limits&, Target);
};

template <class T>
struct NarrowLstm {
  static bool fits(const Limits&, Index hidden_size);
  static void run(const LstmForward<T>&, int width, const Limits&, Target);
  static void run(const LstmBackward<T>&, int width, const Limits&, Target);
};

template <class T>
bool scoring_fits(const Limits&, Index input_size, Index widest);

// One pass of a wide layer.
template <class Problem>
struct Wide {
  // The first tile of at least `width`, if the blocks that share the state can all be resident.
  static Choice choose(const Limits&, Index state_size, Index width);
  static void run(const Problem&, int width, const Limits&, Target);
};

}  // namespace fastcl::cuda
