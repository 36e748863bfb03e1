#pragma once

// What a device provides to the layers. They validate everything first, and split a long call into
// chunks, so a back end sees only sound arguments and a bounded number of tokens.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "backend/routing.h"
#include "formats/stored.h"
#include "switchglu/plan.h"

namespace switchglu {

// The operators' arguments, each in a header of its own.
struct Adding;
struct Attention;
struct ColumnGather;
struct Drawing;
struct Embedding;
struct Gather;
struct Gating;
struct GroupsToDequantize;
struct GroupsToQuantize;
struct IdMapping;
struct Linear;
struct Norm;
struct Ordering;
struct Penalties;
struct Rotation;
struct Selection;
struct Taking;
class Stream;
struct HostMatrix;

/// A chunk has at most this many pairs. Offsets into its rows still need 64 bits.
inline constexpr int kMaxChunkPairs = 1 << 15;

/// A projection in its device's own layout.
struct PackedMatrix {
  MatrixSpec spec;
  const std::byte* data = nullptr;
  /// `StoredProjection::column_order` on the device. The layers apply it, not the back ends.
  const std::int32_t* column_order = nullptr;
};

struct PackedGlu {
  PackedMatrix gate, up, down;
  Activation activation;

  [[nodiscard]] GluSpec spec() const { return {gate.spec, up.spec, down.spec, activation}; }
};

/// All that the choice of a kernel may depend on, besides the weights' shapes and formats.
struct Problem {
  int tokens = 0;  ///< in a chunk
  int top_k = 0;
  DType dtype = DType::kFloat32;
  Path path = Path::kFused;  ///< fused only where gate and up have the same format
  bool batch_invariant = false;
  std::optional<Isa> max_isa = {};
  /// Whether a kernel may dequantize the weights to `dtype`. See formats/scale_range.h.
  bool may_round_weights = true;
};

struct Kernel {
  int id = 0;  ///< the back end's own
  std::string_view name;
  std::string_view reason;
  /// Enough for this problem, and for the same one with fewer tokens or a narrower type.
  std::size_t workspace_bytes = 0;
};

/// One chunk of a call, with at least one token and at most its `Problem`'s.
struct Call {
  Path path = Path::kFused;
  Kernel kernel;
  DType dtype = DType::kFloat32;  ///< of x and y, which are aligned only to their elements
  const void* x = nullptr;
  /// Whether x has a row for each pair, not each token. A GLU's has if its gate is permuted.
  bool x_per_pair = false;
  const void* up_x = nullptr;  ///< up's rows where they differ from gate's, on the unfused path
  Routing routing;
  void* y = nullptr;  ///< a row for each token with scores, and for each pair without
  void* workspace = nullptr;
  void* stream = nullptr;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::shared_ptr<void> allocate(std::size_t bytes) const = 0;
  /// What could still be allocated.
  [[nodiscard]] virtual std::size_t free_bytes() const = 0;
  /// Also readies the operators that only a model has.
  [[nodiscard]] virtual std::unique_ptr<Stream> make_stream() const = 0;
  /// From host memory. It has finished when it returns.
  virtual void upload(void* to, const void* from, std::size_t bytes) const = 0;
  /// To host memory, after all the work that the device has been given.
  virtual void download(void* to, const void* from, std::size_t bytes) const = 0;

  [[nodiscard]] virtual std::size_t packed_bytes(const MatrixSpec& spec) const = 0;
  /// Repacks the experts from `first` on losslessly, into their part of the `packed_bytes` at
  /// `out`.
  virtual void pack(const MatrixSpec& spec, std::int64_t first, std::span<const HostMatrix> experts,
                    std::byte* out) const = 0;
  /// Restores what `pack` was given, with any learned biases as float32.
  [[nodiscard]] virtual HostMatrix unpack(const PackedMatrix& matrix,
                                          std::int64_t expert) const = 0;

  /// Pure: the same arguments give the same kernel.
  [[nodiscard]] virtual Kernel select(const GluSpec& spec, const Problem& problem) const = 0;
  [[nodiscard]] virtual Kernel select(const MatrixSpec& spec, const Problem& problem) const = 0;

  /// Each is also enough for fewer tokens.
  [[nodiscard]] virtual std::size_t workspace_bytes(const Attention& attention) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes(const Gather& gather) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes(const Linear& linear) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes(const Ordering& ordering) const = 0;

  // None of these allocates or waits for the device.
  virtual void run(const PackedGlu& weights, const Call& call) const = 0;
  virtual void run(const PackedMatrix& weights, const Call& call) const = 0;
  virtual void run(const Linear& linear) const = 0;
  virtual void run(const Gating& gating) const = 0;
  virtual void run(const Gather& gather) const = 0;
  virtual void run(const Selection& selection) const = 0;
  virtual void run(const Ordering& ordering) const = 0;
  virtual void run(const Taking& taking) const = 0;
  virtual void run(const Adding& adding) const = 0;
  virtual void run(const IdMapping& mapping) const = 0;
  virtual void run(const ColumnGather& gather) const = 0;
  virtual void run(const GroupsToQuantize& groups) const = 0;
  virtual void run(const GroupsToDequantize& groups) const = 0;
  virtual void run(const Embedding& embedding) const = 0;
  virtual void run(const Norm& norm) const = 0;
  virtual void run(const Rotation& rotation) const = 0;
  virtual void run(const Attention& attention) const = 0;
  virtual void run(const Penalties& penalties) const = 0;
  virtual void run(const Drawing& drawing) const = 0;
};

}  // namespace switchglu
