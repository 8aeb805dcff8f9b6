// What the emulated hardware offers a kernel's thread.
#pragma once

#include <cstddef>

#ifdef __aarch64__
using half = __fp16;
#else
using half = _Float16;
#endif

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace machine {
char* shared();
void sync_block();
unsigned shuffle_xor(unsigned value, int distance);
unsigned ballot(bool vote);
void load_matrices(unsigned* out, const void* row, bool transposed);
void mma(float* c, const unsigned* a, const unsigned* b, int depth);
void copy_16(void* to, const void* from);
void copy_async(void* to, const void* from, int bytes, int size);
void commit();
void await(int pending);

struct Launch {
  const char *format, *parameters;
  const size_t* ranges;  // the begin and end of each tensor
  int parameter_bytes, range_count, blocks, threads, shared_bytes;
};
// Runs every thread of the grid. Returns the first fault, or null.
const char* run(const Launch* launch, const char* format, void (*thread)(const char* parameters));
}  // namespace machine
