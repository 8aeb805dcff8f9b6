// Stands in for CUDA's built-ins and for hardware.cuh, so that g++ compiles the kernels' own sources.
#define SPACECACHE_HARDWARE

#include <math.h>
#include <string.h>

#include <tuple>

#include "machine.h"

#define DEVICE inline
#define __global__
#define __launch_bounds__(...)

// g++ would split these accesses into words, and their alignment would go unchecked.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
  uint4(unsigned x, unsigned y, unsigned z, unsigned w) : x(x), y(y), z(z), w(w) {}
  uint4(const uint4& from) { *this = from; }
  void operator=(const uint4& from) { machine::copy_16(this, &from); }
};
struct float2 {
  float x, y;
};

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __half2float(half x) { return x; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline void __syncthreads() { machine::sync_block(); }
inline void __syncwarp() { machine::ballot(true); }
inline unsigned __ballot_sync(unsigned, bool vote) { return machine::ballot(vote); }
template <class Word>
Word __shfl_xor_sync(unsigned, Word x, int distance) {
  return __builtin_bit_cast(Word, machine::shuffle_xor(__builtin_bit_cast(unsigned, x), distance));
}

inline char* shared_memory() { return machine::shared(); }
template <int SIZE>
void copy_async(void* to, const void* from, int bytes) {
  machine::copy_async(to, from, bytes, SIZE);
}
inline void stream_async(void* to, const void* from, int bytes) { machine::copy_async(to, from, bytes, 16); }
inline void commit_copies() { machine::commit(); }
template <int PENDING>
void await_copies() {
  machine::await(PENDING);
}
inline void load_matrices(unsigned (&m)[4], const half* row) { machine::load_matrices(m, row, false); }
inline void load_matrices_transposed(unsigned (&m)[4], const half* row) { machine::load_matrices(m, row, true); }
inline void mma_k16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const unsigned b[] = {b0, b1};
  machine::mma(c, a, b, 16);
}
inline void mma_k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
  const unsigned a[] = {a0, a1};
  machine::mma(c, a, &b, 8);
}
inline float power_of_two(float x) { return exp2f(x); }
inline unsigned pack(float first, float second) {
  const unsigned low = __builtin_bit_cast(unsigned short, half(first));
  return low | unsigned(__builtin_bit_cast(unsigned short, half(second))) << 16;
}
inline float2 unpack(unsigned word) {
  return {__builtin_bit_cast(half, (unsigned short)word), __builtin_bit_cast(half, (unsigned short)(word >> 16))};
}

template <class Parameter>
Parameter next_parameter(const char* buffer, size_t& at) {
  Parameter value;
  at += -at % sizeof value;
  memcpy(&value, buffer + at, sizeof value);
  at += sizeof value;
  return value;
}

// Takes a kernel's parameters from one buffer, as the driver does, after checking their kinds.
template <class... Parameter>
const char* launch(void (*kernel)(Parameter...), const machine::Launch* launch) {
  static void (*function)(Parameter...);
  static const char kinds[] = {(std::is_pointer_v<Parameter> ? 'P' : std::is_same_v<Parameter, int> ? 'i' : '?')..., 0};
  function = kernel;
  return machine::run(launch, kinds, [](const char* buffer) {
    size_t at = 0;
    std::apply(function, std::tuple<Parameter...>{next_parameter<Parameter>(buffer, at)...});
  });
}
