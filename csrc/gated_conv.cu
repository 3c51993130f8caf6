// Fused bias, SiLU, depthwise 3x3 conv and SiLU gate. The input is read from DRAM once, and the
// output is written once.
//
// One output costs 6 bytes of traffic, 18 multiply-adds and 3 SiLUs, so instruction issue is nearly
// as tight a bound as memory. A warp therefore iterates over the rows of a strip of the image with
// its weights and two rows of partial sums in registers, and activates each input once. A lane has
// two channels of the value and the same two of the gate. Warps share no data, so there is no block
// barrier.
#include "gated_conv.cuh"

namespace optica {
namespace {

struct ForwardParams {
  const bf16 *x, *bias, *conv_weight, *conv_bias;
  bf16* out;
  int num_rows, num_columns, num_channels;
  const float *row_scales, *column_scales;  // only with SCALED: of each pixel, and of each channel
};

constexpr int NUM_WARPS = 4;
constexpr int CHANNELS_PER_WARP = 2 * WARP_SIZE;
constexpr int NUM_STAGES = 4;  // input rows in shared memory
constexpr int NUM_VECTORS = CHANNELS_PER_WARP / VECTOR_SIZE;

struct WarpSharedStorage {
  bf16 in[NUM_STAGES][STRIP_WIDTH + 2][2][CHANNELS_PER_WARP];  // the third axis is (value, gate)
  bf16 out[STRIP_WIDTH][CHANNELS_PER_WARP];
  alignas(16) float pixel_scales[STRIP_WIDTH + 2];  // only with SCALED: of the current input row
};

// Loads the filter of two adjacent channels, with the conv's output multiplied by `scale`.
DEVICE ConvFilter load_filter(const ForwardParams& params, int channel, float scale) {
  ConvFilter filter{load_pair(params.bias + channel) * 0.5f,
                    load_pair(params.conv_bias + channel) * scale};
  float weights[18];
#pragma unroll
  for (int i = 0; i < 18; i += 2) {
    const float2 pair = load_pair(params.conv_weight + channel * 9 + i);
    weights[i] = scale * pair.x;
    weights[i + 1] = scale * pair.y;
  }
#pragma unroll
  for (int i = 0; i < 9; i++) filter.weights[i / 3][i % 3] = {weights[i], weights[9 + i]};
  return filter;
}

template <bool SCALED>
__global__ void __launch_bounds__(NUM_WARPS* WARP_SIZE, 3) gated_conv_kernel(ForwardParams params) {
  const int warp = threadIdx.x / WARP_SIZE;
  const int lane = threadIdx.x % WARP_SIZE;
  const int first_channel = (blockIdx.x * NUM_WARPS + warp) * CHANNELS_PER_WARP;
  if (first_channel >= params.num_channels) return;
  const int first_column = blockIdx.y * STRIP_WIDTH;
  const int64_t first_pixel = int64_t{blockIdx.z} * params.num_rows * params.num_columns;
  WarpSharedStorage& shared = reinterpret_cast<WarpSharedStorage*>(get_shared_memory())[warp];

  // To and from global memory, a lane copies one vector of channels, not the pair that it computes.
  const int vector_channel = lane % NUM_VECTORS * VECTOR_SIZE;
  const bool is_vector_valid = first_channel + vector_channel < params.num_channels;
  auto is_in_image = [&](int column) { return unsigned(column) < unsigned(params.num_columns); };

  auto prefetch_row = [&](int row) {
    if (row < params.num_rows && is_vector_valid) {
      const int half = lane / NUM_VECTORS % 2;
      const bf16* const source =
          params.x + ((first_pixel + row * params.num_columns) * 2 + half) * params.num_channels +
          first_channel + vector_channel;
#pragma unroll
      for (int step = 0; step < (STRIP_WIDTH + 2) / 2; step++) {
        const int i = 2 * step + lane / (2 * NUM_VECTORS);
        const int column = first_column + i - 1;
        bf16* const destination = &shared.in[row % NUM_STAGES][i][half][vector_channel];
        if (is_in_image(column)) {
          copy_async(destination, source + column * 2 * params.num_channels, true);
        }
      }
    }
    commit_copies();
  };

  auto stage_output = [&](int i, float2 value, float2 half_gate) {
    reinterpret_cast<uint32_t*>(shared.out[i])[lane] = pack_bf16(
        float2{value.x * silu_from_half(half_gate.x), value.y * silu_from_half(half_gate.y)});
  };
  auto store_row = [&](int row) {
    __syncwarp();  // the row is in shared memory
#pragma unroll
    for (int step = 0; step < STRIP_WIDTH * NUM_VECTORS / WARP_SIZE; step++) {
      const int i = step * (WARP_SIZE / NUM_VECTORS) + lane / NUM_VECTORS;
      const int column = first_column + i;
      const int64_t pixel = first_pixel + row * params.num_columns + column;
      if (row >= 0 && is_vector_valid && is_in_image(column)) {
        store_words(params.out + pixel * params.num_channels + first_channel + vector_channel,
                    load_words(&shared.out[i][vector_channel]));
      }
    }
  };

  for (int row = 0; row < NUM_STAGES - 1; row++) prefetch_row(row);
  // Lanes past the last channel compute on uninitialized data, and their results are not stored.
  const int channel = min(first_channel + 2 * lane, params.num_channels - 2);
  const ConvFilter filters[2] = {load_filter(params, channel, 1.f),
                                 load_filter(params, params.num_channels + channel, 0.5f)};

  // Lane i loads the scale of the strip's input column i, one row ahead.
  auto load_pixel_scale = [&](int row) {
    const int column = first_column + lane - 1;
    const bool is_valid = lane < STRIP_WIDTH + 2 && row < params.num_rows && is_in_image(column);
    return is_valid ? params.row_scales[first_pixel + row * params.num_columns + column] : 0.f;
  };
  float next_pixel_scale = 0;
  float2 half_channel_scales[2] = {{0.5f, 0.5f}, {0.5f, 0.5f}};
  if constexpr (SCALED) {
    next_pixel_scale = load_pixel_scale(0);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float* const scales = params.column_scales + half * params.num_channels + channel;
      half_channel_scales[half] = *reinterpret_cast<const float2*>(scales) * 0.5f;
    }
  }

