// The gated conv's gradients in one pass. Both activations and the conv's output are recomputed
// from the input.
//
// One pixel of a (value, gate) pair costs 10 bytes of traffic and 54 multiply-adds, so this is
// bound by instruction issue rather than by memory. As in the forward kernel, a warp iterates over
// the rows of a strip of the image with no block barrier. A lane has one channel of the value (.x)
// and the same channel of the gate (.y). Reading input row r completes row r - 1 of the conv's
// output, and with it the gradient of input row r - 2.
#include "gated_conv.cuh"

namespace optica {
namespace {

struct BackwardParams {
  const bf16 *x, *d_out, *bias, *conv_weight, *conv_bias;
  bf16* d_x;
  float* d_weights;
  int num_images, num_rows, num_columns, num_channels;
};

constexpr int NUM_WARPS = 4;
constexpr int PREFETCH_ROWS = 3;
constexpr int NUM_STAGES = PREFETCH_ROWS + 3;
constexpr int NUM_VECTORS = WARP_SIZE / VECTOR_SIZE;
constexpr int WEIGHTS_PER_CHANNEL = 11;  // nine conv weights, conv_bias and bias

// Input row r, which its gradient later overwrites, and row r - 1 of the output's gradient. Outside
// the image, x is -bias and d_out is zero.
struct Stage {
  bf16 d_out[STRIP_WIDTH + 2][WARP_SIZE];  // first, because its last ldmatrix reads past its end
  bf16 x[STRIP_WIDTH + 4][2][WARP_SIZE];
};

DEVICE float upcast_to_float(bf16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }

// SiLU(2 h), and its derivative with respect to h.
struct SiluResult {
  float value, derivative_minus_one;

