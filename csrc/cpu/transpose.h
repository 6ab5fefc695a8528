// Transposes a matrix, in squares of 16 bytes a side that every instruction set can shuffle.
#pragma once

#include "cpu/simd.h"

namespace fastcl::cpu {
namespace {

template <class T>
FASTCL_INLINE void transpose_square(typename VectorOf<T, 16>::type* rows) {
  constexpr int kSide = 16 / sizeof(T);
  using Short = typename VectorOf<T, 16>::type;
  // Interleaving the upper rows with the lower ones, log2(kSide) times over, is a transposition.
  FASTCL_UNROLL
  for (int round = 1; round < kSide; round *= 2) {
    Short mixed[kSide];
    FASTCL_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      const Short a = rows[i], b = rows[i + kSide / 2];
      if constexpr (kSide == 4) {
        mixed[2 * i] = Short{a[0], b[0], a[1], b[1]};
        mixed[2 * i + 1] = Short{a[2], b[2], a[3], b[3]};
      } else {
        mixed[0] = Short{a[0], b[0]};
        mixed[1] = Short{a[1], b[1]};
      }
    }
    FASTCL_UNROLL
    for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
}

template <class T>
FASTCL_INLINE void transpose_square(T* target, Index target_stride, const T* source,
                                    Index source_stride) {
  constexpr int kSide = 16 / sizeof(T);
  typename VectorOf<T, 16>::type rows[kSide];
  FASTCL_UNROLL
  for (int i = 0; i < kSide; ++i) std::memcpy(&rows[i], source + i * source_stride, 16);
  transpose_square<T>(rows);
  FASTCL_UNROLL
  for (int i = 0; i < kSide; ++i) std::memcpy(target + i * target_stride, &rows[i], 16);
}

// `source` is [rows, columns].
template <class T>
void transpose(T* target, Index target_stride, const T* source, Index source_stride, Index rows,
               Index columns) {
  constexpr Index kSide = 16 / sizeof(T), kLine = 64 / sizeof(T);
  // A band of rows fills whole cache lines of the target.
  for (Index band = 0; band < rows; band += kLine) {
    for (Index j = 0; j < columns; j += kSide) {
      for (Index i = band; i < smaller(band + kLine, rows); i += kSide) {
        T* to = target + j * target_stride + i;
        const T* from = source + i * source_stride + j;
        if (i + kSide <= rows && j + kSide <= columns) {
          transpose_square(to, target_stride, from, source_stride);
          continue;
        }
        for (Index a = 0; a < smaller(kSide, rows - i); ++a) {
          for (Index b = 0; b < smaller(kSide, columns - j); ++b)
            to[b * target_stride + a] = from[a * source_stride + b];
        }
      }
    }
  }
}

}  // namespace
}  // namespace fastcl::cpu