  // The padding must be zero after the activation. So the columns outside the image are set to
  // -bias once, and the main loop needs no mask. With SCALED it has a mask instead, because no bf16
  // value is exactly -bias after scaling.
  for (int i = 0; !SCALED && i < STRIP_WIDTH + 2; i++) {
    if (is_in_image(first_column + i - 1)) continue;
#pragma unroll
    for (int j = 0; j < 2 * NUM_STAGES; j++) {
      const float2 half_bias = filters[j % 2].half_bias;
      reinterpret_cast<uint32_t*>(shared.in[j / 2][i][j % 2])[lane] =
          pack_bf16(float2{-2 * half_bias.x, -2 * half_bias.y});
    }
  }

  ColumnSums sums[2][STRIP_WIDTH];
#pragma unroll
  for (int i = 0; i < 2 * STRIP_WIDTH; i++) {
    sums[i % 2][i / 2] = {filters[i % 2].conv_bias, filters[i % 2].conv_bias};
  }

  for (int row = 0; row < params.num_rows; row++) {
    if constexpr (SCALED) {
      if (lane < STRIP_WIDTH + 2) shared.pixel_scales[lane] = next_pixel_scale;
      next_pixel_scale = load_pixel_scale(row + 1);
    }
    wait_copies<NUM_STAGES - 2>();
    __syncwarp();  // this row is loaded, and every lane has finished the previous one
    prefetch_row(row + NUM_STAGES - 1);

    float2 inputs[2][STRIP_WIDTH + 2];
#pragma unroll
    for (int i = 0; i < STRIP_WIDTH + 2; i++) {
      float2 outputs[2];
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float2 x = load_pair(&shared.in[row % NUM_STAGES][i][half][2 * lane]);
        if constexpr (SCALED) x = x * shared.pixel_scales[i];
        const float2 half_x = x * half_channel_scales[half] + filters[half].half_bias;
        inputs[half][i] = {silu_from_half(half_x.x), silu_from_half(half_x.y)};
        if (SCALED && !is_in_image(first_column + i - 1)) inputs[half][i] = {0, 0};
        if (i >= 2) {
          outputs[half] = filters[half].advance_row(sums[half][i - 2], &inputs[half][i - 2]);
        }
      }
      if (i >= 2) stage_output(i - 2, outputs[0], outputs[1]);
    }
    store_row(row - 1);
  }

  // The last row has only padding below it, so its partial sums are complete.
  __syncwarp();
#pragma unroll
  for (int i = 0; i < STRIP_WIDTH; i++) {
    stage_output(i, sums[0][i].previous_row, sums[1][i].previous_row);
  }
  store_row(params.num_rows - 1);
}

template <bool SCALED>
void launch_forward(const ForwardParams& params, int num_images, void* stream) {
  const dim3 grid(ceil_div(params.num_channels, NUM_WARPS * CHANNELS_PER_WARP),
                  ceil_div(params.num_columns, STRIP_WIDTH), num_images);
  launch_kernel(gated_conv_kernel<SCALED>, grid, NUM_WARPS * WARP_SIZE,
                NUM_WARPS * sizeof(WarpSharedStorage), stream, params);
}

}  // namespace

void gated_conv(const bf16* x, const bf16* bias, const bf16* conv_weight, const bf16* conv_bias,
                bf16* out, int num_images, int grid_rows, int grid_columns, int num_channels,
                void* stream) {
  const ForwardParams params{x, bias, conv_weight, conv_bias, out, grid_rows, grid_columns,
                             num_channels};
  launch_forward<false>(params, num_images, stream);
}

void gated_conv_scaled(const float* row_scales, const float* column_scales, const bf16* x,
                       const bf16* bias, const bf16* conv_weight, const bf16* conv_bias, bf16* out,
                       int num_images, int grid_rows, int grid_columns, int num_channels,
                       void* stream) {
  const ForwardParams params{x, bias, conv_weight, conv_bias, out, grid_rows, grid_columns,
                             num_channels, row_scales, column_scales};
  launch_forward<true>(params, num_images, stream);
}

}  // namespace optica
