// Multiply-adds in float32 as fast as the processor can do them: on registers, with no memory.
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kSums = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kSums = 24;
#else
constexpr int kLanes = 4, kSums = 12;
#endif

typedef float Vector __attribute__((vector_size(4 * kLanes)));

// The compiler can neither foresee the first nor drop what goes into the second.
volatile float half = 0.5f;
thread_local volatile float result;

static void multiply_add_on_one_thread(long count) {
  const Vector factor = Vector{} + half;
  Vector sums[kSums];
  for (Vector& sum : sums) sum = Vector{} + half;
  for (long done = 0; done < count; done += kSums * kLanes) {
#pragma GCC unroll 24
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
  for (const Vector& sum : sums) {
    for (int lane = 0; lane < kLanes; ++lane) result = sum[lane];
  }
}

extern "C" void multiply_add(long count, int threads) {
  std::vector<std::thread> others;
  for (int i = 1; i < threads; ++i)
    others.emplace_back(multiply_add_on_one_thread, count / threads);
  multiply_add_on_one_thread(count / threads);
  for (std::thread& thread : others) thread.join();
}
