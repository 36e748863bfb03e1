#include "formats/stored_layer.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace switchglu {

std::array<StoredPart, 3> parts_of(const MatrixSpec& spec) {
  const auto groups = [&](std::size_t bytes) {
    return spec.groups() * static_cast<std::int64_t>(bytes);
  };
  return {{{&StoredMatrix::codes, spec.row_bytes()},
           {&StoredMatrix::scales, groups(spec.format.scale_bytes())},
           {&StoredMatrix::offsets, groups(spec.format.offset_bytes())}}};
}

std::byte* OwnedMatrix::allocate(MatrixMember member, std::int64_t bytes) {
  auto* data =
      static_cast<std::byte*>(storage.emplace_back(allocate_temporary(device, bytes)).get());
  this->*member = data;
  return data;
}

StoredProjection StoredProjection::of(const MatrixSpec& spec, std::vector<OwnedMatrix> matrices) {
  return {spec, [all = std::move(matrices)](std::int64_t expert, Screening* /*screening*/) {
            return all[expert];
          }};
}

std::span<const std::int32_t> StoredProjection::order_of(std::int64_t expert) const {
  if (!spec.is_permuted()) return {};
  return std::span(column_order).subspan(expert * spec.columns, spec.columns);
}

StoredGlu StoredGlu::of(StoredProjection gate, StoredProjection up, StoredProjection down,
                        const Activation& activation) {
  std::vector<std::int32_t> ids(gate.spec.experts);
  std::iota(ids.begin(), ids.end(), 0);
  return {{{std::move(gate), std::move(up), std::move(down), std::move(ids)}}, activation};
}

GluSpec StoredGlu::spec(std::size_t bank) const {
  return {banks[bank].gate.spec, banks[bank].up.spec, banks[bank].down.spec, activation};
}

std::vector<GluSpec> StoredGlu::specs() const {
  std::vector<GluSpec> all(banks.size());
  for (std::size_t bank = 0; bank < banks.size(); ++bank) all[bank] = spec(bank);
  return all;
}

std::int64_t StoredGlu::experts() const {
  std::int64_t count = 0;
  for (const StoredBank& bank : banks) count += std::ssize(bank.ids);
  return count;
}

StoredGlu::Place StoredGlu::find(std::int64_t expert) const {
  for (const StoredBank& bank : banks) {
    const auto found = std::ranges::find(bank.ids, expert);
    if (found != bank.ids.end()) return {&bank, found - bank.ids.begin()};
  }
  return {};
}

}  // namespace switchglu
