// Vectors as wide as the instruction set that this file is compiled for.
#pragma once

#include <cstring>

#if defined(__AVX512F__)
#include <immintrin.h>
#endif

#include "arguments.h"
#include "cpu/runtime.h"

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

template <class T>
constexpr Index kLanes = kVectorBytes / sizeof(T);

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }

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
  Vec<T> value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
FASTCL_INLINE void store(T* target, Vec<T> value) {
  std::memcpy(target, &value, sizeof value);
}

// The first `count` lanes, with zeros in the others. With stride 1 they are fewer than all.
template <class T>
FASTCL_INLINE Vec<T> load_lanes(const T* source, Index count, Index stride) {
#if defined(__AVX512F__)
  constexpr int kWords = sizeof(T) / 4;
  if (stride == 1) return (Vec<T>)_mm512_maskz_loadu_ps((1u << count * kWords) - 1, source);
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

// Asks for `count` elements ahead of their use, where the hardware cannot guess the address.
template <class T>
FASTCL_INLINE void prefetch(const T* first, Index count) {
  for (Index i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(first + i);
}

// Rows that are padded to whole vectors. With stride 0, every row is the first.
template <class T>
struct Rows {
  T* operator[](Index row) const { return data + row * stride; }
  Rows from_row(Index row) const { return {data + row * stride, stride}; }
  Rows from_column(Index column) const { return {data + column, stride}; }
  Rows repeated() const { return {data, 0}; }

  T* data;
  Index stride;
};

// Zeroed rows that own their memory.
template <class T>
struct RowBuffer : private Scratch, Rows<T> {
  RowBuffer(Index rows, Index width)
      : Scratch(rows * vectors_for<T>(width) * kVectorBytes),
        Rows<T>{static_cast<T*>(Scratch::data), vectors_for<T>(width) * kLanes<T>} {
    std::memset(Scratch::data, 0, rows * this->stride * sizeof(T));
  }
};

}  // namespace
}  // namespace fastcl::cpu
