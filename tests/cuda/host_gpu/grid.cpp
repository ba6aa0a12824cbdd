// Runs a kernel's threads one after another. If it has barriers, each thread of a block is a fibre.
#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <setjmp.h>
#include <ucontext.h>

struct Index { unsigned x, y; };
typedef void (*Entry)(const char* arguments);
enum Fault { NONE, MISALIGNED, DIVERGENT_BARRIER };

extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
int misaligned;
}

namespace {
struct Fibre {
  jmp_buf resume;
  bool started, finished;
  char stack[64 << 10];
} fibres[1024];
jmp_buf scheduler;
Entry entry;
const char* arguments;

// Unlike swapcontext, these jumps make no system call.
__attribute__((noinline)) void pause() {
  if (!_setjmp(fibres[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    entry(arguments);
    fibres[threadIdx.x].finished = true;
    pause();
  }
}

__attribute__((noinline)) void advance(Fibre& fibre) {
  fibre.finished = false;
  if (_setjmp(scheduler)) return;
  if (fibre.started) _longjmp(fibre.resume, 1);
  fibre.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibre.stack;
  context.uc_stack.ss_size = sizeof fibre.stack;
  makecontext(&context, serve, 0);
  setcontext(&context);
}

bool run_block_of_fibres() {
  for (bool backward = false;; backward = !backward) {
    unsigned finished = 0;
    // The order changes at each barrier, so that a kernel which counts on one goes wrong.
    for (unsigned turn = 0; turn < blockDim.x; ++turn) {
      threadIdx.x = backward ? blockDim.x - 1 - turn : turn;
      advance(fibres[threadIdx.x]);
      finished += fibres[threadIdx.x].finished;
    }
    if (finished) return finished == blockDim.x;
  }
}
}  // namespace

extern "C" void __syncthreads() { pause(); }

extern "C" int run_grid(Entry kernel, const char* packed, unsigned columns, unsigned rows, unsigned block, int barriers) {
  entry = kernel, arguments = packed, gridDim = {columns, rows}, blockDim = {block, 1}, misaligned = 0;
  for (blockIdx.y = 0; blockIdx.y < rows; ++blockIdx.y) {
    // Backward, since a GPU promises no order.
    for (blockIdx.x = columns; blockIdx.x-- > 0;) {
      if (!barriers) {
        for (threadIdx.x = 0; threadIdx.x < block; ++threadIdx.x) entry(arguments);
      } else if (!run_block_of_fibres()) {
        for (Fibre& fibre : fibres) fibre.started = false;
        return DIVERGENT_BARRIER;
      }
    }
  }
  return misaligned ? MISALIGNED : NONE;
}
