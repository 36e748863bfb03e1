#pragma once

// One function for each way of storing a module. A module's own tensors tell which, since a
// checkpoint may mix them and leaves some modules unquantized.

#include <array>
#include <initializer_list>
#include <span>
#include <string_view>

#include "checkpoint/config.h"
#include "checkpoint/module.h"
#include "checkpoint/names.h"
#include "ops/convert.h"

namespace switchglu::importers {

/// Returns the tensor `name`, or an absent part. Refuses one that is empty.
Part find_part(const Weights& weights, std::string name);

/// Gate or up, in a matrix that holds both.
struct Half {
  int index;  ///< 0 for gate
  bool is_interleaved;

  [[nodiscard]] Rows rows(std::int64_t count) const {
    return is_interleaved ? Rows{count, index, 2} : Rows{count, index * count, 1};
  }
};

/// A module as its checkpoint has it.
struct Source {
  const Weights& weights;
  const Scheme& scheme;
  std::string_view name;
  /// If set, an importer converts only these rows. `import_half` cuts what needs no converting.
  std::optional<Half> half = {};

  /// Returns the rows to convert, of `weight`'s `count`.
  [[nodiscard]] Rows wanted_rows(const Part& weight, std::int64_t count) const;
  [[nodiscard]] Part find(std::string_view suffix) const;
  /// Returns the first of `suffixes` that the module has, or else the last.
  [[nodiscard]] std::string_view first_of(std::initializer_list<std::string_view> suffixes) const;
  /// Returns the name of the scales that lie beside a plain `weight`.
  [[nodiscard]] std::string_view scales_suffix() const {
    return first_of({"weight_scale_inv", "scale", "weight_scale"});
  }
  /// Refuses a tensor other than these, `bias`, and leftovers.
  void allow_only(std::string_view format, std::initializer_list<std::string_view> suffixes) const;
};

inline constexpr std::initializer_list<DType> kFloats{DType::kFloat32, DType::kFloat16,
                                                      DType::kBFloat16};
inline constexpr std::initializer_list<DType> kBytes{DType::kUInt8, DType::kInt8};
inline constexpr std::initializer_list<DType> kExponents{DType::kUInt8, DType::kE8M0};
inline constexpr std::initializer_list<DType> kWords{DType::kInt32, DType::kUInt32};

/// Refuses a part that is missing, or of another type or rank.
Part require(Part part, std::initializer_list<DType> dtypes, int rank);
/// Refuses a shape other than the one that `model` implies.
void check_shape(const Part& part, const Shape& expected, const Part& model);

/// Returns whether every byte of a part is `byte`, as it is for one that is absent.
bool is_filled_with(const Part& part, std::uint8_t byte);
/// Refuses zero points other than 0, which a symmetric scheme may have stored.
void check_symmetric(const Part& zero_points);

/// Copies a small tensor to the host, to be read there.
std::vector<std::byte> host_bytes(const Part& part);

inline const std::byte* bytes_of(const Part& part) {
  return static_cast<const std::byte*>(part->data);
}

/// Returns how many of `weight`'s `extent` rows or columns share each of the `count` scales along
/// them.
std::int64_t solve_block(std::int64_t extent, std::int64_t count, std::span<const int> declared,
                         const Part& scales, const Part& weight);

/// Returns the format of an importer's mode. Refuses bits or a group size that no codec has.
Format format_for(const Part& weight, std::string_view mode, int bits, std::int64_t group_size,
                  DType scale_type);

/// Returns the largest group size of the codecs that divides both a block of scales and a row.
int group_size_for(std::int64_t columns, std::int64_t block, const Part& scales);

/// Returns a part that `op` writes for each matrix, `matrix_stride` scales apart. `rows` is [rows]
/// or [matrices, rows].
Part convert_scales(const Part& scales, Shape rows, std::int64_t columns, ConvertScales op,
                    std::int64_t matrix_stride = 0);

/// Sets the scales and the format of a module of E4M3 codes. `weight` is [..., rows, columns], or
/// [..., columns, rows] if it `is_transposed`, and `scales` has one for each block, row or matrix.
void set_fp8_scales(Module& module, Part scales, const Part& weight, const Rows& rows,
                    bool is_transposed, const Scheme& scheme);

/// Returns whether a tensor's name shows that its module is quantized.
bool marks_quantized(const Weights& weights, std::string_view tensor);

/// Calls the importer that the module's tensors call for.
Module import_module(const Source& source);
/// Returns whether that is `from_mlx`, the only one that takes a whole stack.
bool has_mlx_layout(const Source& source);

/// Returns how many experts a module stacks.
std::int64_t count_stacked(const Source& stack);
/// Adds views of each expert's tensors to `to`, and returns their modules' names: `stack[0]` and
/// so on.
std::vector<std::string> unstack(const Source& stack, std::int64_t experts, Weights& to);
/// Imports gate or up from the module of one expert that holds both.
Module import_half(const Source& gate_up, const Half& half);

/// Returns gate, up and down, each a stack, from a layer whose fused `gate_up` is a tensor
/// rather than a module.
std::array<Module, 3> from_fused_gate_up(const Weights& weights, const FusedNames& names,
                                         const Config& config);

Module from_mlx(const Source& source);
Module from_gptq(const Source& source);
Module from_awq(const Source& source);
Module from_pack_quantized(const Source& source);
Module from_int8(const Source& source);
Module from_mxfp4(const Source& source);
Module from_nvfp4(const Source& source);
Module from_fp8(const Source& source);
Module from_ggml(const Source& source);
/// Reads ggml's own formats as `unpack` gives them.
Module from_named_scales(const Source& source);

/// Returns the name of the ggml type whose blocks the module has, or else nothing.
std::string_view ggml_suffix(const Source& source);
/// Returns the codec that the module's scales are named after, or else null.
const CodecInfo* named_codec(const Source& source);

/// Returns the inputs of a module on its own. MLX's shapes give only the product of the bits and
/// the group size, so those may have to be declared.
Columns solve_columns(const Module& module, const DeclaredFormat& declared);

/// Returns the one format in which the module has `columns` inputs. The shapes overrule declared
/// bits.
Format solve_format(const Module& module, const DeclaredFormat& declared, const Columns& columns);

}  // namespace switchglu::importers
