// Rows of halves, handled in chunks of eight. Inputs may lie anywhere; outputs are padded to whole, aligned chunks.
#pragma once

#include "hardware.cuh"

constexpr unsigned ALL_LANES = 0xffffffffu;

DEVICE size_t thread_number() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }

DEVICE int chunks_of(int width) { return (width + 7) >> 3; }

DEVICE bool is_aligned(const void* pointer, int bytes) { return reinterpret_cast<size_t>(pointer) % bytes == 0; }

// Zeros stand in for what lies beyond the `left` halves that remain of the row.
DEVICE void load_chunk(float (&x)[8], const half* from, int left) {
  if (left >= 8 && is_aligned(from, 4)) {
    const unsigned* at = reinterpret_cast<const unsigned*>(from);
    const uint4 all = is_aligned(from, 16) ? *reinterpret_cast<const uint4*>(from) : uint4{at[0], at[1], at[2], at[3]};
    const unsigned words[4] = {all.x, all.y, all.z, all.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack(words[i]);
      x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
    }
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = i < left ? __half2float(from[i]) : 0.f;
  }
}

DEVICE void store_chunk(half* to, const float (&x)[8]) {
  *reinterpret_cast<uint4*>(to) = uint4{pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
}

DEVICE float sum_over(int lanes, float x) {
  for (int distance = lanes >> 1; distance; distance >>= 1) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

struct Epilogue {
  const half* scale;  // null for no affine map
  const half* shift;
  bool normalise, gelu;
};

// LayerNorm or an affine map, GELU and a residual, by `lanes` adjacent threads. The whole warp must call it: threads
// without a row pass a width of 0. `x` may be `out`.
DEVICE void finish_row(const half* x, const half* residual, half* out, int width, int lanes, const Epilogue& epilogue) {
  const int first = 8 * (threadIdx.x & (lanes - 1)), step = 8 * lanes;
  float mean = 0.f, gain = 1.f, v[8];
  if (epilogue.normalise) {
    float sum = 0.f, squares = 0.f;
#pragma unroll 1
    for (int c = first; c < width; c += step) {
      load_chunk(v, x + c, width - c);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum += v[i];
    }
    mean = sum_over(lanes, sum) / max(width, 1);
#pragma unroll 1
    for (int c = first; c < width; c += step) {
      load_chunk(v, x + c, width - c);
#pragma unroll
      for (int i = 0; i < 8; ++i) squares += c + i < width ? (v[i] - mean) * (v[i] - mean) : 0.f;
    }
    gain = rsqrtf(sum_over(lanes, squares) / max(width, 1) + NORM_EPS);
  }
#pragma unroll 1
  for (int c = first; c < width; c += step) {
    load_chunk(v, x + c, width - c);
    if (epilogue.scale) {
      float scale[8], shift[8];
      load_chunk(scale, epilogue.scale + c, width - c);
      load_chunk(shift, epilogue.shift + c, width - c);
#pragma unroll
      for (int i = 0; i < 8; ++i) v[i] = (v[i] - mean) * gain * scale[i] + shift[i];
    }
    if (epilogue.gelu) {
#pragma unroll
      for (int i = 0; i < 8; ++i) v[i] *= 0.5f + 0.5f * erff(v[i] * 0.70710678f);
    }
    if (residual) {
      float added[8];
      load_chunk(added, residual + c, width - c);
#pragma unroll
      for (int i = 0; i < 8; ++i) v[i] += added[i];
    }
    store_chunk(out + c, v);
  }
}
