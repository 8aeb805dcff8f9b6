// A GPU of one SM, written from the PTX ISA and made as unhelpful as the ISA allows.
//
// Threads are fibers. A warp runs as far as it can before the next one starts, which exposes a missing barrier.
// An asynchronous copy spoils its target at once and lands only at its wait. Shared memory starts as NaN. The kernels
// are compiled with the address sanitiser's hooks, which are answered here: each access must lie inside an argument.
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstring>
#include <vector>

Index threadIdx, blockIdx, blockDim, gridDim;
extern "C" char __ehdr_start[], _end[];

namespace {
constexpr int MOST_THREADS = 256, STACK_BYTES = 1 << 16, MOST_SHARED = 99 << 10;
enum State { AT_WARP, AT_BLOCK, DONE };

struct Copy {
  void* to;
  const void* from;
  int bytes, size, group;
};
struct Thread {
  jmp_buf resume;
  State state;
  int groups;
  std::vector<Copy> copies;
  // The warp-wide instruction that it waits at.
  void (*instruction)(Thread* warp);
  const void *a, *b;
  void* out;
  int option;
};

Thread threads[MOST_THREADS];
Thread* self;
std::vector<char> stacks(MOST_THREADS* STACK_BYTES);
std::vector<size_t> allowed;
char* shared_begin = static_cast<char*>(operator new(MOST_SHARED, std::align_val_t(128)));
char* shared_end;
jmp_buf scheduler, on_fault;
void (*body)(const char*);
char parameters[4096], fault[200];

[[noreturn]] void fail(const char* what) {
  snprintf(fault, sizeof fault, "%s in thread %u of block %u", what, threadIdx.x, blockIdx.x);
  _longjmp(on_fault, 1);
}

bool within(size_t address, size_t size, const void* begin, const void* end) {
  return address >= size_t(begin) && address + size <= size_t(end);
}

void check_shared(const void* pointer, size_t size) {
  if (!within(size_t(pointer), size, shared_begin, shared_end)) fail("an address outside shared memory");
  if (size_t(pointer) % size) fail("a misaligned shared address");
}

void check(size_t address, size_t size, size_t alignment) {
  if (within(address, size, stacks.data(), stacks.data() + stacks.size())) return;
  if (within(address, size, __ehdr_start, _end)) return;
  for (size_t i = 0; i < allowed.size(); i += 2) {
    if (address < allowed[i] || address + size > allowed[i + 1]) continue;
    if (address % alignment) fail("a misaligned access");
    return;
  }
  fail("an access out of bounds");
}

void suspend(State state) {
  self->state = state;
  if (!_setjmp(self->resume)) _longjmp(scheduler, 1);
}

void fiber() {
  for (;;) {
    suspend(DONE);
    body(parameters);
  }
}

// ucontext makes the stacks; switching with it would cost a system call each time.
void make_fibers() {
  for (int t = 0; t < MOST_THREADS; ++t) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = &stacks[t * STACK_BYTES], context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber, 0);
    self = &threads[t];
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

__attribute__((noinline)) void resume(Thread* thread) {
  self = thread, threadIdx.x = thread - threads;
  if (!_setjmp(scheduler)) _longjmp(thread->resume, 1);
}

void run_warp(Thread* warp) {
  for (;;) {
    for (int lane = 0; lane < 32; ++lane) resume(warp + lane);
    for (int lane = 1; lane < 32; ++lane) {
      const bool same = warp[0].state != AT_WARP || warp[lane].instruction == warp[0].instruction;
      if (warp[lane].state != warp[0].state || !same) fail("a warp that diverges at a barrier");
    }
    if (warp[0].state != AT_WARP) return;
    warp[0].instruction(warp);
  }
}

void run_block(int warps) {
  memset(shared_begin, 0xff, shared_end - shared_begin);
  for (int t = 0; t < 32 * warps; ++t) threads[t].groups = 0, threads[t].copies.clear();
  do {
    for (int w = 0; w < warps; ++w) run_warp(threads + 32 * (blockIdx.x % 2 ? warps - 1 - w : w));
    for (int w = 1; w < warps; ++w)
      if (threads[32 * w].state != threads[0].state) fail("a block that diverges at a barrier");
  } while (threads[0].state != DONE);
}

void warp_wide(void (*instruction)(Thread*), void* out, const void* a, const void* b, int option) {
  self->instruction = instruction, self->out = out, self->a = a, self->b = b, self->option = option;
  suspend(AT_WARP);
}

void do_shuffle(Thread* warp) {
  for (int lane = 0; lane < 32; ++lane) memcpy(warp[lane].out, warp[lane ^ warp[lane].option].a, 4);
}

void do_ballot(Thread* warp) {
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(warp[lane].option) << lane;
  for (int lane = 0; lane < 32; ++lane) memcpy(warp[lane].out, &bits, 4);
}

// Lane i receives elements 2 (i % 4) and the next of row i / 4 of each matrix; with .trans, of its column i / 4.
void do_load_matrices(Thread* warp) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int element = 0; element < 8; ++element) {
      const int line = lane / 4, place = 2 * (lane % 4) + element % 2;
      const int row = warp->option ? place : line, column = warp->option ? line : place;
      static_cast<half*>(warp[lane].out)[element] = static_cast<const half*>(warp[element / 2 * 8 + row].a)[column];
    }
  }
}

