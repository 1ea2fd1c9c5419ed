// y = softmax(scale * x) along each row of a bf16 matrix whose rows are a multiple of 8 long.
// An ordinary CUDA file: it builds with nvcc, and knows nothing of tunegen.
#include <cuda_bf16.h>

#include <cstdint>
#include <stdexcept>

struct alignas(16) Eight {
  __nv_bfloat16 values[8];
};

// Combines one value from each of a row's threads, and gives all of them the result.
template <int THREADS, class Combine>
__device__ float across_row(float value, float* per_warp, Combine combine) {
  for (int step = 16; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  if constexpr (THREADS > 32) {
    if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = per_warp[0];
    for (int warp = 1; warp < THREADS / 32; ++warp) value = combine(value, per_warp[warp]);
  }
  return value;
}

// A block has ROWS rows of THREADS threads. Each thread keeps up to LOADS * 8 values in registers, so x is read once.
template <int THREADS, int ROWS, int LOADS>
__global__ void __launch_bounds__(THREADS * ROWS)
softmax_rows(const __nv_bfloat16* __restrict__ x, __nv_bfloat16* __restrict__ y, int m, int n, float scale) {
  __shared__ float warp_tops[ROWS][THREADS / 32], warp_sums[ROWS][THREADS / 32];
  const int64_t row = int64_t(blockIdx.x) * ROWS + threadIdx.y;
  const int loads_in_row = row < m ? n / 8 : 0;

  // tunegen: load
  Eight loaded[LOADS];
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < LOADS; ++i, at += THREADS)
    if (at < loads_in_row) loaded[i] = reinterpret_cast<const Eight*>(x + row * n)[at];

  // tunegen: compute
  float values[LOADS * 8], top = -INFINITY, sum = 0;
#pragma unroll
  for (int i = 0; i < LOADS * 8; ++i) {
    const bool inside = threadIdx.x + i / 8 * THREADS < loads_in_row;
    values[i] = inside ? __fmul_rn(scale, __bfloat162float(loaded[i / 8].values[i % 8])) : -INFINITY;
    top = fmaxf(top, values[i]);
  }
  top = across_row<THREADS>(top, warp_tops[threadIdx.y], [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
  for (float& value : values) sum += value = __expf(value - top);
  sum = across_row<THREADS>(sum, warp_sums[threadIdx.y], [](float a, float b) { return a + b; });

  // tunegen: epilogue
  const float inverse = 1 / sum;
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < LOADS; ++i, at += THREADS) {
    Eight result;
#pragma unroll
    for (int j = 0; j < 8; ++j) result.values[j] = __float2bfloat16(values[i * 8 + j] * inverse);
    if (at < loads_in_row) reinterpret_cast<Eight*>(y + row * n)[at] = result;
  }
}

extern "C" void softmax(const __nv_bfloat16* x, __nv_bfloat16* y, int m, int n, float scale, cudaStream_t stream) {
  // The ladder, written by hand. An exported one takes the place of the rest of this function.
  if (n <= 1024)
    softmax_rows<32, 4, 4><<<(m + 3) / 4, dim3(32, 4), 0, stream>>>(x, y, m, n, scale);
  else if (n <= 16384)
    softmax_rows<256, 1, 8><<<m, 256, 0, stream>>>(x, y, m, n, scale);
  else
    throw std::invalid_argument("the rows are too long");
}
