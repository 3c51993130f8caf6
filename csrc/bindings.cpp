// Python bindings of api.h. Pointers are passed as integers, so the module does not link against
// torch and works with any version of it. A struct of ints is passed as a tuple.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>
#include <type_traits>

#include "api.h"

namespace {

template <class T>
using FromPython = std::conditional_t<
    std::is_pointer_v<T>, uintptr_t,
    std::conditional_t<std::is_class_v<T>, std::array<int, sizeof(T) / sizeof(int)>, T>>;

template <class T>
T convert_argument(FromPython<T> value) {
  if constexpr (std::is_class_v<T>) {
    return std::apply([](auto... fields) { return T{fields...}; }, value);
  } else {
    return (T)value;
  }
}

template <class Result, class... Arguments>
auto wrap_for_python(Result (*function)(Arguments...)) {
  return [function](FromPython<Arguments>... values) {
    return function(convert_argument<Arguments>(values)...);
  };
}

}  // namespace

#define BIND(name) module.def(#name, wrap_for_python(optica::name))

PYBIND11_MODULE(_C, module) {
  module.attr("cuda_version") = OPTICA_CUDA_VERSION;
  BIND(rms_scales);
  BIND(rms_scales_from_sums);
  BIND(rms_scales_scaled);
  BIND(quantize);
  BIND(linear_state);
  BIND(linear_state_scaled);
  BIND(linear_output);
  BIND(linear_queries_backward);
  BIND(linear_values_backward);
  BIND(linear_keys_backward);
  BIND(softmax_inputs);
  BIND(softmax_inputs_scaled);
  BIND(softmax_inputs_backward);
  BIND(gated_conv);
  BIND(gated_conv_scaled);
  BIND(gated_conv_backward);
  BIND(dual_branch_step);
  BIND(dual_branch_backward);
  BIND(get_linear_state_occupancy);
  BIND(get_linear_state_scaled_occupancy);
  BIND(get_linear_output_occupancy);
  BIND(get_linear_queries_backward_occupancy);
  BIND(get_linear_values_backward_occupancy);
  BIND(get_linear_keys_backward_occupancy);
  BIND(get_softmax_inputs_backward_occupancy);
  BIND(get_dual_branch_backward_occupancy);
}
