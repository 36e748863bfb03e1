#pragma once

// A layer's weights in the unpacked layout, on any device. Importers produce them, and back ends
// repack them.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "formats/matrix.h"

namespace switchglu {

using MatrixMember = const std::byte* StoredMatrix::*;

/// One of a matrix's row-major arrays.
struct StoredPart {
  MatrixMember member;
  std::int64_t row_bytes;
};

/// Returns the codes, the scales and the offsets. Those that the format lacks have rows of 0 bytes.
std::array<StoredPart, 3> parts_of(const MatrixSpec& spec);

/// Returns memory that only the steps of loading may use. Neither taking nor freeing it waits for
/// the device.
std::shared_ptr<void> allocate_temporary(Device device, std::size_t bytes);

/// A matrix on `device`. It owns those of its arrays that are not the checkpoint's, and its copies
/// share them.
struct OwnedMatrix : StoredMatrix {
  Device device = {};
  std::vector<std::shared_ptr<void>> storage = {};

  /// The view lasts as long as this does.
  [[nodiscard]] const StoredMatrix& view() const { return *this; }

  /// Points `member` at new temporary memory, and returns that for writing.
  std::byte* allocate(MatrixMember member, std::int64_t bytes);
};

class Screening;

struct StoredProjection {
  MatrixSpec spec;
  std::function<OwnedMatrix(std::int64_t expert, Screening* screening)> reader;
  /// [experts, columns] if the spec is permuted: the input that each stored column multiplies.
  std::vector<std::int32_t> column_order = {};

  static StoredProjection of(const MatrixSpec& spec, std::vector<OwnedMatrix> matrices);

  /// Converts and validates one expert's matrix, anew in each call, so that a layer is never in
  /// memory twice. Several threads may call it at once. With a `screening` it only starts the
  /// checks of values, whose outcome the caller has to ask for.
  [[nodiscard]] OwnedMatrix read(std::int64_t expert, Screening* screening = nullptr) const {
    return reader(expert, screening);
  }

  /// Empty unless the spec is permuted.
  [[nodiscard]] std::span<const std::int32_t> order_of(std::int64_t expert) const;
};

/// Those of a layer's experts that share their formats. Most layers are one bank, but a quantizer
/// may leave an expert that its calibration never reached unquantized, or give some more bits.
struct StoredBank {
  StoredProjection gate, up, down;
  std::vector<std::int32_t> ids;  ///< each expert's number in the layer, ascending
};

struct StoredGlu {
  std::vector<StoredBank> banks;  ///< the largest first
  Activation activation;

  /// Returns a layer of one bank.
  static StoredGlu of(StoredProjection gate, StoredProjection up, StoredProjection down,
                      const Activation& activation);

  [[nodiscard]] GluSpec spec(std::size_t bank) const;
  [[nodiscard]] std::vector<GluSpec> specs() const;
  [[nodiscard]] std::int64_t experts() const;
  [[nodiscard]] std::int64_t hidden_size() const { return spec(0).hidden_size(); }
  [[nodiscard]] std::int64_t intermediate_size() const { return spec(0).intermediate_size(); }

  struct Place {
    const StoredBank* bank = nullptr;  ///< null if the layer has no such expert
    std::int64_t index = 0;
  };
  [[nodiscard]] Place find(std::int64_t expert) const;
};

}  // namespace switchglu
