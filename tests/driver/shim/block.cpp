#include "tests/driver/shim/block.hpp"

#include <bit>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {
namespace {

using boost::context::fiber;

constexpr unsigned k_max_threads = 1024;
constexpr std::size_t k_stack_bytes = std::size_t{512} << 10;

enum class State { ready, in_exchange, at_barrier, exited };

struct Thread {
  fiber suspended;  // The thread itself, or the scheduler while the thread runs.
  State state = State::exited;
  uint3 index{};
  unsigned mask = 0;
  int line = 0;
  Bits value = 0;
};

struct Block {
  Thread threads[k_max_threads];
  unsigned size = 0;
  bool backwards = false;
  const Kernel* kernel = nullptr;
  void* const* arguments = nullptr;
  Thread* running = nullptr;
  Exchange exchanged{};
  Tally tally{};
};

// Never destroyed, since its fibers serve block after block and never return.
Block& g_block = *new Block;

void wait(State state) {
  Thread& thread = *g_block.running;
  thread.state = state;
  thread.suspended = std::move(thread.suspended).resume();
}

fiber run_kernels(fiber&& scheduler) {
  g_block.running->suspended = std::move(scheduler);
  while (true) {
    g_block.kernel->run(g_block.arguments);
    wait(State::exited);
  }
}

void resume(Thread& thread) {
  if (!thread.suspended) {
    thread.suspended = fiber(std::allocator_arg,
                             boost::context::protected_fixedsize_stack(k_stack_bytes), run_kernels);
  }
  g_block.running = &thread;
  threadIdx = thread.index;
  fiber next = std::move(thread.suspended);
  next = std::move(next).resume();
  thread.suspended = std::move(next);
}

unsigned in_order(unsigned position, unsigned count) {
  return g_block.backwards ? count - 1 - position : position;
}

// Releases one group of lanes whose exchange is complete. Lanes that have exited are not awaited.
bool complete_exchange(Thread* warp) {
  unsigned waiting = 0;
  unsigned alive = 0;
  for (unsigned lane = 0; lane < k_warp_size; ++lane) {
    waiting |= unsigned{warp[lane].state == State::in_exchange} << lane;
    alive |= unsigned{warp[lane].state != State::exited} << lane;
  }
  for (unsigned left = waiting; left != 0; left &= left - 1) {
    const unsigned mask = warp[std::countr_zero(left)].mask;
    unsigned arrived = 0;
    for (unsigned lane = 0; lane < k_warp_size; ++lane) {
      arrived |= unsigned{warp[lane].mask == mask} << lane & waiting;
    }
    if (arrived != (mask & alive)) {
      continue;
    }
    g_block.exchanged.lanes = arrived;
    for (unsigned lane = 0; lane < k_warp_size; ++lane) {
      const bool took_part = arrived >> lane & 1;
      g_block.exchanged.values[lane] = took_part ? warp[lane].value : ~Bits{0};
      warp[lane].state = took_part ? State::ready : warp[lane].state;
    }
    return true;
  }
  if (waiting != 0) {
    fault("deadlock: lanes %08x wait in a shuffle or vote for lanes that never come", waiting);
  }
  return false;
}

void run_warp(Thread* warp) {
  do {
    for (unsigned position = 0; position < k_warp_size; ++position) {
      Thread& thread = warp[in_order(position, k_warp_size)];
      if (thread.state == State::ready) {
        resume(thread);
      }
    }
  } while (complete_exchange(warp));
}

bool complete_barrier() {
  g_block.tally = {};
  int line = 0;
  for (unsigned index = 0; index < g_block.size; ++index) {
    Thread& thread = g_block.threads[index];
    if (thread.state != State::at_barrier) {
      continue;
    }
    if (line != 0 && line != thread.line) {
      fault("threads wait at different barriers, on lines %d and %d", line, thread.line);
    }
    line = thread.line;
    thread.state = State::ready;
    g_block.tally.threads += 1;
    g_block.tally.votes += static_cast<int>(thread.value);
  }
  return g_block.tally.threads > 0;
}

}  // namespace

unsigned lane() { return (g_block.running - g_block.threads) % k_warp_size; }

const Exchange& exchange(unsigned mask, Bits value) {
  if ((mask >> lane() & 1) == 0) {
    fault("lane %u is not in its own mask %08x", lane(), mask);
  }
  g_block.running->mask = mask;
  g_block.running->value = value;
  wait(State::in_exchange);
  return g_block.exchanged;
}

Tally barrier(bool vote, int line) {
  g_block.running->value = vote;
  g_block.running->line = line;
  wait(State::at_barrier);
  return g_block.tally;
}

void run_block(const Kernel& kernel, void* const* arguments, bool backwards) {
  g_block.kernel = &kernel;
  g_block.arguments = arguments;
  g_block.backwards = backwards;
  g_block.size = 0;
  for (unsigned z = 0; z < blockDim.z; ++z) {
    for (unsigned y = 0; y < blockDim.y; ++y) {
      for (unsigned x = 0; x < blockDim.x; ++x) {
        Thread& thread = g_block.threads[g_block.size++];
        thread.index = {x, y, z};
        thread.state = State::ready;
      }
    }
  }
  const unsigned warps = (g_block.size + k_warp_size - 1) / k_warp_size;
  do {
    for (unsigned position = 0; position < warps; ++position) {
      run_warp(&g_block.threads[in_order(position, warps) * k_warp_size]);
    }
  } while (complete_barrier());
}

}  // namespace shim
