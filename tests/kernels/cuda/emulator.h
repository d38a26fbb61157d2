// The subset of CUDA that is needed to run the C++ from cupyx.jit on one CPU thread.
//
// Each CUDA thread is a coroutine that runs until its next barrier. That is the most skewed
// schedule that CUDA allows, so a missing barrier fails deterministically.
#undef _FORTIFY_SOURCE  // It rejects a `_longjmp` to another stack.
#include <math.h>
#include <setjmp.h>
#include <stddef.h>
#include <string.h>
#include <ucontext.h>

#include <tuple>

#define __global__
#define __device__
#define __align__(bytes) alignas(bytes)
namespace STD = std;

enum Fault { NONE, OUT_OF_BOUNDS, DIVERGED_AT_BARRIER, SHARED_OVERFLOW };
static Fault fault;

struct Index { unsigned x; };
static Index threadIdx, blockIdx, gridDim;

template <typename T, int ndim, bool is_contiguous, bool uses_32_bit_index>
struct CArray {
  T* data;
  ptrdiff_t length;
  ptrdiff_t size() const { return length; }
  T& operator[](ptrdiff_t i) {
    static T dummy;
    if (i >= 0 && i < length) return data[i];
    fault = OUT_OF_BOUNDS;
    return dummy;
  }
};

template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
static float __fdividef(float a, float b) { return a / b; }
static void __threadfence() {}
template <typename T> T _floor_divide(T a, T b) { return a / b - (a % b && (a < 0) != (b < 0)); }
template <typename T, typename U> T atomicAdd(T* address, U value) {
  return (*address += value) - value;
}
template <typename T> T atomicMin(T* address, T value) {
  T old = *address;
  *address = min(old, value);
  return old;
}
template <typename T> T atomicCAS(T* address, T expected, T value) {
  T old = *address;
  if (old == expected) *address = value;
  return old;
}

constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 15, SHARED_BYTES = 1 << 17;
// As floats, these bytes are huge, so a read of uninitialized shared memory corrupts the result.
constexpr unsigned char POISON_BYTE = 0x7E;
alignas(16) static unsigned char dynamic_shared[SHARED_BYTES];
static char stacks[MAX_THREADS][STACK_BYTES];
static jmp_buf scheduler, threads[MAX_THREADS];
static int n_waiting;

// Unlike `swapcontext`, this makes no system call.
static void switch_context(jmp_buf current, jmp_buf next) {
  if (!_setjmp(current)) _longjmp(next, 1);
}

static void __syncthreads() {
  ++n_waiting;
  switch_context(threads[threadIdx.x], scheduler);
}

static void** arguments;
// Calls the kernel with `arguments`. toolchain.py appends the definition after the kernel.
static void call_kernel();

// One coroutine runs the thread of this index in every block.
static void run_thread() {
  for (;;) {
    switch_context(threads[threadIdx.x], scheduler);
    call_kernel();
  }
}

static void start_thread(int index) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[index], 0, STACK_BYTES};
  makecontext(&context, run_thread, 0);
  threadIdx.x = index;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Runs all blocks but the first `n_skipped`, and returns a `Fault`.
extern "C" int run_grid(int n_blocks, int n_skipped, int n_threads, int shared_bytes,
                        int is_reversed, void** kernel_arguments) {
  arguments = kernel_arguments;
  fault = NONE;
  gridDim.x = n_blocks;
  for (int t = 0; t < n_threads; ++t) start_thread(t);
  memset(dynamic_shared, POISON_BYTE, SHARED_BYTES);
  for (int block = n_skipped; block < n_blocks && !fault; ++block) {
    blockIdx.x = is_reversed ? n_blocks - 1 - block : block;
    memset(dynamic_shared, POISON_BYTE, shared_bytes);
    do {
      n_waiting = 0;
      for (int t = 0; t < n_threads; ++t) {
        threadIdx.x = is_reversed ? n_threads - 1 - t : t;
        switch_context(scheduler, threads[threadIdx.x]);
      }
      if (n_waiting && n_waiting != n_threads) return DIVERGED_AT_BARRIER;
    } while (n_waiting);
  }
  for (int i = shared_bytes; i < SHARED_BYTES; ++i)
    if (dynamic_shared[i] != POISON_BYTE) return SHARED_OVERFLOW;
  return fault;
}
