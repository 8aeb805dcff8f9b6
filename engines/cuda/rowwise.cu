// The operations that are bound by memory: the epilogue alone, pooling, RoPE and neighbour maps.
#include "rope.cuh"
#include "rows.cuh"

DEVICE int row_of_thread(int lanes) { return blockIdx.x * (blockDim.x / lanes) + threadIdx.x / lanes; }

extern "C" __global__ void finish(const half* x, int x_stride, const half* scale, const half* shift, int gelu,
                                  const half* residual, int residual_stride, half* out, int rows, int width,
                                  int lanes) {
  const size_t row = row_of_thread(lanes);
  finish_row(x + row * x_stride, residual ? residual + row * residual_stride : nullptr,
             out + row * 8 * chunks_of(width), row < rows ? width : 0, lanes,
             Epilogue{scale, shift, scale != nullptr, gelu != 0});
}

extern "C" __global__ void pool(const half* table, int table_stride, const int* children, const half* scale,
                                const half* shift, int normalise, half* out, int rows, int width, int lanes) {
  const size_t row = row_of_thread(lanes);
  out += row * 8 * chunks_of(width);
  if (row < rows) {
    int child[8], last = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) child[i] = children[row * 8 + i], last = max(last, child[i]);
    for (int c = 8 * (threadIdx.x & (lanes - 1)); c < width; c += 8 * lanes) {
      float best[8], v[8];
      load_chunk(best, table + size_t(last) * table_stride + c, width - c);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (child[i] < 0 || child[i] == last) continue;
        load_chunk(v, table + size_t(child[i]) * table_stride + c, width - c);
#pragma unroll
        for (int j = 0; j < 8; ++j) best[j] = fmaxf(best[j], v[j]);
      }
      store_chunk(out + c, best);
    }
  }
  // Each thread reads back only the chunks that it wrote, but as another type, which the compiler might move ahead.
  __syncwarp();
  finish_row(out, nullptr, out, row < rows ? width : 0, lanes, Epilogue{scale, shift, normalise != 0, true});
}

// A thread for each pair of channels. `out` is contiguous.
extern "C" __global__ void rotate(const half* x, int x_stride, const half* rope, half* out, int rows, int heads,
                                  int head_pairs) {
  const size_t number = thread_number(), row = number / (heads * head_pairs);
  const int pair = number - row * (heads * head_pairs);
  if (row >= rows) return;
  reinterpret_cast<unsigned*>(out)[number] =
      turn(load_pair(x + row * x_stride, pair), load_pair(rope + row * 2 * head_pairs, pair % head_pairs));
}

// A thread for each tap. The tap's cell is a child of one of the 27 cells around the token's parent.
template <int SIZE>
DEVICE void find_neighbours(const int* around, const int* children, const long long* parent, const long long* octant,
                            int* out, int rows) {
  constexpr int TAPS = SIZE * SIZE * SIZE;
  const size_t number = thread_number(), row = number / TAPS;
  if (row >= rows) return;
  const int tap = number - row * TAPS, own = max(int(octant[row]), 0);
  // From the corner of the parent's 3x3x3 block, in this level's cells.
  const int x = 2 + (own >> 2) + tap / (SIZE * SIZE) - SIZE / 2;
  const int y = 2 + (own >> 1 & 1) + tap / SIZE % SIZE - SIZE / 2;
  const int z = 2 + (own & 1) + tap % SIZE - SIZE / 2;
  const int holder = around[size_t(max(int(parent[row]), 0)) * 27 + (x >> 1) * 9 + (y >> 1) * 3 + (z >> 1)];
  out[number] = holder < 0 ? -1 : children[size_t(holder) * 8 + (x & 1) * 4 + (y & 1) * 2 + (z & 1)];
}

#define NEIGHBOURS(NAME, SIZE)                                                                     \
  extern "C" __global__ void NAME(const int* around, const int* children, const long long* parent, \
                                  const long long* octant, int* out, int rows) {                   \
    find_neighbours<SIZE>(around, children, parent, octant, out, rows);                            \
  }
