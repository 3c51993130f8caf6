// The functions that Python calls. Each void function launches one kernel.
//
// optica/ops guarantees that tensors are 16-byte aligned, and contiguous unless a stride is passed.
// Activations are (batch, slots, tokens, hidden_size). A slot is one temporal position of the
// packed sequence, with tokens = grid_rows x grid_columns. A segment is a run of consecutive slots
// that share one linear attention state. Element offsets are 64-bit, and token counts are 32-bit.
//
// `d_x` is the gradient of x. A gradient that is reduced over tokens is written as partial sums,
// one for each block or warp, which the caller adds. So no kernel needs an atomic, and all are
// deterministic.
//
// `token_stride` is the number of elements between consecutive tokens of q, k or v. It exceeds
// hidden_size if they are column slices of one GEMM's output.
//
// A kernel named `*_scaled` reads the output of an FP8 GEMM that applied no scales. It multiplies
// each element by its token's entry of `row_scales` and its channel's entry of `column_scales`.
#pragma once
#include <cstdint>

namespace optica {

struct bf16 {
  uint16_t bits;
};

struct fp8 {  // e4m3
  uint8_t bits;
};

// The shape of an activation that is split into heads and rotated by RoPE.
struct AttentionShape {
  int batch_size, num_slots, grid_rows, grid_columns, num_heads, head_dim;
};

// Linear attention splits the tokens of each head of each segment across `num_splits` blocks.
struct SplitConfig {
  int num_segments, num_splits;
};

// Writes the reciprocal of each token's RMS.
void rms_scales(const bf16* x, float* scales, int num_tokens, int hidden_size, int token_stride,
                float eps, void* stream);

// The same, from partial sums of squares. square_sums: (num_partial_sums, num_tokens).
void rms_scales_from_sums(const float* square_sums, float* scales, int num_tokens,
                          int num_partial_sums, int hidden_size, float eps, void* stream);

// Writes the `scales` of linear_state_scaled, (num_tokens, 2). The second is k's row scale divided
// by k's RMS, and the first is that times v's row scale.
void rms_scales_scaled(const bf16* k, const float* k_row_scales, const float* k_column_scales,
                       const float* v_row_scales, float* scales, int num_tokens, int hidden_size,
                       int token_stride, float eps, void* stream);

// Quantizes to FP8 with one scale for each token, so that x is approximately values x scales.
void quantize(const bf16* x, fp8* values, float* scales, int num_tokens, int hidden_size,
              void* stream);

// segment_table: (segments, 3), with the first slot, the length and the index into `history`.
// scales: (batch, slots x tokens). With `per_head_scales`, the `factors` of
// linear_queries_backward.
// partial_states: (batch, segments, splits, heads, head_dim + 1, head_dim).
void linear_state(const bf16* k, const bf16* v, const bf16* weight, const float* rope_table,
                  const int* segment_table, const float* scales, float* partial_states,
                  AttentionShape shape, SplitConfig split, int token_stride, bool per_head_scales,
                  float key_floor, void* stream);

// scales: the output of rms_scales_scaled.
void linear_state_scaled(const bf16* k, const bf16* v, const bf16* weight, const float* rope_table,
                         const int* segment_table, const float* scales,
                         const float* k_column_scales, const float* v_column_scales,
                         float* partial_states, AttentionShape shape, SplitConfig split,
                         int token_stride, float key_floor, void* stream);

// history: (batch, num_histories, heads, head_dim + 1, head_dim), or null.
// column_scales: those of an unscaled q, or null. Its row scales cancel in the division.
void linear_output(const bf16* q, const bf16* weight, const float* rope_table,
                   const int* segment_table, const float* column_scales, const float* states,
                   const float* history, bf16* out, AttentionShape shape, SplitConfig split,
                   int token_stride, int num_histories, float eps, void* stream);

// factors: (batch, heads, slots x tokens, 2).
// d_weight: (batch x segments x splits x 4, hidden_size).
void linear_queries_backward(const bf16* q, const bf16* d_out, const bf16* weight,
                             const float* rope_table, const int* segment_table, const float* states,
                             const float* history, bf16* d_q, float* factors, float* d_weight,
                             AttentionShape shape, SplitConfig split, int num_histories, float eps,
                             void* stream);

// dots: (batch, heads, slots x tokens).
void linear_values_backward(const bf16* k, const bf16* v, const bf16* weight,
                            const float* rope_table, const int* segment_table,
                            const float* d_states, const float* scales, bf16* d_v, float* dots,
                            AttentionShape shape, SplitConfig split, void* stream);

// dots: the output of linear_values_backward, summed over the heads.
void linear_keys_backward(const bf16* k, const bf16* v, const bf16* weight, const float* rope_table,
                          const int* segment_table, const float* d_states, const float* scales,
                          const float* dots, bf16* d_k, float* d_weight, AttentionShape shape,
                          SplitConfig split, void* stream);

// k_out and v_out have `out_batch_stride` elements between batch entries, so they can be views of
// the KV cache. v is copied only if v_out is not null.
void softmax_inputs(const bf16* q, const bf16* k, const bf16* v, const bf16* q_weight,
                    const bf16* k_weight, const float* rope_table, bf16* q_out, bf16* k_out,
                    bf16* v_out, int64_t out_batch_stride, AttentionShape shape, int token_stride,
                    float eps, void* stream);

// v_out must not be null.
void softmax_inputs_scaled(const float* q_row_scales, const float* q_column_scales,
                           const float* k_row_scales, const float* k_column_scales,
                           const float* v_row_scales, const float* v_column_scales, const bf16* q,
                           const bf16* k, const bf16* v, const bf16* q_weight, const bf16* k_weight,
                           const float* rope_table, bf16* q_out, bf16* k_out, bf16* v_out,
                           int64_t out_batch_stride, AttentionShape shape, int token_stride,
                           float eps, void* stream);

// x is either q or k. d_weight: (batch, splits, hidden_size).
void softmax_inputs_backward(const bf16* x, const bf16* d_out, const bf16* weight,
                             const float* rope_table, bf16* d_x, float* d_weight,
                             AttentionShape shape, int num_splits, float eps, void* stream);

// x: (images, grid_rows, grid_columns, 2 x channels).
// out: (images, grid_rows, grid_columns, channels).
void gated_conv(const bf16* x, const bf16* bias, const bf16* conv_weight, const bf16* conv_bias,
                bf16* out, int num_images, int grid_rows, int grid_columns, int num_channels,
                void* stream);

void gated_conv_scaled(const float* row_scales, const float* column_scales, const bf16* x,
                       const bf16* bias, const bf16* conv_weight, const bf16* conv_bias, bf16* out,
                       int num_images, int grid_rows, int grid_columns, int num_channels,
                       void* stream);

// d_weights: (image groups, strips of 8 columns, 11, 2 x channels). The 11 are the gradients of the
// nine conv weights, conv_bias and bias.
void gated_conv_backward(const bf16* x, const bf16* d_out, const bf16* bias,
                         const bf16* conv_weight, const bf16* conv_bias, bf16* d_x,
                         float* d_weights, int num_images, int grid_rows, int grid_columns,
                         int num_channels, int num_image_groups, void* stream);

// gate, shift, scale: (batch x slots, hidden_size), each with its own stride. A null `update` skips
// the residual add and x_out, a null `gate` means 1, and a null `shift` skips the LayerNorm. With
// `u_scales`, u_out is FP8.
void dual_branch_step(const bf16* x, const bf16* update, const float* gate, int64_t gate_stride,
                      const float* shift, int64_t shift_stride, const float* scale,
                      int64_t scale_stride, bf16* x_out, void* u_out, float* u_scales,
                      int batch_size, int num_slots, int tokens_per_slot, int hidden_size,
                      int fusion_target, int fusion_length, float eps, void* stream);

// x_out, d_u and d_x are used only with `scale`, and update and d_update only with `gate`. `scale`,
// `gate` and d_x_out may each be null.
// d_modulation: (batch, slots, splits, 3, hidden_size), for gate, shift and scale.
void dual_branch_backward(const bf16* x_out, const bf16* update, const bf16* d_x_out,
                          const bf16* d_u, const float* gate, int64_t gate_stride,
                          const float* scale, int64_t scale_stride, bf16* d_x, bf16* d_update,
                          float* d_modulation, int batch_size, int num_slots, int tokens_per_slot,
                          int hidden_size, int num_splits, float eps, void* stream);

// The occupancy of each kernel that takes `num_splits`: the number of its blocks that can be
// resident on one SM of the current device. These use no stream, so they are legal during CUDA
// graph capture.
int get_linear_state_occupancy(int head_dim, bool per_head_scales);
int get_linear_state_scaled_occupancy(int head_dim);
int get_linear_output_occupancy(int head_dim);
int get_linear_queries_backward_occupancy(int head_dim);
int get_linear_values_backward_occupancy(int head_dim);
int get_linear_keys_backward_occupancy(int head_dim);
int get_softmax_inputs_backward_occupancy(int hidden_size);
int get_dual_branch_backward_occupancy(int hidden_size);

}  // namespace optica
