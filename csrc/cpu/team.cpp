#include "cpu/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

#include "cpu/runtime.h"

namespace fastcl::cpu {

// What the leader and one helper tell each other. It has its cache lines to itself.
struct alignas(128) Helper {
  enum State { kIdle, kOffered, kTaken, kDismissed };

  // Does the part on offer, unless the other thread has taken it.
  void try_part() {
    State offered = kOffered;
    if (state.load(std::memory_order_relaxed) != kOffered) return;
    if (!state.compare_exchange_strong(offered, kTaken, std::memory_order_acquire)) return;
    try {
      work.run(work.context, span);
    } catch (...) {
      error = std::current_exception();
    }
    state.store(kIdle, std::memory_order_release);
  }

  std::atomic<State> state{kIdle};
  Callback<Span> work{};
  Span span{};
  std::exception_ptr error{};
};

namespace {

using GompParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
GompParallel gomp_parallel = nullptr;

using Clock = std::chrono::steady_clock;
constexpr std::chrono::microseconds kPatience{200};  // A thread that has a core answers sooner.
std::atomic<Clock::time_point> busy_until{};

// Each wait counts for so long that the next can lose only a twentieth of the time.
void note_wait(Clock::duration wait) {
  constexpr Clock::duration kLongest = std::chrono::milliseconds(250);
  if (wait > kPatience) busy_until = Clock::now() + std::min(20 * wait, kLongest);
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins at first. After that, the thread that it waits for may be in need of this very core.
template <class Condition>
void wait_until(const Condition& is_met) {
  constexpr int kSpinsPerLook = 64;  // at the clock
  Clock::time_point start;
  for (bool has_looked = false;; has_looked = true) {
    for (int spin = 0; spin < kSpinsPerLook; ++spin) {
      if (is_met()) return;
      relax();
    }
    if (!has_looked) start = Clock::now();
    if (Clock::now() - start > kPatience) std::this_thread::yield();
  }
}

// One call of `lead_team`, as each of OpenMP's threads finds it.
class Gathering {
 public:
  Gathering(int threads, Callback<const Team&> lead) : lead_(lead), helpers_(threads - 1) {}

  void run() {
    const auto arrive = [](void* self) { static_cast<Gathering*>(self)->arrive(); };
    const Clock::time_point start = Clock::now();
    // 0 asks for the team that torch uses. Another size would make libgomp end or start threads.
    gomp_parallel(arrive, this, 0, 0);
    note_wait(Clock::now() - start - time_leading_);
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void arrive() {
    if (std::this_thread::get_id() == leader_) return lead();
    const std::size_t rank = arrivals_++;
    if (rank < helpers_.size()) help(helpers_[rank]);
  }

  void lead() {
    const Clock::time_point start = Clock::now();
    try {
      lead_.run(lead_.context, Team{static_cast<int>(helpers_.size()) + 1, helpers_.data()});
    } catch (...) {
      error_ = std::current_exception();
    }
    for (Helper& helper : helpers_) helper.state.store(Helper::kDismissed);
    time_leading_ = Clock::now() - start;
  }

  void help(Helper& helper) const {
    const FloatMode mode(float_mode_);
    while (helper.state.load() != Helper::kDismissed) {
      wait_until([&] {
        const Helper::State state = helper.state.load();
        return state == Helper::kOffered || state == Helper::kDismissed;
      });
      helper.try_part();
    }
  }

  const Callback<const Team&> lead_;
  const std::thread::id leader_ = std::this_thread::get_id();
  const std::uint64_t float_mode_ = FloatMode::current();
  std::vector<Helper> helpers_;
  std::atomic<std::size_t> arrivals_{0};
  Clock::duration time_leading_{};
  std::exception_ptr error_;
};

}  // namespace

void use_openmp(std::uintptr_t address) {
  gomp_parallel = reinterpret_cast<GompParallel>(address);
  busy_until = Clock::time_point{};
}

bool is_machine_busy() { return Clock::now() < busy_until.load(); }

int useful_threads(int threads, double work) {
  constexpr double kWorkPerThread = 1e5;  // A few microseconds, about the cost of waking one.
  if (!gomp_parallel) return 1;
  return static_cast<int>(std::clamp(work / kWorkPerThread, 1.0, std::max(1.0, 1.0 * threads)));
}

void lead_team(int threads, Callback<const Team&> lead) {
  if (threads <= 1 || !gomp_parallel) return lead.run(lead.context, Team{});
  Gathering(threads, lead).run();
}

void Team::split_among_helpers(Index count, Index grain, Callback<Span> work) const {
  const Index grains = (count + grain - 1) / grain;
  const Index parts = std::min<Index>(size, grains);
  const auto boundary = [&](Index part) { return std::min(count, grains * part / parts * grain); };
  Helper* const end = helpers + parts - 1;

  for (Index part = 1; part < parts; ++part) {
    Helper& helper = helpers[part - 1];
    helper.work = work;
    helper.span = {boundary(part), boundary(part + 1)};
    helper.state.store(Helper::kOffered, std::memory_order_release);
  }

  // The helpers read the leader's stack, so an exception must wait for them.
  std::exception_ptr error;
  try {
    work.run(work.context, {0, boundary(1)});
  } catch (...) {
    error = std::current_exception();
  }
  for (Helper* helper = helpers; helper < end; ++helper) helper->try_part();
  for (Helper* helper = helpers; helper < end; ++helper) {
    wait_until([&] { return helper->state.load() == Helper::kIdle; });
    if (helper->error) error = std::exchange(helper->error, nullptr);
  }
  if (error) std::rethrow_exception(error);
}

void Team::deal(Index jobs, Callback<Index> job) const {
  std::atomic<Index> next{0};
  split(std::min<Index>(size, jobs), 1, [&](Span) {
    for (Index index = next++; index < jobs; index = next++) job.run(job.context, index);
  });
}

}  // namespace fastcl::cpu