  DEVICE float backward(float grad) const { return grad * derivative_minus_one + grad; }
};

DEVICE SiluResult compute_silu_with_derivative(float h) {
  const float tanh_h = fast_tanh(h);
  const float value = h * tanh_h + h;
  return {value, value * (1 - tanh_h) + tanh_h};
}

// The conv's weights are halved. That makes the gate's output the h of SiluResult, and cancels the
// factor 2 in each SiluResult::backward.
DEVICE ConvFilter load_filter(const BackwardParams& params, int channel) {
  auto load_value_and_gate = [&](const bf16* weights, int stride, int i) {
    return float2{upcast_to_float(weights[channel * stride + i]),
                  upcast_to_float(weights[(params.num_channels + channel) * stride + i])};
  };
  ConvFilter filter{load_value_and_gate(params.bias, 1, 0) * 0.5f,
                    load_value_and_gate(params.conv_bias, 1, 0) * 0.5f};
#pragma unroll
  for (int i = 0; i < 9; i++) {
    filter.weights[i / 3][i % 3] = load_value_and_gate(params.conv_weight, 9, i) * 0.5f;
  }
  return filter;
}

// Returns this lane's index into its warp's channels, in the layout of a transposed ldmatrix.
DEVICE int get_lane_channel() {
  return threadIdx.x % NUM_VECTORS * VECTOR_SIZE + threadIdx.x % WARP_SIZE / NUM_VECTORS;
}

// Loads N pairs of rows of 32 channels. A lane receives its channel of each pair, as .x and .y.
template <int N>
DEVICE void load_pairs(float2 (&pairs)[N], const bf16* rows) {
  const unsigned lane = threadIdx.x % WARP_SIZE;
  const bf16* const lane_row =
      rows + (lane / 8 * 2 + lane % 2) * WARP_SIZE + lane % 8 / 2 * VECTOR_SIZE;
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    uint32_t words[4];
    load_matrices_transposed(words, lane_row + 2 * i * WARP_SIZE);
#pragma unroll
    for (int j = 0; j < 4 && i + j < N; j++) pairs[i + j] = unpack_bf16(words[j]);
  }
}

// Computes d_x for this warp's strip of one image, and accumulates into `d_weights`.
DEVICE void process_strip(const BackwardParams& params, const ConvFilter& filter, int image,
                          int first_channel, Stage* stages,
                          float2 (&d_weights)[WEIGHTS_PER_CHANNEL]) {
  const int lane = threadIdx.x % WARP_SIZE;
  const int first_column = blockIdx.y * STRIP_WIDTH;
  const int lane_channel = get_lane_channel();

  // To and from global memory, a lane copies one vector of channels, not the channel that it
  // computes: of x in every fourth column, and of d_out in every eighth. A lane whose vector is
  // past the last channel has no valid columns.
  const int vector_channel = lane % NUM_VECTORS * VECTOR_SIZE;
  const int half = lane / NUM_VECTORS % 2;
  const int x_column = lane / (2 * NUM_VECTORS);
  const int d_out_column = lane / NUM_VECTORS;
  const int channel = min(first_channel + vector_channel, params.num_channels - VECTOR_SIZE);
  const unsigned valid_columns = channel == first_channel + vector_channel ? params.num_columns : 0;
  auto is_valid = [&](int row, int i) {
    return unsigned(row) < unsigned(params.num_rows) && unsigned(first_column + i) < valid_columns;
  };
  // The pointers x, d_out and d_x are at the next row to load or store.
  const int64_t first_pixel = int64_t{image} * params.num_rows * params.num_columns + first_column;
  const int64_t x_start = ((first_pixel + x_column) * 2 + half) * params.num_channels + channel;
  const int pitch = params.num_columns * params.num_channels;
  const bf16* x = params.x + x_start - 4 * params.num_channels;
  const bf16* d_out =
      params.d_out + (first_pixel + d_out_column - 1) * params.num_channels + channel - pitch;
  bf16* d_x = params.d_x + x_start;

  // The padding must be zero after the activation, so it is -bias.
  const uint4 bias = load_words(params.bias + half * params.num_channels + channel);
  constexpr uint32_t SIGN_BITS = 0x80008000;
  const uint4 padding = {bias.x ^ SIGN_BITS, bias.y ^ SIGN_BITS, bias.z ^ SIGN_BITS,
                         bias.w ^ SIGN_BITS};

  auto prefetch_row = [&](unsigned row) {
    Stage& stage = stages[row % NUM_STAGES];
#pragma unroll
    for (int i = 0; i < STRIP_WIDTH + 4; i += 4) {
      if (!is_valid(row, x_column + i - 2)) {
        store_words(stage.x[i][0] + lane * VECTOR_SIZE, padding);
      }
    }
#pragma unroll
    for (int i = 0; i < STRIP_WIDTH + 4; i += 4) {
      if (!is_valid(row, x_column + i - 2)) continue;
      copy_async(stage.x[i][0] + lane * VECTOR_SIZE, x + i * 2 * params.num_channels, true);
    }
#pragma unroll
    for (int i = 0; i < STRIP_WIDTH + 2; i += 8) {
      if (d_out_column + i >= STRIP_WIDTH + 2) continue;
      copy_async(stage.d_out[i] + lane * VECTOR_SIZE, d_out + i * params.num_channels,
                 is_valid(row - 1, d_out_column + i - 1));
    }
    commit_copies();
    x += 2 * pitch;
    d_out += pitch;
  };

  ColumnSums sums[STRIP_WIDTH + 2];
  for (ColumnSums& column_sums : sums) column_sums = {filter.conv_bias, filter.conv_bias};
  // The gradient of the conv's output at rows r - 1, r - 2 and r - 3.
  float2 d_conv[3][STRIP_WIDTH + 2] = {};

  for (int row = 0; row < PREFETCH_ROWS; row++) prefetch_row(row);
  for (unsigned row = 0; row < params.num_rows + 2; row++) {
    wait_copies<PREFETCH_ROWS - 1>();
    __syncwarp();  // this row is loaded, and the oldest row is stored
    prefetch_row(row + PREFETCH_ROWS);

    const Stage& input_stage = stages[row % NUM_STAGES];
    float2 inputs[STRIP_WIDTH + 4];
    float2 d_out_pairs[STRIP_WIDTH / 2 + 1];
    load_pairs(inputs, input_stage.x[0][0]);
    load_pairs(d_out_pairs, input_stage.d_out[0]);
#pragma unroll
    for (float2& input : inputs) {
      const float2 half_x = input * 0.5f + filter.half_bias;
      input = {silu_from_half(half_x.x), silu_from_half(half_x.y)};
    }
#pragma unroll
    for (int i = 0; i < STRIP_WIDTH + 2; i++) {
      const float2 conv_output = filter.advance_row(sums[i], &inputs[i]);
      const SiluResult gate = compute_silu_with_derivative(conv_output.y);
      const float grad = i % 2 ? d_out_pairs[i / 2].y : d_out_pairs[i / 2].x;
      d_conv[2][i] = d_conv[1][i];
      d_conv[1][i] = d_conv[0][i];
      d_conv[0][i] = {gate.value * grad, gate.backward(conv_output.x * grad)};
    }
    if (row < 2) continue;

    Stage& output_stage = stages[(row - 2) % NUM_STAGES];
    float2 output_row_x[STRIP_WIDTH];
    load_pairs(output_row_x, output_stage.x[2][0]);
#pragma unroll
    for (int i = 0; i < STRIP_WIDTH; i++) {
      const float2 half_x = output_row_x[i] * 0.5f + filter.half_bias;
      const SiluResult value = compute_silu_with_derivative(half_x.x);
      const SiluResult gate = compute_silu_with_derivative(half_x.y);
      float2 grad = {};
#pragma unroll
      for (int k = 0; k < 9; k++) {
        // The gradient of the conv output that reads this input through weight k.
        const float2 d_consumer = d_conv[k / 3][i + 2 - k % 3];
        grad = grad + filter.weights[k / 3][k % 3] * d_consumer;
        d_weights[k] = d_weights[k] + float2{value.value, gate.value} * d_consumer;
      }
      grad = {value.backward(grad.x), gate.backward(grad.y)};
      d_weights[9] = d_weights[9] + d_conv[1][i + 1];
      if (first_column + i < params.num_columns) d_weights[10] = d_weights[10] + grad;
      output_stage.x[i + 2][0][lane_channel].bits = pack_bf16(float2{grad.x});
      output_stage.x[i + 2][1][lane_channel].bits = pack_bf16(float2{grad.y});
    }
    __syncwarp();  // the gradients are in output_stage
#pragma unroll
    for (int i = 0; i < STRIP_WIDTH; i += 4) {
      const uint4 words = load_words(output_stage.x[i + 2][0] + lane * VECTOR_SIZE);
      if (first_column + x_column + i < valid_columns) {
        store_words(d_x + i * 2 * params.num_channels, words);
      }
    }
    d_x += 2 * pitch;
  }
  wait_copies<0>();  // the zero-fill copies past the last row
  __syncwarp();      // the next image reuses the stages
}

// A warp processes every gridDim.z-th image, which reduces the number of partial sums in d_weights.
__global__ void __launch_bounds__(NUM_WARPS* WARP_SIZE, 2) backward_kernel(BackwardParams params) {
  const int warp = threadIdx.x / WARP_SIZE;
  const int first_channel = (blockIdx.x * NUM_WARPS + warp) * WARP_SIZE;
  if (first_channel >= params.num_channels) return;
  const int channel = first_channel + get_lane_channel();
  const ConvFilter filter = load_filter(params, min(channel, params.num_channels - 1));
  Stage* const stages = reinterpret_cast<Stage*>(get_shared_memory()) + warp * NUM_STAGES;

  float2 d_weights[WEIGHTS_PER_CHANNEL] = {};
  for (int image = blockIdx.z; image < params.num_images; image += gridDim.z) {
    process_strip(params, filter, image, first_channel, stages, d_weights);
  }
  if (channel >= params.num_channels) return;
  const int64_t partial_index = blockIdx.z * gridDim.y + blockIdx.y;
#pragma unroll
  for (int i = 0; i < WEIGHTS_PER_CHANNEL; i++) {
    float* const out = params.d_weights +
                       (partial_index * WEIGHTS_PER_CHANNEL + i) * 2 * params.num_channels +
                       channel;
    out[0] = d_weights[i].x;
    out[params.num_channels] = d_weights[i].y;
  }
}

}  // namespace

void gated_conv_backward(const bf16* x, const bf16* d_out, const bf16* bias,
                         const bf16* conv_weight, const bf16* conv_bias, bf16* d_x,
                         float* d_weights, int num_images, int grid_rows, int grid_columns,
                         int num_channels, int num_image_groups, void* stream) {
  const dim3 grid(ceil_div(num_channels, NUM_WARPS * WARP_SIZE),
                  ceil_div(grid_columns, STRIP_WIDTH), num_image_groups);
  const BackwardParams params{x, d_out, bias, conv_weight, conv_bias, d_x, d_weights, num_images,
                              grid_rows, grid_columns, num_channels};
  launch_kernel(backward_kernel, grid, NUM_WARPS * WARP_SIZE,
                NUM_WARPS * NUM_STAGES * sizeof(Stage), stream, params);
}

}  // namespace optica
