// The voxels of pixels or points, exactly as engines/cells.py finds them.
#include "rows.cuh"

constexpr int HIGHEST = 0x7fffffff;

// Every thread of the block must call it, and gets the answer.
DEVICE int lowest_in_block(int x) {
  int* const by_warp = reinterpret_cast<int*>(shared_memory());
  for (int distance = 16; distance; distance >>= 1) x = min(x, __shfl_xor_sync(ALL_LANES, x, distance));
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = x;
  __syncthreads();
  for (int warp = 0; warp < blockDim.x / 32; ++warp) x = min(x, by_warp[warp]);
  __syncthreads();
  return x;
}

// A 16-bit number's bits, three places apart.
DEVICE long long spread(long long x) {
  x = (x | x << 16) & 0xff0000ff;
  x = (x | x << 8) & 0xf00f00f00f;
  x = (x | x << 4) & 0xc30c30c30c3;
  return (x | x << 2) & 0x249249249249;
}

// `locate(i, point)` says whether point i is valid. The corner depends on all points, so this runs twice: without
// `codes` it only fills `lowest` (3, blocks). Locating a point again is cheaper than storing it.
template <class Locate>
DEVICE void find_cells(Locate locate, int count, int stride, int* lowest, int* cells, int* corner, long long* codes) {
  const int threads = gridDim.x * blockDim.x;
  int low[3] = {HIGHEST, HIGHEST, HIGHEST};
  float point[3];
  if (!codes) {
    for (int i = thread_number(); i < count; i += threads) {
      const bool is_valid = locate(i, point);
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) low[axis] = min(low[axis], is_valid ? int(floorf(point[axis])) : REACH);
    }
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      low[axis] = lowest_in_block(low[axis]);
      if (threadIdx.x == 0) lowest[axis * gridDim.x + blockIdx.x] = low[axis];
    }
    return;
  }
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    low[axis] = lowest_in_block(threadIdx.x < gridDim.x ? lowest[axis * gridDim.x + threadIdx.x] : HIGHEST) & -stride;
    if (thread_number() == 0) corner[axis] = low[axis];
  }
  for (int i = thread_number(); i < count; i += threads) {
    const bool is_valid = locate(i, point);
    long long code = 0;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const int cell = is_valid ? int(floorf(point[axis])) - low[axis] : 0;
      cells[size_t(axis) * count + i] = cell;
      code = 2 * code + spread(cell);
    }
    codes[i] = code + is_valid;
  }
}

extern "C" __global__ void pixel_cells(const float* depth, const float* rays, const float* offset, int height,
                                       int width, int count, int stride, int* lowest, int* cells, int* corner,
                                       long long* codes) {
  const int pitch = height + width;
  float longest = 0.f;
  for (int i = threadIdx.x; i < 3 * pitch; i += blockDim.x) longest = fmaxf(longest, fabsf(rays[i]));
  longest = __int_as_float(-lowest_in_block(-__float_as_int(longest)));  // positive floats order as their bits do
  const float farthest = 1.f / (2.f * longest) * REACH, origin[3] = {offset[0], offset[1], offset[2]};
  auto locate = [&](int i, float (&point)[3]) {
    const int v = i / width, u = i - v * width;
    const float z = depth[i];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      // A fused multiply-add would round differently, and move some points to the next cell.
      point[axis] = __fmul_rn(rays[axis * pitch + v] + rays[axis * pitch + height + u], z) + origin[axis];
    }
    return z > 0.f && z < farthest;
  };
  find_cells(locate, count, stride, lowest, cells, corner, codes);
}

extern "C" __global__ void point_cells(const float* points, const unsigned char* valid, int count, int stride,
                                       int* lowest, int* cells, int* corner, long long* codes) {
  auto locate = [&](int i, float (&point)[3]) {
    bool is_valid = valid[i];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      point[axis] = points[size_t(axis) * count + i];
      is_valid &= fabsf(point[axis]) < REACH;
    }
    return is_valid;
  };
  find_cells(locate, count, stride, lowest, cells, corner, codes);
}
