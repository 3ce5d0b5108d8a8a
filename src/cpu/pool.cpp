#include "cpu/pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

#include "cpu/float_mode.hpp"
#include "cpu/host.hpp"

namespace fp8rt::cpu {
namespace {

/// Waking a thread takes tens of microseconds, so it should get at least as much work.
constexpr double kCyclesPerWorker = 150'000;

/// Threads started meanwhile inherit a mask that leaves the program's signals to its own threads.
class BlockedSignals : public Pinned {
 public:
  BlockedSignals() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &saved_);
  }
  ~BlockedSignals() override { pthread_sigmask(SIG_SETMASK, &saved_, nullptr); }

 private:
  sigset_t saved_{};
};

}  // namespace

struct Pool::Loop {
  i64 tasks;
  int workers;
  const void* body;
  Call call;
  std::atomic<i64> next_task = 0;
  // Guarded by the workers' mutex.
  int joined = 1;
  int helping = 0;

  void work(int worker) {
    for (i64 task = next_task++; task < tasks; task = next_task++) call(body, task, worker);
  }
};

class Pool::Workers : public Pinned {
 public:
  ~Workers() override {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  void run(Loop& loop) {
    post(loop);
    for (int helper = 1; helper < loop.workers; ++helper) posted_.notify_one();
    loop.work(0);

    std::unique_lock lock(mutex_);
    std::erase(open_, &loop);
    left_.wait(lock, [&] { return loop.helping == 0; });
  }

 private:
  void post(Loop& loop) {
    const std::scoped_lock lock(mutex_);
    try {
      open_.push_back(&loop);
      while (std::ssize(threads_) < loop.workers - 1) {
        const BlockedSignals blocked;
        threads_.emplace_back([this] { help(); });
      }
    } catch (const std::exception&) {
      return;  // Out of threads or memory: those that there are do the work.
    }
  }

  void help() {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "fp8rt");
#endif
    const FloatMode mode;
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [this] { return stopping_ || !open_.empty(); });
      if (stopping_) return;
      Loop& loop = *open_.front();
      const int worker = loop.joined++;
      if (loop.joined == loop.workers) open_.erase(open_.begin());
      ++loop.helping;

      lock.unlock();
      loop.work(worker);
      lock.lock();

      std::erase(open_, &loop);
      if (--loop.helping == 0) left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable left_;
  std::vector<Loop*> open_;  ///< Loops that have room for another worker.
  std::vector<std::thread> threads_;
  bool stopping_ = false;
};

Pool::Pool(int threads) : threads_(threads), generation_(fork_generation()) {}

// An ancestor's workers can be neither used nor destroyed: their threads do not exist in this
// process, and they may have held their mutex. They are left behind, here and in `workers`.
Pool::~Pool() {
  if (generation_ != fork_generation()) std::ignore = workers_.release();
}

Pool::Workers* Pool::workers() noexcept {
  const std::scoped_lock lock(fork_safe_mutex());
  if (generation_ != fork_generation()) {
    std::ignore = workers_.release();
    generation_ = fork_generation();
  }
  if (!workers_) workers_.reset(new (std::nothrow) Workers);
  return workers_.get();
}

int Pool::workers_for(double cycles) const {
  return static_cast<int>(std::clamp<double>(cycles / kCyclesPerWorker, 1, threads_));
}

void Pool::share(i64 tasks, int workers, const void* body, Call call) {
  Loop loop{tasks, static_cast<int>(std::min<i64>(workers, tasks)), body, call};
  if (Workers* helpers = this->workers()) {
    helpers->run(loop);
  } else {
    loop.work(0);
  }
}

}  // namespace fp8rt::cpu
