// A depth image's normals, a thread for each. engines/normals.py explains the method.
#include "rows.cuh"

// Inverse depth above the centre's, in units of the noise, over samples (v, u) counted from the centre.
struct Plane {
  float per_v, per_u, offset;
  DEVICE float at(int v, int u) const { return per_v * v + per_u * u + offset; }
};

DEVICE float square(float x) { return x * x; }

// The least-squares plane through the 3x3 samples around (v, u), and the sum of their squared distances from it.
template <int SIZE>
DEVICE float fit_nine(Plane& plane, const float (&rise)[SIZE][SIZE], int v, int u) {
  float along_v = 0.f, along_u = 0.f, sum = 0.f, roughness = 0.f;
#pragma unroll
  for (int i = 0; i < 9; ++i) {
    const int dv = i / 3 - 1, du = i % 3 - 1;
    const float sample = rise[SIZE / 2 + v + dv][SIZE / 2 + u + du];
    along_v += dv * sample, along_u += du * sample, sum += sample;
  }
  plane = {along_v / 6, along_u / 6, sum / 9 - (along_v * v + along_u * u) / 6};
#pragma unroll
  for (int i = 0; i < 9; ++i) {
    const int dv = i / 3 - 1, du = i % 3 - 1;
    roughness += square(rise[SIZE / 2 + v + dv][SIZE / 2 + u + du] - plane.at(v + dv, u + du));
  }
  return roughness;
}

DEVICE Plane flattest_quadrant(const float (&rise)[5][5]) {
  Plane planes[4], sum{};
  float roughness[4], least = INFINITY, total = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    roughness[i] = fit_nine(planes[i], rise, i / 2 * 2 - 1, i % 2 * 2 - 1);
    least = fminf(least, roughness[i]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float share = square(square((least + 1) / (roughness[i] + 1)));
    sum.per_v += share * planes[i].per_v, sum.per_u += share * planes[i].per_u, sum.offset += share * planes[i].offset;
    total += share;
  }
  return least < 40 ? Plane{sum.per_v / total, sum.per_u / total, sum.offset / total} : Plane{};
}

// The plane through the samples that agree with `plane`.
DEVICE Plane refit(const Plane& plane, const float (&rise)[5][5]) {
  float vv = 0.f, uu = 0.f, vu = 0.f, sum_v = 0.f, sum_u = 0.f, total = 0.f, along_v = 0.f, along_u = 0.f, sum = 0.f;
#pragma unroll
  for (int i = 0; i < 25; ++i) {
    const int v = i / 5 - 2, u = i % 5 - 2;
    const float sample = rise[v + 2][u + 2], weight = 1 / square(square(sample - plane.at(v, u)) + 1);
    vv += v * v * weight, uu += u * u * weight, vu += v * u * weight;
    sum_v += v * weight, sum_u += u * weight, total += weight;
    along_v += v * (weight * sample), along_u += u * (weight * sample), sum += weight * sample;
  }
  total += 1e-6f;
  const float mean_v = sum_v / total, mean_u = sum_u / total, mean = sum / total;
  vv = vv - sum_v * mean_v + 0.01f, uu = uu - sum_u * mean_u + 0.01f, vu -= sum_v * mean_u;
  along_v -= sum_v * mean, along_u -= sum_u * mean;
  const float determinant = vv * uu - vu * vu;
  const float per_v = (uu * along_v - vu * along_u) / determinant, per_u = (vv * along_u - vu * along_v) / determinant;
  return {per_v, per_u, mean - per_v * mean_v - per_u * mean_u};
}

extern "C" __global__ void depth_normals(const long long* pixels, const float* depth, int height, int width,
                                         const float* camera, int step, float* out, int count) {
  const size_t number = thread_number();
  if (number >= count) return;
  const int pixel = max(int(pixels[number]), 0), v = pixel / width, u = pixel - v * width;
  auto inverse = [&](int down, int right) {
    const int row = v + down * step, column = u + right * step;
    const float z = row >= 0 && row < height && column >= 0 && column < width ? depth[row * width + column] : 0.f;
    return z > 0.f ? 1 / z : -1.f;
  };
  const float centre = inverse(0, 0);
  auto rise_at = [&](int down, int right) { return (inverse(down, right) - centre) * (1 / NOISE); };
  float rise[5][5], ring[3][3];
#pragma unroll
  for (int i = 0; i < 25; ++i) rise[i / 5][i % 5] = rise_at(i / 5 - 2, i % 5 - 2);
  Plane plane = refit(refit(flattest_quadrant(rise), rise), rise), wide;
#pragma unroll
  for (int i = 0; i < 9; ++i) ring[i / 3][i % 3] = rise_at(RING * (i / 3 - 1), RING * (i % 3 - 1));
  ring[1][1] = plane.offset;
  // A plane leaves nine samples six degrees of freedom.
  if (fit_nine(wide, ring, 0, 0) / 6 < square(FLAT / NOISE))
    plane = {wide.per_v / RING, wide.per_u / RING, wide.offset};

  const float per_u = plane.per_u * (NOISE / step), per_v = plane.per_v * (NOISE / step);
  const float x = per_u * camera[0], y = per_v * camera[1];
  const float z = centre + plane.offset * NOISE - per_u * (u - camera[2]) - per_v * (v - camera[3]);
  const float length = fmaxf(sqrtf(x * x + y * y + z * z), 1e-12f);
  out[3 * number] = -x / length, out[3 * number + 1] = -y / length, out[3 * number + 2] = -z / length;
}
