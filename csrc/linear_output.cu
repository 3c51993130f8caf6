// Linear attention's output. relu(q) is rotated, multiplied by the sum of its segment's state and
// the history's, and divided by the dot product of the unrotated relu(q) with the key sum.
//
// At head_dim 112 this is 56 FLOP for each byte of q and the output. The denominator stays in fp32.
#include "linear_state_gemm.cuh"

namespace optica {
namespace {

struct OutputParams {
  StateGemmParams gemm;
  float eps;
};

constexpr int NUM_WARPS = 6;  // two blocks of 8 would leave too few registers at head_dim 112

template <int D>
__global__ void __launch_bounds__(NUM_WARPS* WARP_SIZE, 2) output_kernel(OutputParams params) {
  for_each_tile<D, NUM_WARPS, 1>(params.gemm, [&](const WarpTile<D>& tile, Accumulator<D>& out) {
    float denominator[2] = {};
    tile.multiply_state_by_x(out, denominator);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float scale = __fdividef(1.f, warp_reduce<4>(denominator[half]) + params.eps);
#pragma unroll
      for (int j = 0; j < tile.NUM_VECTORS; j++) {
        out.set_pair(j, half, out.get_pair(j, half) * scale);
      }
    }
  });
}

KernelConfig<OutputParams> get_config(int head_dim) {
  return dispatch_head_dim(head_dim, [](auto constant) -> KernelConfig<OutputParams> {
    constexpr int D = decltype(constant)::value;
    return {output_kernel<D>, NUM_WARPS * WARP_SIZE, sizeof(GemmSharedStorage<D, NUM_WARPS, 1>)};
  });
}

}  // namespace

void linear_output(const bf16* q, const bf16* weight, const float* rope_table,
                   const int* segment_table, const float* column_scales, const float* states,
                   const float* history, bf16* out, AttentionShape shape, SplitConfig split,
                   int token_stride, int num_histories, float eps, void* stream) {
  StateGemmParams gemm = make_gemm_params(q, nullptr, weight, rope_table, segment_table, states,
                                          history, out, shape, split, num_histories);
  gemm.input_stride = token_stride;
  gemm.column_scales = column_scales;
  get_config(shape.head_dim).launch_grid(make_grid(shape, split), stream, {gemm, eps});
}

int get_linear_output_occupancy(int head_dim) { return get_config(head_dim).get_occupancy(); }

}  // namespace optica