// The fragment layouts of mma.m16n8k16 and mma.m16n8k8 for .f16, by groupID and threadID_in_group.
void do_mma(Thread* warp) {
  const int depth = warp->option;
  float a[16][16], b[16][8], c[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2, in_group = lane % 4;
    for (int i = 0; i < depth / 2; ++i)
      a[group + (i % 4 >= 2 ? 8 : 0)][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] =
          static_cast<const half*>(warp[lane].a)[i];
    for (int i = 0; i < depth / 4; ++i)
      b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = static_cast<const half*>(warp[lane].b)[i];
  }
  for (int k = 0; k < depth; ++k)
    for (int row = 0; row < 16; ++row)
      for (int column = 0; column < 8; ++column) c[row][column] += a[row][k] * b[k][column];
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i)
      static_cast<float*>(warp[lane].out)[i] += c[(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
}
}  // namespace

namespace machine {
char* shared() { return shared_begin; }

void sync_block() { suspend(AT_BLOCK); }

unsigned shuffle_xor(unsigned value, int distance) {
  unsigned out;
  warp_wide(do_shuffle, &out, &value, nullptr, distance);
  return out;
}

unsigned ballot(bool vote) {
  unsigned out;
  warp_wide(do_ballot, &out, nullptr, nullptr, vote);
  return out;
}

void load_matrices(unsigned* out, const void* row, bool transposed) {
  check_shared(row, 16);
  warp_wide(do_load_matrices, out, row, nullptr, transposed);
}

void mma(float* c, const unsigned* a, const unsigned* b, int depth) { warp_wide(do_mma, c, a, b, depth); }

void copy_16(void* to, const void* from) {
  check(size_t(to), 16, 16), check(size_t(from), 16, 16);
  memcpy(to, from, 16);
}

void copy_async(void* to, const void* from, int bytes, int size) {
  check_shared(to, size);
  if (bytes < 0 || bytes > size || size_t(from) % size) fail("a misaligned or oversized asynchronous copy");
  if (bytes) check(size_t(from), bytes, size);
  memset(to, 0xff, size);
  self->copies.push_back({to, from, bytes, size, self->groups});
}

void commit() { ++self->groups; }

void await(int pending) {
  auto copy = self->copies.begin();
  for (; copy != self->copies.end() && copy->group < self->groups - pending; ++copy) {
    memset(copy->to, 0, copy->size);
    if (copy->bytes) memcpy(copy->to, copy->from, copy->bytes);
  }
  self->copies.erase(self->copies.begin(), copy);
}

const char* run(const Launch* launch, const char* format, void (*thread)(const char*)) {
  static bool has_fibers = false;
  if (strcmp(format, launch->format)) return "arguments that do not match the kernel's parameters";
  if (launch->blocks < 1 || launch->threads % 32 || launch->threads > MOST_THREADS) return "an invalid grid";
  if (launch->shared_bytes > MOST_SHARED) return "too much shared memory";
  if (_setjmp(on_fault)) return has_fibers = false, fault;
  if (!has_fibers) make_fibers();
  has_fibers = true;
  memcpy(parameters, launch->parameters, launch->parameter_bytes);
  body = thread, blockDim.x = launch->threads, gridDim.x = launch->blocks;
  shared_end = shared_begin + launch->shared_bytes;
  allowed = {size_t(shared_begin), size_t(shared_end)};
  allowed.insert(allowed.end(), launch->ranges, launch->ranges + 2 * launch->range_count);
  for (blockIdx.x = 0; blockIdx.x < unsigned(launch->blocks); ++blockIdx.x) run_block(launch->threads / 32);
  return nullptr;
}
}  // namespace machine

#define HOOKS(SIZE)                                                                           \
  extern "C" void __asan_load##SIZE##_noabort(size_t address) { check(address, SIZE, SIZE); } \
  extern "C" void __asan_store##SIZE##_noabort(size_t address) { check(address, SIZE, SIZE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __asan_loadN_noabort(size_t address, size_t size) { check(address, size, 1); }
extern "C" void __asan_storeN_noabort(size_t address, size_t size) { check(address, size, 1); }
extern "C" void __asan_handle_no_return() {}
