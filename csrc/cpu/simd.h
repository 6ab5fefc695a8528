// Vectors as wide as the instruction set that this file is compiled for.
#pragma once

#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "arguments.h"
#include "cpu/runtime.h"
#include "cpu/team.h"

#define FASTCL_UNROLL _Pragma("GCC unroll 16")

namespace fastcl::cpu {
namespace {

constexpr int kVectorBytes = FASTCL_VECTOR_BYTES;
#if FASTCL_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes), may_alias));
};

template <class T>
using Vec = typename VectorOf<T, kVectorBytes>::type;

// With memcpy in its place, GCC moves a tile's sums through the stack.
template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  Vec<T> value;
};

template <class T>
constexpr Index kLanes = kVectorBytes / sizeof(T);

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index larger(Index a, Index b) { return a < b ? b : a; }

template <class T>
constexpr Index vectors_for(Index count) {
  return ceil_div(count, kLanes<T>);
}

template <class T>
constexpr Index padded_width(Index count) {
  return vectors_for<T>(count) * kLanes<T>;
}

template <class T>
FASTCL_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // Unlike adding zero, this changes no value and compiles away.
}

template <class T>
FASTCL_INLINE Vec<T> load(const T* source) {
  return reinterpret_cast<const Unaligned<T>*>(source)->value;
}

template <class T>
FASTCL_INLINE void store(T* target, Vec<T> value) {
  reinterpret_cast<Unaligned<T>*>(target)->value = value;
}

#if defined(__AVX2__) && FASTCL_VECTOR_BYTES == 32
#define FASTCL_AVX2

template <class T>
FASTCL_INLINE __m256i first_lanes(Index count) {
  const int words = static_cast<int>(count * (sizeof(T) / 4));
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(words), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// The first `count` lanes, with zeros in the others. With stride 1 they are fewer than all.
template <class T>
FASTCL_INLINE Vec<T> load_lanes(const T* source, Index count, Index stride) {
#if defined(__AVX512F__)
  constexpr int kWords = sizeof(T) / 4;
  if (stride == 1) return (Vec<T>)_mm512_maskz_loadu_ps((1u << count * kWords) - 1, source);
#elif defined(FASTCL_AVX2)
  const auto words = reinterpret_cast<const float*>(source);
  if (stride == 1) return (Vec<T>)_mm256_maskload_ps(words, first_lanes<T>(count));
#endif
  Vec<T> value{};
  FASTCL_UNROLL
  for (Index lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) value[lane] = source[lane * stride];
  }
  return value;
}

template <class T>
FASTCL_INLINE void store_lanes(T* target, Index count, Vec<T> value) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, (1u << count * (sizeof(T) / 4)) - 1, (__m512)value);
#else
  FASTCL_UNROLL
  for (Index lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (lane < count) target[lane] = value[lane];
  }
#endif
}

// The vector at `first` of an array of `count`, with zeros past the array's end.
template <class T>
FASTCL_INLINE Vec<T> load_part(const T* array, Index first, Index count, Index stride = 1) {
  if (stride == 1 && first + kLanes<T> <= count) return load(array + first);
  if (stride == 0 && first + kLanes<T> <= count) return splat(*array);
  return load_lanes(array + first * stride, count - first, stride);
}

template <class T>
FASTCL_INLINE void store_part(T* array, Index first, Index count, Vec<T> value) {
  if (first + kLanes<T> <= count) return store(array + first, value);
  store_lanes(array + first, count - first, value);
}

// For rows too short to be worth a call of memcpy.
template <class T>
FASTCL_INLINE void copy(T* target, const T* source, Index count) {
  Index i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) store(target + i, load(source + i));
#if defined(__AVX512F__)
  if (i < count) store_lanes(target + i, count - i, load_lanes(source + i, count - i, 1));
#else
  FASTCL_UNROLL
  for (Index lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (i + lane < count) target[i + lane] = source[i + lane];
  }
#endif
}

template <class T>
FASTCL_INLINE T sum_lanes(Vec<T> value) {
  T lanes[kLanes<T>];
  store(lanes, value);
  FASTCL_UNROLL
  for (Index half = kLanes<T> / 2; half > 0; half /= 2) {
    FASTCL_UNROLL
    for (Index lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

// The sum of a vector's pieces of 16 bytes.
template <class T, int kBytes>
FASTCL_INLINE typename VectorOf<T, 16>::type folded(typename VectorOf<T, kBytes>::type value) {
  if constexpr (kBytes == 16) {
    return value;
  } else {
    typename VectorOf<T, kBytes / 2>::type halves[2];
    std::memcpy(halves, &value, kBytes);
    return folded<T, kBytes / 2>(halves[0] + halves[1]);
  }
}

// Asks for `count` elements ahead of their use, where the hardware cannot guess the address.
template <class T>
FASTCL_INLINE void prefetch(const T* first, Index count) {
  for (Index i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(first + i);
}

// The same, but only as far as the L2 cache, which leaves the L1 to the work in hand.
template <class T>
FASTCL_INLINE void prefetch_for_later(const T* first, Index count) {
  FASTCL_UNROLL
  for (Index i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(first + i, 0, 2);
}

// Rows that are padded to whole vectors. With stride 0, every row is the first.
template <class T>
struct Rows {
  T* operator[](Index row) const { return data + row * stride; }
  Rows from_row(Index row) const { return {data + row * stride, stride}; }
  Rows from_column(Index column) const { return {data + column, stride}; }
  Rows repeated() const { return {data, 0}; }
  operator Rows<const T>() const { return {data, stride}; }

  T* data;
  Index stride;
};

// Rows that own their memory, and hold anything at first.
template <class T>
struct RowScratch : private Scratch, Rows<T> {
  RowScratch(Index rows, Index width)
      : Scratch(rows * vectors_for<T>(width) * kVectorBytes),
        Rows<T>{static_cast<T*>(Scratch::data), padded_width<T>(width)} {}
};

// The same, but zeroed.
template <class T>
struct RowBuffer : RowScratch<T> {
  RowBuffer(Index rows, Index width) : RowScratch<T>(rows, width) {
    std::memset((*this)[0], 0, rows * this->stride * sizeof(T));
  }
};

}  // namespace
}  // namespace fastcl::cpu
